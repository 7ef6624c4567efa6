#if defined(__x86_64__)
#include "isa_avx2.h"

#define ISA dm_avx2
#define ISA_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define SHARING_TILE_ROWS(parts) 3 /* 6 dot products and their 6 totals */
#define LEAST_SHARING_ROWS 6
#define MULTIPLY_BYTES(a, b) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define MULTIPLY_SHORTS(a, b) (ivec) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#include "kernels.h"
#endif
