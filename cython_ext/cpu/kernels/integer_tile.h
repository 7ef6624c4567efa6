/* Multiplies a tile, which is a few rows of int8 activations, by a block of a panel of quantized weights.
 *
 * Codes are unpacked in registers, once for all rows of the tile, or by shared_tiles.h into memory, once for many tiles.
 *
 * A group's scaled dot product is an integer below 2^24, so it is exact whichever instructions sum it. The float steps
 * that follow come in the same order on every instruction set, as one chain for each row and column. */

#define EACH_SIDE UNROLLED for (int side = 0; side < 2; side++)
#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) EACH_SIDE
#define ROLLED _Pragma("GCC unroll 1")
#define BLOCK_GROUPS 8 /* the groups in the largest block */

/* How a tile finds its weights: in the panel, or in `unpacked_weights`, with codes for DOT_BYTES or its stand-ins, for
 * DOT_PAIRED, or for DOT_SQUARE. */
typedef enum { PACKED, UNPACKED, PAIRED, SQUARES } weight_form;

/* The weights of up to BLOCK_GROUPS groups. The last index is the side. */
typedef struct {
    uvec codes[BLOCK_GROUPS][8][2];
    ivec scales[2 * BLOCK_GROUPS][2]; /* for each span, from scale_at */
    vec mins[2 * BLOCK_GROUPS][2];
    vec offsets[BLOCK_GROUPS][2]; /* for each group, what cancels the column's share of pairing, times its scales */
    vec factors[BLOCK_GROUPS][2]; /* for each block */
} unpacked_weights;

typedef struct {
    const char *packed;
    block_scales scales[2];
    const unpacked_weights *unpacked;
} weight_view;

/* Each of these takes the first row's group, and reads that of `row`. */
INLINE const int32_t *quads_at(dm_type type, const int32_t *inputs, int row) {
    return inputs + row * group_words(type) + quads_word(type);
}

INLINE ivec offset_at(dm_type type, const int32_t *inputs, int row, int part) {
    return inputs[row * group_words(type) + offsets_word(type) + part] + (ivec){0};
}

INLINE vec float_at(dm_type type, const int32_t *inputs, int row, int word) {
    float value;
    memcpy(&value, inputs + row * group_words(type) + word, sizeof value);
    return splat(value);
}

/* Returns codes_at as the multiplying instruction takes them. */
INLINE uvec operand_at(dm_type type, const char *block, int side, ptrdiff_t group, int quad) {
    return codes_at(type, block, side, group, quad) ^ EACH_BYTE(is_shifted(type) ? 128 : 0);
}

/* dots[row][side] += the products of one quad of inputs. */
INLINE void add_quad(int rows, dm_type type, ivec dots[][2], const uvec codes[2], const int32_t *inputs, int quad) {
#ifdef DOT_BYTES
    EACH_SUM dots[row][side] = DOT_BYTES(dots[row][side], codes[side], quads_at(type, inputs, row), quad);
#else
    UNROLLED for (int odd = 0; odd <= is_widened(type); odd++) EACH_SUM {
        const int32_t *quads = quads_at(type, inputs, row);
        if (is_widened(type)) {
            ushorts widened = odd ? (ushorts)codes[side] & 0xff00 : (ushorts)codes[side] << 8;
            dots[row][side] += MULTIPLY_SHORTS(widened, quads[2 * quad + odd] + (ivec){0});
        } else { /* The sum may wrap around on the way, but its final value fits an int16. */
            ushorts products = (ushorts)MULTIPLY_BYTES(codes[side], quads[quad] + (ivec){0});
            dots[row][side] = (ivec)((ushorts)dots[row][side] + products);
        }
        __asm__("" : "+v"(dots[row][side])); /* without this barrier the compiler regroups the sums and spills them */
    }
#endif
}

