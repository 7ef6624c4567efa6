#if defined(__aarch64__)
#include "isa_neon.h"

#define ISA dm_neon
#define ISA_NAME "neon"
#define TARGET
#define INTEGER_TILE_ROWS 4
#define SHARING_TILE_ROWS(parts) 4
#define LEAST_SHARING_ROWS 9

static inline int32x4_t dot_bytes(int32x4_t sums, int8x16_t codes, int32_t quad) {
    int8x16_t inputs = (int8x16_t)vdupq_n_s32(quad);
    int16x8_t low = vmull_s8(vget_low_s8(codes), vget_low_s8(inputs)), high = vmull_high_s8(codes, inputs);
    return vpadalq_s16(sums, vpaddq_s16(low, high));
}

#define DOT_BYTES(sums, codes, quads, quad) dot_bytes(sums, (int8x16_t)(codes), (quads)[quad])
#include "kernels.h"
#endif
