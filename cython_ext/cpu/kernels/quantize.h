/* Activations as the integer kernels read them: int8, with a scale for each DM_GROUP inputs of each row.
 *
 * Rows are stored as [tile][group][row of the tile], so that a tile reads one stream.
 */

#define QUANTIZE_GROUPS 16 /* the groups that one task quantizes in each row */

typedef struct {
    float scale;
    float sums[2];      /* the sum of each span's dequantized values, for the types with a min */
    int32_t offsets[2]; /* the start of each partial dot product, which cancels the codes' zero point */
    int32_t quads[];    /* four int8 each; if widened, a quad is two words of int16: values 0 and 2, then 1 and 3 */
} input_group;

#ifdef DOT_BYTES
INLINE int is_widened(dm_type type) { return 0; }
INLINE int sums_in_shorts(dm_type type) { return 0; }
#else
/* Without a dot product instruction, bytes are multiplied into int16, which full-size codes would overflow. */
INLINE int is_widened(dm_type type) { return DM_FORMATS[type].largest > 32; }
INLINE int sums_in_shorts(dm_type type) { return !is_widened(type); }
#endif

/* Signed codes are shifted up by 128 for an instruction that takes unsigned ones. */
INLINE int is_shifted(dm_type type) { return DOT_TAKES_UNSIGNED && !is_widened(type) && DM_FORMATS[type].largest > 32; }
INLINE int zero_of(dm_type type) { return is_shifted(type) ? 128 : DM_FORMATS[type].zero; }

/* Returns the number of partial dot products in a group: one for each span, or two if an int16 can hold the sum of only
 * 8 products. */
INLINE int parts_of(dm_type type) {
    return sums_in_shorts(type) && DM_FORMATS[type].largest > 16 ? 2 : DM_GROUP / DM_FORMATS[type].span;
}

INLINE size_t group_bytes(dm_type type) { return sizeof(input_group) + DM_GROUP * (1 + is_widened(type)); }
_Static_assert(sizeof(input_group) + 2 * DM_GROUP <= DM_MOST_GROUP_BYTES, "the caller sizes the buffer by this");

INLINE void quantize_group(dm_type type, const float *x, input_group *out) {
    /* Magnitudes are compared as integers, so that a NaN counts as the largest and reaches the result, as it would in
     * floats. */
    int32_t most_bits = 0, values[DM_GROUP];
    memcpy(values, x, sizeof values);
    for (int k = 0; k < DM_GROUP; k++) most_bits = dm_max(most_bits, values[k] & INT32_MAX);
    float most;
    memcpy(&most, &most_bits, sizeof most);
    most = most < 1e-20f ? 0 : most; /* keeps the scales clear of subnormals */

    const vec rounder = splat(0x1.8p23f), factor = splat(most ? 127 / most : 0);
    for (int k = 0; k < DM_GROUP; k += LANES) {
        uvec rounded = (uvec)(load(x + k) * factor + rounder) - (uvec)rounder;
        memcpy(values + k, &rounded, sizeof rounded);
    }
    float scale = most / 127;
    if (is_widened(type)) {
        uint32_t pairs[DM_GROUP / 2];
        for (int k = 0; k < DM_GROUP; k += 4)
            for (int odd = 0; odd < 2; odd++)
                pairs[k / 2 + odd] = (uint16_t)values[k + odd] | (uint32_t)values[k + odd + 2] << 16;
        memcpy(out->quads, pairs, sizeof pairs);
        out->scale = scale / 256; /* widening leaves the codes 256 times as large */
        return;
    }
    int8_t narrow[DM_GROUP];
    for (int k = 0; k < DM_GROUP; k++) narrow[k] = (int8_t)values[k];
    memcpy(out->quads, narrow, sizeof narrow);
    out->scale = scale;

    uint32_t sums[2][2] = {{0}}; /* [half of the group][half of a quad], as the int16 lanes collect them */
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int k = 0; k < DM_GROUP / 2; k++) sums[half][k / 2 % 2] += values[half * DM_GROUP / 2 + k];
    int32_t first = sums[0][0] + sums[0][1], second = sums[1][0] + sums[1][1];
    out->sums[0] = scale * (DM_FORMATS[type].span == DM_GROUP ? first + second : first);
    out->sums[1] = scale * second;
    if (parts_of(type) == 1) sums[0][0] += sums[1][0], sums[0][1] += sums[1][1];
    for (int part = 0; part < 2; part++) {
        uint32_t low = -zero_of(type) * sums[part][0], high = -zero_of(type) * sums[part][1];
        out->offsets[part] = sums_in_shorts(type) ? (low & 0xffff) | high << 16 : low + high;
    }
}

static inline int quantize_chunks(const dm_op *op) { return dm_ceil_div(op->weight.inputs / DM_GROUP, QUANTIZE_GROUPS); }
static inline int quantize_tasks(const dm_op *op, int rows) { return dm_ceil_div(rows, INTEGER_TILE_ROWS) * quantize_chunks(op); }

static TARGET void quantize_task(const dm_op *op, int rows, int task) {
    dm_type type = op->weight.type;
    int tiles = dm_ceil_div(rows, INTEGER_TILE_ROWS), tile = task / quantize_chunks(op);
    int groups = op->weight.inputs / DM_GROUP, first_group = task % quantize_chunks(op) * QUANTIZE_GROUPS;
    int first = dm_share(rows, tiles, tile), count = dm_share(rows, tiles, tile + 1) - first;
    char *out = op->quantized + ((size_t)first * groups + first_group * count) * group_bytes(type);
    for (int group = first_group; group < dm_min(groups, first_group + QUANTIZE_GROUPS); group++)
        for (int row = first; row < first + count; row++, out += group_bytes(type))
            quantize_group(type, cell(&op->in, row, group * DM_GROUP), (input_group *)out);
}
