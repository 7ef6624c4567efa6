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
#define SELECT_BITS(mask, set, clear) (uvec) _mm512_ternarylogic_epi32((__m512i)(set), _mm512_set1_epi32(mask), (__m512i)(clear), 0xe2)
#define SHUFFLE_SHORTS(table, indices) (uvec) shuffle_shorts((const __m512i *)(table), (__m512i)(indices))
#define CHOOSE_SHORTS(tested, bit, set, clear) \
    (uvec) _mm512_mask_blend_epi16(_mm512_test_epi16_mask((__m512i)(tested), _mm512_set1_epi16(bit)), (__m512i)(clear), (__m512i)(set))
#define DOT_TAKES_UNSIGNED 1

/* Each shuffle replaces only the indices that are in its half of the table, so their results need no blend. */
static inline __attribute__((always_inline, target("avx512f,avx512bw"))) __m512i shuffle_shorts(const __m512i *table, __m512i indices) {
    __mmask32 low = _mm512_testn_epi16_mask(indices, _mm512_set1_epi16(64)), high = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    indices = _mm512_mask2_permutex2var_epi16(_mm512_loadu_si512(table), indices, low, _mm512_loadu_si512(table + 1));
    return _mm512_mask2_permutex2var_epi16(_mm512_loadu_si512(table + 2), indices, high, _mm512_loadu_si512(table + 3));
}
