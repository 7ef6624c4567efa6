/* The definitions that AVX2 with and without AVX-VNNI have in common. */
#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 6         /* 12 sums in 16 registers */
#define INTEGER_TILE_ROWS 5 /* unpacking the weights needs two more registers */
#define VECTOR_FMA (vec) _mm256_fmadd_ps
#define VECTOR_MAX _mm256_max_ps
#define INTEGER_MAX(a, b) (ivec) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#define LOAD_HALVES(from) (vec) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from)))
#define SHUFFLE_BYTES(table, indices) (uvec) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
#define DOT_TAKES_UNSIGNED 1
