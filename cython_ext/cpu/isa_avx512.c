#if defined(__x86_64__)
#include <immintrin.h>

#define ISA dm_avx512
#define ISA_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define LANES 16
#define TILE_ROWS 12 /* 24 sums in 32 registers */
#define VECTOR_FMA _mm512_fmadd_ps
#define VECTOR_MAX _mm512_max_ps
#include "kernels.h"
#endif
