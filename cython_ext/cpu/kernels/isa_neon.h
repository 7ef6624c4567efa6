/* The definitions that NEON with and without the dot product extension have in common. */
#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 12
#define VECTOR_FMA(a, b, c) (vec) vfmaq_f32(c, a, b)
#define VECTOR_MAX(a, b) choose((a) > (b), a, b)
#define LOAD_HALVES(from) (vec) vcvt_f32_f16((float16x4_t)vld1_u16((const uint16_t *)(from)))
#define SHUFFLE_BYTES(table, indices) (uvec) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices))
#define DOT_TAKES_UNSIGNED 0
