/* The definitions that AVX-512 with and without VNNI have in common. */
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 12 /* 24 sums in 32 registers */
#define INTEGER_TILE_ROWS 8
#define LEAST_SHARING_ROWS 9
#define SHARING_TILE_ROWS(parts) ((parts) == 1 ? 6 : 4) /* 24 registers of dot products, scaled ones, and totals */
#define VECTOR_FMA (vec) _mm512_fmadd_ps
#define VECTOR_MAX _mm512_max_ps
#define INTEGER_MAX(a, b) (ivec) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#define LOAD_HALVES(from) (vec) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#define SHUFFLE_BYTES(table, indices) (uvec) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(indices))
#define DOT_TAKES_UNSIGNED 1
