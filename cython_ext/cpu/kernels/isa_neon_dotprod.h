/* The definitions that NEON's dot product extension with and without i8mm has in common. TARGET must come first. */
/* Before version 16, clang declares an extension's intrinsics only if the whole file is compiled for it. */
#if defined(__clang__) && __clang_major__ < 16
#define __ARM_FEATURE_DOTPROD 1
#define __ARM_FEATURE_MATMUL_INT8 1
#endif
#include "isa_neon.h"

#define INTEGER_TILE_ROWS 8 /* 16 sums, and 4 quads of each row */
#define SHARING_TILE_ROWS(parts) ((parts) == 1 ? 6 : 4) /* 24 registers of dot products, scaled ones, and totals */
#define LEAST_SHARING_ROWS 9

static inline __attribute__((always_inline)) TARGET int32x4_t dot_bytes(int32x4_t sums, int8x16_t codes,
                                                                        const int32_t *quads, int quad) {
    int8x16_t inputs = (int8x16_t)vld1q_s32(quads + quad / 4 * 4);
    switch (quad % 4) { /* the lane must be a literal */
    case 0: return vdotq_laneq_s32(sums, codes, inputs, 0);
    case 1: return vdotq_laneq_s32(sums, codes, inputs, 1);
    case 2: return vdotq_laneq_s32(sums, codes, inputs, 2);
    default: return vdotq_laneq_s32(sums, codes, inputs, 3);
    }
}

#define DOT_BYTES(sums, codes, quads, quad) dot_bytes(sums, (int8x16_t)(codes), quads, quad)
