#if defined(__aarch64__)
#include "isa_neon.h"

#define ISA dm_neon_dotprod
#define ISA_NAME "neon-dotprod"
#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define INTEGER_TILE_ROWS 8 /* 16 sums, and 4 quads of each row */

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
#include "kernels.h"
#endif
