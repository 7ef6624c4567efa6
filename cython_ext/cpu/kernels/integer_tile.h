/* Multiplies a few rows of int8 activations by one panel of quantized weights.
 *
 * Codes are unpacked in registers, once for all rows of the tile, or into memory, once for many tiles.
 *
 * A group's scaled dot product is an integer below 2^24, so it is exact whichever instructions sum it. The float steps
 * that follow come in the same order on every instruction set, as one chain for each row and column. */

#define EACH_SIDE UNROLLED for (int side = 0; side < 2; side++)
#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) EACH_SIDE

INLINE int is_scaled(dm_type type) { return DM_FORMATS[type].values > DM_GROUP; }

INLINE const input_group *input_at(dm_type type, const char *inputs, int index) {
    return (const input_group *)(inputs + index * group_bytes(type));
}

/* dots[row][side] += the products of one quad of inputs. */
INLINE void add_quad(int rows, dm_type type, ivec dots[][2], const uvec codes[2], const char *inputs, int quad) {
#ifdef DOT_BYTES
    EACH_SUM {
        uvec operand = is_shifted(type) ? codes[side] ^ EACH_BYTE(128) : codes[side];
        dots[row][side] = DOT_BYTES(dots[row][side], operand, input_at(type, inputs, row)->quads, quad);
    }
#else
    UNROLLED for (int odd = 0; odd <= is_widened(type); odd++) EACH_SUM {
        const int32_t *quads = input_at(type, inputs, row)->quads;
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

#ifndef DOT_BYTES
/* Like byte_at, but in both int16 of each lane. */
INLINE shorts byte_twice(const uvec *words, int index) {
    uvec first_bytes;
    UNROLLED for (int lane = 0; lane < LANES; lane++) first_bytes[lane] = EACH_BYTE(lane % 4 * 4);
    return (shorts)SHUFFLE_BYTES(words[index >> 2], first_bytes + EACH_BYTE(index & 3)) >> 8;
}
#endif

/* Returns a span's scale in the form that the type's dot products need: an int16 repeated twice, or a float. */
INLINE ivec scale_at(dm_type type, const block_scales *scales, int span) {
#ifndef DOT_BYTES
    if (sums_in_shorts(type)) return (ivec)(is_scaled(type) ? byte_twice(scales->scales, span) : 1 + (shorts){0});
#endif
    return (ivec)(is_scaled(type) ? to_floats(byte_at(scales->scales, span)) : splat(1));
}

INLINE vec min_at(dm_type type, const block_scales *scales, int span) {
    return is_scaled(type) ? -scales->min_factor * to_floats(byte_at(scales->mins, span)) : scales->min_factor;
}

typedef struct {
    uvec codes[8][8][2]; /* [group][quad][side] */
    ivec scales[16][2];
    vec mins[16][2];
} unpacked_block;

/* One block of a panel. Its codes, scales and mins come from `unpacked` if that is not NULL. */
typedef struct {
    const char *packed;
    block_scales scales[2];
    const unpacked_block *unpacked;
} block_view;

/* totals[row][side] += a group's dot product, times the scales that vary within the block. */
INLINE void add_group(int rows, dm_type type, int unpacked, const block_view *block, ptrdiff_t group, const char *inputs,
                      vec totals[][2]) {
    int parts = parts_of(type), scaled = is_scaled(type);
    ivec dots[INTEGER_TILE_ROWS][2], scaled_dots[INTEGER_TILE_ROWS][2]; /* integers if sums_in_shorts, else floats */
    UNROLLED for (int part = 0; part < parts; part++) {
        EACH_SUM dots[row][side] = (zero_of(type) ? input_at(type, inputs, row)->offsets[part] : 0) + (ivec){0};
        UNROLLED for (int step = 0; step < 8 / parts; step++) {
            int quad = part * 8 / parts + step;
            uvec codes[2];
            EACH_SIDE codes[side] = unpacked ? block->unpacked->codes[group][quad][side] : codes_at(type, block->packed, side, group, quad);
            add_quad(rows, type, dots, codes, inputs, quad);
        }
        ptrdiff_t span = DM_FORMATS[type].span == DM_GROUP ? group : 2 * group + part;
        EACH_SUM {
            ivec *sum = &scaled_dots[row][side];
            ivec scale = unpacked ? block->unpacked->scales[span][side] : scale_at(type, &block->scales[side], span);
#ifndef DOT_BYTES
            if (sums_in_shorts(type)) {
                *sum = (part ? *sum : (ivec){0}) + MULTIPLY_SHORTS(dots[row][side], scale);
                continue;
            }
#endif
            vec dot = to_floats(dots[row][side]);
            *sum = (ivec)(part ? VECTOR_FMA(dot, (vec)scale, (vec)*sum) : scaled ? dot * (vec)scale : dot);
        }
    }
    EACH_SUM {
        vec dot = sums_in_shorts(type) ? to_floats(scaled_dots[row][side]) : (vec)scaled_dots[row][side];
        vec scale = splat(input_at(type, inputs, row)->scale);
        totals[row][side] = VECTOR_FMA(dot, scaled ? scale : scale * block->scales[side].factor, totals[row][side]);
    }
    __asm__("" ::: "memory"); /* Spill `totals`, so that the next group's dot products have the registers. */
}

/* sums[row][side] += what a block's mins contribute. */
INLINE void add_mins(int rows, dm_type type, int unpacked, const block_view *block, const char *inputs, vec sums[][2]) {
    const dm_format *format = &DM_FORMATS[type];
    int spans_in_group = DM_GROUP / format->span;
    vec held[INTEGER_TILE_ROWS][2];
    EACH_SUM held[row][side] = sums[row][side];
    UNROLLED for (int span = 0; span < format->values / format->span; span++) EACH_SUM {
        vec min = unpacked ? block->unpacked->mins[span][side] : min_at(type, &block->scales[side], span);
        float sum = input_at(type, inputs, span / spans_in_group * rows + row)->sums[span % spans_in_group];
        held[row][side] = VECTOR_FMA(min, splat(sum), held[row][side]);
    }
    EACH_SUM sums[row][side] = held[row][side];
}

/* sums[row][side] += one block's product with the groups from `inputs`. */
INLINE void add_block(int rows, dm_type type, int unpacked, const block_view *block, const char *inputs, dm_streams *ahead,
                      int tiles, vec sums[][2]) {
    const dm_format *format = &DM_FORMATS[type];
    int groups = format->values / DM_GROUP, unroll = unpacked ? 1 : format->unroll;
    vec totals[INTEGER_TILE_ROWS][2];
    if (format->has_min) add_mins(rows, type, unpacked, block, inputs, sums);
    if (unpacked) fetch_ahead(ahead, dm_slab_bytes(type, LANES) / LEAST_SHARING_TILES, tiles / LEAST_SHARING_TILES);
    EACH_SUM totals[row][side] = splat(0);
    _Pragma("GCC unroll 1") for (ptrdiff_t round = 0; round < groups / unroll; round++) {
        UNROLLED for (int step = 0; step < unroll; step++, inputs += rows * group_bytes(type)) {
            if (!unpacked) fetch_ahead(ahead, dm_slab_bytes(type, LANES) / groups, tiles);
            add_group(rows, type, unpacked, block, round * unroll + step, inputs, groups > 1 ? totals : sums);
        }
    }
    if (groups > 1) EACH_SUM sums[row][side] = VECTOR_FMA(block->scales[side].factor, totals[row][side], sums[row][side]);
}

INLINE const char *tile_inputs(dm_type type, const dm_op *op, int first_row) {
    return op->quantized + (size_t)first_row * (op->weight.inputs / DM_GROUP) * group_bytes(type);
}

INLINE void integer_tile(int rows, dm_type type, const tile_job *job, vec sums[][2]) {
    int values = DM_FORMATS[type].values, slabs = job->op->weight.inputs / values, tiles = job->tiles;
    const char *inputs = tile_inputs(type, job->op, job->first_row);
    dm_streams ahead = job->ahead;
    EACH_SUM sums[row][side] = splat(0);
    for (int slab = 0; slab < slabs; slab++, inputs += values / DM_GROUP * rows * group_bytes(type)) {
        block_view block;
        block.packed = slab_at(type, job, slab);
        EACH_SIDE read_scales(type, block.packed, side, &block.scales[side]);
        add_block(rows, type, 0, &block, inputs, &ahead, tiles, sums);
    }
}

/* Multiplies all of a task's tiles, unpacking each block of weights only once. `starts` has each tile's first row.
 * Every tile has INTEGER_TILE_ROWS rows, or one fewer. */
INLINE void integer_tiles(dm_type type, const tile_job *job, const int *starts, vec sums[][2]) {
    const dm_format *format = &DM_FORMATS[type];
    int groups = format->values / DM_GROUP, tiles = job->tiles;
    dm_streams ahead = job->ahead;
    unpacked_block unpacked;
    block_view block = {.unpacked = &unpacked};
    memset(sums, 0, (starts[tiles] - starts[0]) * sizeof sums[0]);
    for (int slab = 0; slab < job->op->weight.inputs / format->values; slab++) {
        block.packed = slab_at(type, job, slab);
        EACH_SIDE read_scales(type, block.packed, side, &block.scales[side]);
        UNROLLED for (int group = 0; group < groups; group++) UNROLLED for (int quad = 0; quad < 8; quad++)
            EACH_SIDE unpacked.codes[group][quad][side] = codes_at(type, block.packed, side, group, quad);
        UNROLLED for (int span = 0; span < format->values / format->span; span++) EACH_SIDE {
            unpacked.scales[span][side] = scale_at(type, &block.scales[side], span);
            if (format->has_min) unpacked.mins[span][side] = min_at(type, &block.scales[side], span);
        }
        for (int tile = 0; tile < tiles; tile++) {
            int rows = starts[tile + 1] - starts[tile];
            const char *inputs = tile_inputs(type, job->op, starts[tile]) + slab * groups * rows * group_bytes(type);
            vec(*own)[2] = sums + starts[tile] - starts[0];
            if (rows == INTEGER_TILE_ROWS) add_block(INTEGER_TILE_ROWS, type, 1, &block, inputs, &ahead, tiles, own);
            else add_block(INTEGER_TILE_ROWS - 1, type, 1, &block, inputs, &ahead, tiles, own);
        }
    }
}
