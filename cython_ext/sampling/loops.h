/* The sampler's passes over a row of logits.
 *
 * Each loop is elementwise and each sum has a fixed number of lanes, so the compiler can use vectors of any width
 * without changing a bit. For the same reason no multiply-add is fused, and exp is computed here and not by libm. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define DM_CLONED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define DM_CLONED
#endif
#define DM_INLINE static inline __attribute__((always_inline))

enum { DM_LANES = 64 };

typedef struct {
    const float *logits;
    int32_t size;
    float largest;
} dm_row;

/* The row's likeliest tokens down to a threshold: logits above `logit`, and equal ones with an id below `id`. */
typedef struct {
    float logit;
    int32_t id;
} dm_head;

DM_INLINE int dm_within(dm_head head, float logit, int32_t token) {
    return (logit > head.logit) | ((logit == head.logit) & (token < head.id));
}

/* Runs the statement for each `token` and its `lane`. Whole blocks have a constant length, which vectorises best. */
#define DM_EACH(size, ...)                                                                       \
    do {                                                                                         \
        int32_t start = 0;                                                                       \
        for (; start + DM_LANES <= (size); start += DM_LANES)                                    \
            for (int32_t lane = 0, token = start; lane < DM_LANES; lane++, token++) __VA_ARGS__; \
        for (int32_t lane = 0, token = start; token < (size); lane++, token++) __VA_ARGS__;      \
    } while (0)

DM_INLINE double dm_total(const double *lanes) {
    double total = 0;
    for (int lane = 0; lane < DM_LANES; lane++) total += lanes[lane];
    return total;
}

DM_CLONED static double dm_finite_deviation(dm_row row) {
    double sums[DM_LANES] = {0}, squares[DM_LANES] = {0};
    int32_t count = 0;
    DM_EACH(row.size, {
        float logit = row.logits[token];
        double value = (double)(logit > -INFINITY ? logit : row.largest) - row.largest;
        count += logit > -INFINITY;
        sums[lane] += value;
        squares[lane] += value * value;
    });
    double mean = dm_total(sums) / count;
    return sqrt(fmax(0, dm_total(squares) / count - mean * mean));
}

/* Returns e^x for x <= 0, to about 2e-7. Below -80, and for NaN, it gives exp(-80), too small to affect a sum here. */
DM_INLINE float dm_exp(float x) {
    const float rounder = 12582912.f + 127; /* Adding it leaves the biased exponent in the low bits. */
    x = x > -80.f ? x : -80.f;
    float shifted = x * 1.44269504f + rounder, n = shifted - rounder, scale;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    bits <<= 23;
    memcpy(&scale, &bits, 4);
    return scale * (1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)))))));
}

/* Returns the sum of exp((logit - largest) * inverse) over a head, and writes the terms to `weights`. */
DM_CLONED static double dm_weigh(dm_row row, dm_head head, float inverse, float *restrict weights) {
    double sums[DM_LANES] = {0};
    DM_EACH(row.size, {
        float logit = row.logits[token], weight = dm_exp((logit - row.largest) * inverse);
        weights[token] = dm_within(head, logit, token) ? weight : 0;
        sums[lane] += weights[token];
    });
    return dm_total(sums);
}

DM_CLONED static double dm_mass(dm_row row, dm_head head, const float *weights) {
    double sums[DM_LANES] = {0};
    DM_EACH(row.size, {
        float weight = weights[token];
        sums[lane] += dm_within(head, row.logits[token], token) ? weight : 0;
    });
    return dm_total(sums);
}

DM_INLINE uint64_t dm_mix64(uint64_t x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

DM_INLINE uint64_t dm_noise_key(int64_t seed, uint32_t sample_index, uint32_t position) {
    return dm_mix64(dm_mix64(seed) ^ ((uint64_t)sample_index << 32 | position));
}

DM_INLINE uint32_t dm_mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
}

DM_INLINE uint32_t dm_random_bits(uint64_t key, uint32_t token) {
    return dm_mix(dm_mix(token ^ (uint32_t)key) + (uint32_t)(key >> 32));
}

/* Returns a token's Gumbel noise. It falls as the random bits rise, so that the large values, which decide the samples,
 * are the finely spaced ones. */
DM_INLINE double dm_noise(uint64_t key, uint32_t token) {
    return -log(-log1p(-(dm_random_bits(key, token) + 0.5) / 4294967296.0));
}

/* Returns an upper bound on dm_noise that needs no logarithm. The noise is below -log(bits / 2^32), and a float's bits,
 * read as an integer, never overstate its log2. The constant is 158 ln 2 plus a margin for rounding. */
DM_INLINE float dm_noise_bound(uint64_t key, uint32_t token) {
    float half = (float)(int32_t)(dm_random_bits(key, token) >> 1);
    int32_t bits;
    memcpy(&bits, &half, 4);
    return 109.53f - (float)bits * (0.69314718f / 8388608);
}

DM_INLINE int dm_may_win(dm_row row, dm_head head, float inverse, uint64_t key, float best, int32_t token) {
    float logit = row.logits[token];
    return dm_within(head, logit, token) & !((logit - row.largest) * inverse + dm_noise_bound(key, token) <= best);
}

/* Returns the argmax of (logit - largest) * inverse + noise over a head, which must hold `likeliest`. */
DM_CLONED static int32_t dm_sample(dm_row row, dm_head head, int32_t likeliest, double inverse, uint64_t key) {
    double best = dm_noise(key, likeliest);
    int32_t winner = likeliest;
    for (int32_t start = 0; start < row.size; start += DM_LANES) {
        int32_t end = start + DM_LANES < row.size ? start + DM_LANES : row.size, hopefuls = 0;
        for (int32_t token = start; token < end; token++) hopefuls += dm_may_win(row, head, inverse, key, best, token);
        for (int32_t token = start; hopefuls && token < end; token++) {
            if (!dm_may_win(row, head, inverse, key, best, token)) continue;
            double score = ((double)row.logits[token] - row.largest) * inverse + dm_noise(key, token);
            if (score > best) best = score, winner = token;
        }
    }
    return winner;
}

/* Fills `ids` with the `count` likeliest tokens, the lower id first on a tie. 0 < count <= size. */
DM_CLONED static void dm_likeliest(dm_row row, int32_t *ids, int32_t count) {
    int32_t found = 0;
    float least = -INFINITY;
    for (int32_t start = 0; start < row.size; start += DM_LANES) {
        int32_t end = start + DM_LANES < row.size ? start + DM_LANES : row.size, hopefuls = found < count;
        for (int32_t token = start; token < end; token++) hopefuls += row.logits[token] > least;
        for (int32_t token = start; hopefuls && token < end; token++) {
            if (found == count && !(row.logits[token] > least)) continue;
            int32_t place = found < count ? found++ : count - 1;
            for (; place && row.logits[ids[place - 1]] < row.logits[token]; place--) ids[place] = ids[place - 1];
            ids[place] = token;
            least = row.logits[ids[found - 1]];
        }
    }
}
