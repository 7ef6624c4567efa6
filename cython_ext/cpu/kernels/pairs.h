/* Vectors of 32-bit words that each hold a pair of int16, and the reductions that attention needs. */

typedef int16_t narrowed __attribute__((vector_size(2 * LANES)));

/* Adds to each lane of `sums` the two products of the pairs in `a` and `b`. */
INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) {
#if defined(DOT_SHORTS)
    return (ivec)DOT_SHORTS(sums, a, b);
#elif LANES == 16
    return sums + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    return sums + (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    /* A tile uses each `a` for all its rows, so it separates the first and second halves of the pairs only once. */
    int16x4_t pair = vget_low_s16((int16x8_t)b);
    int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)a), pair, 0);
    return (ivec)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)a, 16), pair, 1);
#else
    return sums + ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

INLINE uvec max_words(uvec a, uvec b) {
#if LANES == 16
    return (uvec)_mm512_max_epu32((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (uvec)_mm256_max_epu32((__m256i)a, (__m256i)b);
#else
    return (uvec)choose((ivec)(a > b), (vec)a, (vec)b);
#endif
}

/* Integers have the same sum and maximum in any order, so the compiler vectorizes these two loops. */
INLINE uint32_t largest_word(uvec words) {
    uint32_t lanes[LANES], most = 0;
    memcpy(lanes, &words, sizeof lanes);
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) most = lanes[lane] > most ? lanes[lane] : most;
    return most;
}

INLINE uint32_t sum_of_words(uvec words) {
    uint32_t lanes[LANES], sum = 0;
    memcpy(lanes, &words, sizeof lanes);
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The largest lane. Flipping bits turns the order of floats into that of unsigned words. */
INLINE float largest_float(vec values) {
    uint32_t most = largest_word((uvec)values ^ ((uvec)((ivec)values >> 31) | 0x80000000));
    return float_of_bits(most >> 31 ? most & INT32_MAX : ~most);
}

/* Stores `count` values, each times `factor` and rounded, as int16. `to` may be `values`. */
INLINE void store_rounded(void *to, const float *values, int count, float factor) {
    for (int k = 0; k < count; k += LANES) {
        narrowed rounded = __builtin_convertvector((ivec)VECTOR_FMA(load(values + k), splat(factor), splat(0x1.8p23f)), narrowed);
        memcpy((char *)to + 2 * k, &rounded, sizeof rounded);
    }
}
