#if defined(__x86_64__)
#include "isa_avx512.h"

#define ISA dm_avx512
#define ISA_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define MULTIPLY_BYTES(a, b) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define MULTIPLY_SHORTS(a, b) (ivec) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#include "kernels.h"
#endif
