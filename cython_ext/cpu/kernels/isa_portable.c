/* The kernels in plain C vectors, without fused multiply-add. 64-bit Arm does not need them, since it always has
 * NEON. */
#if !defined(__aarch64__)
#define ISA dm_portable
#define ISA_NAME "portable"
#define TARGET
#define LANES 4
#define TILE_ROWS 6
#define INTEGER_TILE_ROWS 1
#define SHARING_TILE_ROWS(parts) 1
#define LEAST_SHARING_ROWS 2
#define VECTOR_FMA(a, b, c) ((a) * (b) + (c))
#define VECTOR_MAX(a, b) choose((a) > (b), a, b)
#include "program.h"
#include "vector.h"

INLINE vec LOAD_HALVES(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    ivec bits = {halves[0], halves[1], halves[2], halves[3]}, magnitude = bits & 0x7fff;
    vec value = choose(magnitude < 0x400, to_floats(magnitude) * 0x1p-24f, (vec)((magnitude << 13) + (112 << 23)));
    return (vec)((uvec)value | (uvec)(bits & 0x8000) << 16 | ((uvec)(magnitude >= 0x7c00) & 0x7f800000));
}

static __attribute__((noinline)) uvec SHUFFLE_BYTES(uvec table, uvec indices) {
    bytes result;
    for (int k = 0; k < 16; k++) result[k] = ((bytes)table)[((bytes)indices)[k]];
    return (uvec)result;
}

/* Two products fit an int16, since no activation is -128. */
INLINE ivec dot_bytes(ivec sums, uvec codes, int32_t quad) {
    ivec inputs = quad + (ivec){0};
    shorts even = ((shorts)((ushorts)codes << 8) >> 8) * ((shorts)((ushorts)inputs << 8) >> 8);
    uvec pairs = (uvec)(even + ((shorts)codes >> 8) * ((shorts)inputs >> 8));
    return sums + ((ivec)(pairs << 16) >> 16) + ((ivec)pairs >> 16);
}

#define DOT_BYTES(sums, codes, quads, quad) dot_bytes(sums, codes, (quads)[quad])
#define DOT_TAKES_UNSIGNED 0
#include "kernels.h"
#endif
