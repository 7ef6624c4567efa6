/* The types that weights are stored in, with ggml's names and block layouts. unpack.h decodes their bits. */
#ifndef DRAFTMESH_FORMATS_H
#define DRAFTMESH_FORMATS_H

#include <stdint.h>

#define DM_GROUP 32 /* inputs that share one activation scale */

/* A block is a run of 32-bit words, with one or two narrower fields, such as its float16 factor, before or after it.
 *
 * A quantized weight is factor * scale * (code - zero) - min. A block of 32 values has no scale, and its min, if any,
 * is a field. A block of 256 has a small integer scale for each span of values, and each span's min is such an integer
 * times a second factor. */
typedef struct {
    const char *name;
    int values, words, fields, field_bytes;
    int fields_last;
    int span;    /* values that share a scale and a min; 0 in the float types */
    int largest; /* the greatest magnitude of code - zero; above 63, codes are signed bytes */
    int zero, has_min;
    int unroll;  /* how many groups are unrolled together, so that their unpacking shifts are constants */
} dm_format;

/*                                      values words fields bytes last span largest zero min unroll */
#define DM_FLOAT_TYPES(X)                                                                         \
    X(F32,                                   1,    1,     0,    0,   0,   0,      0,   0,  0,   0) \
    X(F16,                                   1,    0,     1,    2,   0,   0,      0,   0,  0,   0) \
    X(BF16,                                  2,    1,     0,    0,   0,   0,      0,   0,  0,   0)
#define DM_QUANTIZED_TYPES(X)                                                                     \
    X(Q8_0,                                 32,    8,     1,    2,   0,  32,    128,   0,  0,   1) \
    X(Q4_0,                                 32,    4,     1,    2,   0,  32,      8,   8,  0,   1) \
    X(Q4_1,                                 32,    4,     2,    2,   0,  32,     15,   0,  1,   1) \
    X(Q5_0,                                 32,    5,     1,    2,   0,  32,     16,  16,  0,   1) \
    X(Q5_1,                                 32,    5,     2,    2,   0,  32,     31,   0,  1,   1) \
    X(Q2_K,                                256,   20,     2,    2,   1,  16,      3,   0,  1,   1) \
    X(Q3_K,                                256,   27,     1,    2,   1,  16,      4,   4,  0,   1) \
    X(Q4_K,                                256,   35,     2,    2,   0,  32,     15,   0,  1,   2) \
    X(Q5_K,                                256,   43,     2,    2,   0,  32,     31,   0,  1,   2) \
    X(Q6_K,                                256,   52,     1,    2,   1,  16,     32,  32,  0,   2) \
    X(IQ4_NL,                               32,    4,     1,    2,   0,  32,    127,   0,  0,   1) \
    X(IQ4_XS,                              256,   33,     2,    2,   0,  32,    127,   0,  0,   1) \
    X(MXFP4,                                32,    4,     1,    1,   0,  32,     12,  12,  0,   1)
/* These store a few values at a time as an index into a grid, which grids.h describes. IQ1_M's codes reach only 9, but
 * with IQ2's bound it shares IQ2's tiles. */
#define DM_GRID_TYPES(X)                                                                          \
    X(IQ1_M,                               256,   14,     0,    0,   0,  16,     43,  64,  0,   1) \
    X(IQ2_XXS,                             256,   16,     1,    2,   0,  32,     43,  64,  0,   1) \
    X(IQ2_XS,                              256,   18,     1,    2,   0,  16,     43,  64,  0,   1) \
    X(IQ2_S,                               256,   20,     1,    2,   0,  16,     43,  64,  0,   1) \
    X(IQ3_XXS,                             256,   24,     1,    2,   0,  32,     62,  64,  0,   1) \
    X(IQ3_S,                               256,   27,     1,    2,   0,  32,     15,  16,  0,   1)

