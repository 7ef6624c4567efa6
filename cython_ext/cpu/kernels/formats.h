/* The types that weights are stored in, with ggml's names and block layouts. unpack.h decodes their bits. */
#ifndef DRAFTMESH_FORMATS_H
#define DRAFTMESH_FORMATS_H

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
    int largest; /* the greatest magnitude of code - zero; above 32, codes are signed bytes */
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

#define DM_TYPE_NAME(name, ...) DM_##name,
typedef enum { DM_FLOAT_TYPES(DM_TYPE_NAME) DM_QUANTIZED_TYPES(DM_TYPE_NAME) DM_TYPE_COUNT } dm_type;

#define DM_FORMAT_ENTRY(name, ...) {#name, __VA_ARGS__},
static const dm_format DM_FORMATS[] = {DM_FLOAT_TYPES(DM_FORMAT_ENTRY) DM_QUANTIZED_TYPES(DM_FORMAT_ENTRY)};

static inline int dm_block_bytes(dm_type type) {
    return 4 * DM_FORMATS[type].words + DM_FORMATS[type].fields * DM_FORMATS[type].field_bytes;
}

#endif
