/* Vector arithmetic. The build turns contraction off, so a multiplication is fused only where it says VECTOR_FMA. */
#ifndef DRAFTMESH_VECTOR_H
#define DRAFTMESH_VECTOR_H

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")
#define PANEL (2 * LANES)
#define EACH_VECTOR UNROLLED for (int part = 0; part < DM_COLUMNS / LANES; part++) /* over one block of columns */

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t ushorts __attribute__((vector_size(4 * LANES)));
typedef int8_t bytes __attribute__((vector_size(4 * LANES)));

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { memcpy(to, &value, sizeof value); }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec to_floats(ivec value) { return __builtin_convertvector(value, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

INLINE ivec greater(ivec a, ivec b) {
#ifdef INTEGER_MAX
    return INTEGER_MAX(a, b);
#else
    return (ivec)choose(a > b, (vec)a, (vec)b);
#endif
}

#define EVERY_OTHER_4(n) n, n + 2, n + 4, n + 6
#define EVERY_OTHER_8(n) EVERY_OTHER_4(n), EVERY_OTHER_4(n + 8)
#define EVERY_OTHER_16(n) EVERY_OTHER_8(n), EVERY_OTHER_8(n + 16)
#define JOINED(a, b) a##b
#define EVERY_OTHER(lanes, n) JOINED(EVERY_OTHER_, lanes)(n)
#ifdef __clang__
#define PICK_LANES(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK_LANES(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

/* Every other lane of `a`, then of `b`. */
INLINE ivec even_lanes(ivec a, ivec b) { return PICK_LANES(a, b, EVERY_OTHER(LANES, 0)); }
INLINE ivec odd_lanes(ivec a, ivec b) { return PICK_LANES(a, b, EVERY_OTHER(LANES, 1)); }

/* Adds up the first `count` floats, a power of two, by halving. */
INLINE float sum_of_lanes(float *lanes, int count) {
    for (int half = dm_min(count, DM_MOST_LANES) / 2; half >= LANES; half /= 2)
        for (int lane = 0; lane < half; lane += LANES) store(lanes + lane, load(lanes + lane) + load(lanes + lane + half));
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* The order of this sum is the same on every instruction set. */
INLINE float dot_product(const float *first, const float *second, int count) {
    float lanes[DM_MOST_LANES];
    for (int lane = 0; lane < DM_MOST_LANES; lane += LANES) {
        vec sum = splat(0);
        for (int k = lane; k < count; k += DM_MOST_LANES) sum = VECTOR_FMA(load(first + k), load(second + k), sum);
        store(lanes + lane, sum);
    }
    return sum_of_lanes(lanes, DM_MOST_LANES);
}

INLINE float max_of_lanes(vec value) {
    float most = value[0];
    for (int lane = 1; lane < LANES; lane++) most = value[lane] > most ? value[lane] : most;
    return most;
}

/* e^x for x up to 88, as 2^n times a Taylor series. Below -60 it gives 0, which keeps slow subnormals out of the sums. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f), least = splat(-60.0f);
    ivec vanishes = x < least;
    x = VECTOR_MAX(x, least);
    vec shifted = VECTOR_FMA(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = VECTOR_FMA(n, splat(2.12194440e-4f), VECTOR_FMA(n, splat(-0.693359375f), x));
    vec series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLLED for (int term = 0; term < 7; term++) series = VECTOR_FMA(series, r, splat(terms[term]));
    return choose(vanishes, splat(0), (vec)((uvec)series + ((uvec)shifted << 23)));
}

INLINE float scalar_exponential(float x) { return exponential(splat(x))[0]; }

/* The inner step of every float matrix product: sums[row] += x[row * stride] * (low, high). Each lane of each row is
 * its own chain of additions, so the result does not depend on how many rows there are. */
INLINE void accumulate(int rows, vec sums[][2], const float *x, ptrdiff_t stride, vec low, vec high) {
    UNROLLED for (int row = 0; row < rows; row++) {
        vec factor = splat(x[row * stride]);
        sums[row][0] = VECTOR_FMA(factor, low, sums[row][0]);
        sums[row][1] = VECTOR_FMA(factor, high, sums[row][1]);
    }
}

/* Calls `function(rows, ...)` with `rows`, at most `most`, as a constant, so that its sums stay in registers. */
#define ROWS_CASE(n, most, function, ...) case n: if (n <= most) function(n <= most ? n : 1, __VA_ARGS__); break;
#define WITH_CONSTANT_ROWS(most, rows, ...)                                                                   \
    switch (rows) {                                                                                           \
        ROWS_CASE(1, most, __VA_ARGS__) ROWS_CASE(2, most, __VA_ARGS__) ROWS_CASE(3, most, __VA_ARGS__)       \
        ROWS_CASE(4, most, __VA_ARGS__) ROWS_CASE(5, most, __VA_ARGS__) ROWS_CASE(6, most, __VA_ARGS__)       \
        ROWS_CASE(7, most, __VA_ARGS__) ROWS_CASE(8, most, __VA_ARGS__) ROWS_CASE(9, most, __VA_ARGS__)       \
        ROWS_CASE(10, most, __VA_ARGS__) ROWS_CASE(11, most, __VA_ARGS__) ROWS_CASE(12, most, __VA_ARGS__)    \
    }

INLINE float *cell(const dm_rows *rows, int row, unsigned column) {
    return rows->data + row * rows->row_stride + column / DM_COLUMNS * rows->block_stride + column % DM_COLUMNS;
}

static inline int row_count(const dm_op *op, const dm_step *step) {
    return op->out.outputs_only ? step->batch.outputs : step->batch.rows;
}

#endif
