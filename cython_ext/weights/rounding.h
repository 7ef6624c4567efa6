/* Rounding to Q4_0. Each lane of a vector works on a block of its own, so no sum crosses lanes. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define DM_CLONED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define DM_CLONED
#endif

enum { DM_BLOCK = 32, DM_TOGETHER = 32, DM_TRIALS = 5 };

/* ggml gives the largest weight the code -8. Clipping it, or leaving that code unused, often suits the others better. */
static const float DM_LARGEST_CODES[DM_TRIALS] = {-8.f, -7.1f, -7.55f, -8.45f, -8.9f};

/* Returns the nearest code, from -8 to 7. NaN gives -8. */
static inline __attribute__((always_inline)) float dm_code(float scaled) {
    const float rounder = 12582912.f; /* The sum has no bits left for a fraction. */
    scaled = scaled > -8.f ? scaled : -8.f;
    return (scaled < 7.f ? scaled : 7.f) + rounder - rounder;
}

#define DM_EACH_LANE for (int lane = 0; lane < DM_TOGETHER; lane++)

/* Writes each block's codes with the least squared error among the trials, and their least-squares scale. */
DM_CLONED static void dm_round_blocks(const float *values, size_t count, float *scales, uint8_t *codes) {
    for (size_t first = 0; first < count; first += DM_TOGETHER) {
        int blocks = count - first < DM_TOGETHER ? count - first : DM_TOGETHER;
        float x[DM_BLOCK][DM_TOGETHER] = {{0}}, largest[DM_TOGETHER] = {0};
        float best_fit[DM_TOGETHER] = {0}, best_inverse[DM_TOGETHER] = {0}, best_scale[DM_TOGETHER] = {0};
        for (int lane = 0; lane < blocks; lane++)
            for (int i = 0; i < DM_BLOCK; i++) x[i][lane] = values[(first + lane) * DM_BLOCK + i];
        for (int i = 0; i < DM_BLOCK; i++)
            DM_EACH_LANE largest[lane] = fabsf(x[i][lane]) > fabsf(largest[lane]) ? x[i][lane] : largest[lane];

        for (int trial = 0; trial < DM_TRIALS; trial++) {
            float inverse[DM_TOGETHER], products[DM_TOGETHER] = {0}, squares[DM_TOGETHER] = {0};
            DM_EACH_LANE inverse[lane] = DM_LARGEST_CODES[trial] / largest[lane];
            for (int i = 0; i < DM_BLOCK; i++) DM_EACH_LANE {
                float code = dm_code(x[i][lane] * inverse[lane]);
                products[lane] += code * x[i][lane];
                squares[lane] += code * code;
            }
            DM_EACH_LANE {
                float scale = products[lane] / squares[lane], fit = scale * products[lane];
                int is_better = fit > best_fit[lane]; /* A block of zeros never is, and keeps the scale 0. */
                best_fit[lane] = is_better ? fit : best_fit[lane];
                best_inverse[lane] = is_better ? inverse[lane] : best_inverse[lane];
                best_scale[lane] = is_better ? scale : best_scale[lane];
            }
        }

        int32_t pairs[DM_BLOCK / 2][DM_TOGETHER];
        for (int i = 0; i < DM_BLOCK / 2; i++) DM_EACH_LANE {
            float low = dm_code(x[i][lane] * best_inverse[lane]) + 8;
            pairs[i][lane] = low + 16 * (dm_code(x[i + DM_BLOCK / 2][lane] * best_inverse[lane]) + 8);
        }
        for (int lane = 0; lane < blocks; lane++) {
            scales[first + lane] = best_scale[lane];
            for (int i = 0; i < DM_BLOCK / 2; i++) codes[(first + lane) * (DM_BLOCK / 2) + i] = pairs[i][lane];
        }
    }
}