#ifdef DOT_SQUARE
/* Turns the dot products of two rows and four columns into two squares of 2 by 2, or back. */
INLINE void swap_corners(ivec *first, ivec *second) {
    ivec left = PICK_LANES(*first, *second, 0, 1, 4, 5);
    *second = PICK_LANES(*first, *second, 2, 3, 6, 7);
    *first = left;
}

/* add_quads for an even number of rows. Each two quads of `codes` are eight codes of columns 0 and 1, then of 2 and 3. */
INLINE void add_squares(int rows, dm_type type, const uvec codes[8][2], const int32_t *inputs, int first, int end, ivec dots[][2]) {
    EACH_SUM if (row % 2) swap_corners(&dots[row - 1][side], &dots[row][side]);
    UNROLLED for (int quad = first; quad < end; quad += 2) EACH_SUM {
        const int32_t *upper = quads_at(type, inputs, row & ~1) + quad, *lower = quads_at(type, inputs, row | 1) + quad;
        dots[row][side] = DOT_SQUARE(dots[row][side], upper, lower, codes[quad + row % 2][side]);
    }
    EACH_SUM if (row % 2) swap_corners(&dots[row - 1][side], &dots[row][side]);
}
#endif

/* dots[row][side] += the products of the quads from `first` up to `end`. */
INLINE void add_quads(int rows, dm_type type, weight_form form, const weight_view *weights, ptrdiff_t group,
                      const int32_t *inputs, int first, int end, ivec dots[][2]) {
#ifdef DOT_SQUARE
    if (form == SQUARES) {
        add_squares(rows, type, weights->unpacked->codes[group], inputs, first, end, dots);
        return;
    }
#endif
    UNROLLED for (int quad = first; quad < end; quad++) {
#ifdef DOT_PAIRED
        if (form == PAIRED && starts_pair(spans_of(type), quad - 1)) continue;
        if (form == PAIRED && starts_pair(spans_of(type), quad)) {
            const uvec(*codes)[2] = &weights->unpacked->codes[group][quad];
            EACH_SUM {
                const int32_t *quads = quads_at(type, inputs, row) + quad;
                dots[row][side] = DOT_PAIRED(dots[row][side], quads[0], codes[1][side], quads[1], codes[0][side]);
            }
            continue;
        }
#endif
        uvec codes[2];
        EACH_SIDE codes[side] = form ? weights->unpacked->codes[group][quad][side] : operand_at(type, weights->packed, side, group, quad);
        add_quad(rows, type, dots, codes, inputs, quad);
    }
}

/* Like byte_at, for an index that varies. Loading the shift is quicker than moving it over from a scalar register. */
INLINE ivec span_byte(const uvec *words, ptrdiff_t index) {
    static const uint32_t shifts[4][LANES] = {{[0 ... LANES - 1] = 24}, {[0 ... LANES - 1] = 16}, {[0 ... LANES - 1] = 8}};
    return (ivec)(words[index >> 2] << (uvec)load(shifts[index & 3])) >> 24;
}

#ifndef DOT_BYTES
/* Like span_byte, but in both int16 of each lane. */
INLINE shorts span_byte_twice(const uvec *words, ptrdiff_t index) {
#define EACH_WORD(byte) EACH_BYTE(byte), EACH_BYTE(byte + 4), EACH_BYTE(byte + 8), EACH_BYTE(byte + 12)
#define EACH_LANE(byte) {EACH_WORD(byte), EACH_WORD(byte), EACH_WORD(byte), EACH_WORD(byte)}
    static const uint32_t picks[4][DM_MOST_LANES] = {EACH_LANE(0), EACH_LANE(1), EACH_LANE(2), EACH_LANE(3)};
    return (shorts)SHUFFLE_BYTES(words[index >> 2], (uvec)load(picks[index & 3])) >> 8;
}
#endif