#define DM_TYPE_NAME(name, ...) DM_##name,
typedef enum { DM_FLOAT_TYPES(DM_TYPE_NAME) DM_QUANTIZED_TYPES(DM_TYPE_NAME) DM_GRID_TYPES(DM_TYPE_NAME) DM_TYPE_COUNT } dm_type;

#define DM_FORMAT_ENTRY(name, ...) {#name, __VA_ARGS__},
static const dm_format DM_FORMATS[] = {DM_FLOAT_TYPES(DM_FORMAT_ENTRY) DM_QUANTIZED_TYPES(DM_FORMAT_ENTRY) DM_GRID_TYPES(DM_FORMAT_ENTRY)};

/* A grid type's weight is factor * unit * (2 * scale + 1) * levels[nibble]. The nibble's low bits come from an entry of
 * the grid, and its top bit is a sign.
 *
 * In a panel, a block's words are, in this order:
 *
 *   the low byte of each entry's index
 *   the indices' remaining bits: in the low half of a word for those in bytes 0 and 1, and otherwise in the high half
 *   for each group, the signs: byte k has those of the kth value of each quad
 *   the scales: in each word, four in the low nibbles and then four in the high ones
 *
 * In the types with `parity`, every eighth sign follows from the seven before it. The bits that this frees, which are
 * DM_PARITY_BITS of each word of signs, hold the last word of scales. IQ1_M has one sign for each entry, above its
 * index, and keeps its scales and factor as the file does. */
typedef struct {
    int entry_values, high_bits, parity;
    float unit;
    int8_t levels[16];
} dm_grid_format;

#define DM_PARITY_BITS 0xaa000000u
#define DM_IQ2_LEVELS {8, 25, 43, 0, 8, 25, 43, 0, -8, -25, -43, 0, -8, -25, -43, 0}

static const dm_grid_format DM_GRID_FORMATS[DM_TYPE_COUNT] = {
    [DM_IQ1_M] = {8, 4, 0, 0.125f, {-7, 1, 9, 0, -7, 1, 9, 0, -9, -1, 7, 0, -9, -1, 7, 0}},
    [DM_IQ2_XXS] = {8, 0, 1, 0.125f, DM_IQ2_LEVELS},
    [DM_IQ2_XS] = {8, 1, 1, 0.125f, DM_IQ2_LEVELS},
    [DM_IQ2_S] = {8, 2, 0, 0.125f, DM_IQ2_LEVELS},
    [DM_IQ3_XXS] = {4, 0, 1, 0.25f, {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}},
    [DM_IQ3_S] = {4, 1, 0, 1, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}},
};

/* A grid, in the forms that different instruction sets look up fastest. Nibble k of an entry is for its value k. If the
 * entry has eight values, that takes only two bits, and the other two are for value k + 4. */
typedef struct {
    uint16_t dense[2048];     /* nibbles 0, 2, 1 and 3 */
    uint32_t spread[2][2048]; /* nibble k in the low half of byte k, and in its high half */
} dm_grid;

static inline int dm_has_grid(dm_type type) { return DM_GRID_FORMATS[type].entry_values != 0; }
static inline int dm_grid_entries(dm_type type) { return type == DM_IQ1_M ? 2048 : 256 << DM_GRID_FORMATS[type].high_bits; }
static inline int dm_index_words(dm_type type) { return 64 / DM_GRID_FORMATS[type].entry_values; }
static inline int dm_first_sign_word(dm_type type) { return dm_index_words(type) * (8 + DM_GRID_FORMATS[type].high_bits) / 8; }

/* How far the last word of scales is shifted up, to give the part of it that a group's parity bits hold. */
static inline int dm_parity_shift(int group) { return group / 2 * 8 + group % 2; }

static inline int dm_block_bytes(dm_type type) {
    return 4 * DM_FORMATS[type].words + DM_FORMATS[type].fields * DM_FORMATS[type].field_bytes;
}

#endif
