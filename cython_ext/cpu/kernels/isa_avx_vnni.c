/* VNNI on 256 bits, which Intel's laptops and desktops have without AVX-512. */
#if defined(__x86_64__)
#include "isa_avx2.h"

#define ISA dm_avx_vnni
#define ISA_NAME "avx-vnni"
#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#define SHARING_TILE_ROWS(parts) ((parts) == 1 ? 6 : 3) /* 12 registers of dot products and scaled ones */
#define LEAST_SHARING_ROWS 16
#define DOT_BYTES(sums, codes, quads, quad) \
    (ivec) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(codes), _mm256_set1_epi32((quads)[quad]))
#define DOT_SHORTS(sums, a, b) (ivec) _mm256_dpwssd_avx_epi32((__m256i)(sums), (__m256i)(a), (__m256i)(b))
#include "kernels.h"
#endif