/* Returns a span's scale in the form that the type's dot products need: an int16 repeated twice, or a float. */
INLINE ivec scale_at(dm_type type, const block_scales *scales, ptrdiff_t span) {
#ifndef DOT_BYTES
    if (sums_in_shorts(type)) return (ivec)(is_scaled(type) ? span_byte_twice(scales->scales, span) : 1 + (shorts){0});
#endif
    return (ivec)(is_scaled(type) ? to_floats(span_byte(scales->scales, span)) : splat(1));
}

/* Like read_scales, but makes the mins of a block of 256 relative to its factor. They then join the same totals as the
 * dot products, in between which their multiplications cost less than in a run of their own. */
INLINE void read_relative_scales(dm_type type, const char *block, int side, block_scales *out) {
    read_scales(type, block, side, out);
    if (!is_scaled(type) || !DM_FORMATS[type].has_min) return;
    ivec vanishes = out->factor == splat(0); /* then the scales become 0 in its place */
    UNROLLED for (int word = 0; word < 2 * spans_of(type); word++) out->scales[word] &= (uvec)~vanishes;
    out->factor = choose(vanishes, splat(1), out->factor);
    out->min_factor /= -out->factor;
}

INLINE vec min_at(dm_type type, const block_scales *scales, ptrdiff_t span) {
    return is_scaled(type) ? scales->min_factor * to_floats(span_byte(scales->mins, span)) : scales->min_factor;
}

/* Unpacks the factor, scales and mins of the block with this `index` among the unpacked ones. */
INLINE void unpack_scales(dm_type type, const char *block, ptrdiff_t index, unpacked_weights *out) {
    const dm_format *format = &DM_FORMATS[type];
    EACH_SIDE {
        block_scales scales;
        read_relative_scales(type, block, side, &scales);
        out->factors[index][side] = scales.factor;
        UNROLLED for (int span = 0; span < format->values / format->span; span++) {
            if (is_scaled(type)) out->scales[span][side] = scale_at(type, &scales, span);
            if (format->has_min) out->mins[index + span][side] = min_at(type, &scales, span);
        }
    }
}

INLINE vec factor_at(weight_form form, const weight_view *weights, ptrdiff_t block, int side) {
    return form ? weights->unpacked->factors[block][side] : weights->scales[side].factor;
}

/* Returns `total` plus what the mins of a group contribute to one row and side. */
INLINE vec with_mins(dm_type type, weight_form form, const weight_view *weights, ptrdiff_t group, const int32_t *inputs,
                     int row, int side, vec total) {
    UNROLLED for (int part = 0; part < DM_FORMATS[type].has_min * spans_of(type); part++) {
        ptrdiff_t span = group * spans_of(type) + part;
        vec min = form ? weights->unpacked->mins[span][side] : min_at(type, &weights->scales[side], span);
        total = VECTOR_FMA(min, float_at(type, inputs, row, SUMS_WORD + part), total);
    }
    return total;
}

/* Returns `earlier` plus a partial dot product times its span's scale: integers if sums_in_shorts, or else floats. */
INLINE ivec with_part(dm_type type, weight_form form, const weight_view *weights, ptrdiff_t group, int part, int side,
                      ivec dot, ivec earlier) {
    ptrdiff_t span = group * spans_of(type) + part * spans_of(type) / parts_of(type);
    ivec scale = form && is_scaled(type) ? weights->unpacked->scales[span][side] : scale_at(type, &weights->scales[side], span);
#ifndef DOT_BYTES
    if (sums_in_shorts(type)) return (part ? earlier : (ivec){0}) + MULTIPLY_SHORTS(dot, scale);
#endif
    if (!is_scaled(type)) return (ivec)to_floats(dot);
    if (!part && form != PAIRED) return (ivec)(to_floats(dot) * (vec)scale);
    return (ivec)VECTOR_FMA(to_floats(dot), (vec)scale, part ? (vec)earlier : weights->unpacked->offsets[group][side]);
}

