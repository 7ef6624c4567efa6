#if defined(__x86_64__)
#include <immintrin.h>

#define ISA dm_avx2
#define ISA_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 6 /* 12 sums in 16 registers */
#define VECTOR_FMA _mm256_fmadd_ps
#define VECTOR_MAX _mm256_max_ps
#include "kernels.h"
#endif
