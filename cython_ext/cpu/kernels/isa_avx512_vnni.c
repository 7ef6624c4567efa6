#if defined(__x86_64__)
#include "isa_avx512.h"

#define ISA dm_avx512_vnni
#define ISA_NAME "avx512-vnni"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define DOT_BYTES(sums, codes, quads, quad) \
    (ivec) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), _mm512_set1_epi32((quads)[quad]))
#include "kernels.h"
#endif