/* totals[row][side] += a group's product, without the factor of a block of 256. */
INLINE void add_group(int rows, dm_type type, weight_form form, const weight_view *weights, ptrdiff_t group,
                      const int32_t *inputs, vec totals[][2]) {
    int parts = parts_of(type), has_offsets = form == PAIRED || zero_of(type);
    ivec dots[MOST_TILE_ROWS][2], scaled_dots[MOST_TILE_ROWS][2];
    EACH_SUM scaled_dots[row][side] = (ivec){0};
    UNROLLED for (int part = 0; part < parts; part++) {
        EACH_SUM dots[row][side] = has_offsets ? offset_at(type, inputs, row, part) : (ivec){0};
        add_quads(rows, type, form, weights, group, inputs, part * 8 / parts, (part + 1) * 8 / parts, dots);
        if (part < parts - 1)
            EACH_SUM scaled_dots[row][side] = with_part(type, form, weights, group, part, side, dots[row][side], scaled_dots[row][side]);
    }
    EACH_SUM {
        ivec dot = with_part(type, form, weights, group, parts - 1, side, dots[row][side], scaled_dots[row][side]);
        vec scale = float_at(type, inputs, row, SCALE_WORD);
        if (!is_scaled(type)) scale *= factor_at(form, weights, group, side);
        vec total = with_mins(type, form, weights, group, inputs, row, side, totals[row][side]);
        totals[row][side] = VECTOR_FMA(sums_in_shorts(type) ? to_floats(dot) : (vec)dot, scale, total);
    }
    __asm__("" ::: "memory"); /* Keeps the next group's loads from taking registers early. */
}

/* sums[row][side] += the product of `groups` groups, `stride` words apart: a whole block, or a run of blocks of one
 * group each. */
INLINE void add_groups(int rows, dm_type type, weight_form form, const weight_view *weights, int groups,
                       const int32_t *inputs, ptrdiff_t stride, prefetcher *ahead, vec sums[][2]) {
    int scaled = is_scaled(type), unroll = form ? 1 : DM_FORMATS[type].unroll;
    vec totals[MOST_TILE_ROWS][2];
    EACH_SUM totals[row][side] = scaled ? splat(0) : sums[row][side];
    ROLLED for (ptrdiff_t round = 0; round < groups / unroll; round++) {
        UNROLLED for (int step = 0; step < unroll; step++, inputs += stride) {
            fetch_ahead(ahead);
            add_group(rows, type, form, weights, round * unroll + step, inputs, totals);
        }
    }
    EACH_SUM sums[row][side] = scaled ? VECTOR_FMA(factor_at(form, weights, 0, side), totals[row][side], sums[row][side]) : totals[row][side];
}

INLINE const int32_t *tile_inputs(dm_type type, const dm_op *op, int first_row) {
    return (const int32_t *)op->quantized + (size_t)first_row * (op->weight.inputs / DM_GROUP) * group_words(type);
}

/* Multiplies one tile by a whole panel, which it unpacks in registers. */
INLINE void integer_tile(int rows, dm_type type, const tile_job *job, vec sums[][2]) {
    int groups = DM_FORMATS[type].values / DM_GROUP, slabs = job->op->weight.inputs / DM_FORMATS[type].values;
    const int32_t *inputs = tile_inputs(type, job->op, job->first_row);
    prefetcher ahead = new_prefetcher(job->ahead, dm_slab_bytes(type, LANES) / groups, 1, job->tiles);
    EACH_SUM sums[row][side] = splat(0);
    for (int slab = 0; slab < slabs; slab++, inputs += groups * rows * group_words(type)) {
        weight_view weights;
        weights.packed = slab_at(type, job, slab);
        EACH_SIDE read_relative_scales(type, weights.packed, side, &weights.scales[side]);
        add_groups(rows, type, PACKED, &weights, groups, inputs, rows * group_words(type), &ahead, sums);
    }
}
