/* A few rows of int8 activations times one panel of quantized weights.
 *
 * Codes are unpacked in registers, once for all rows of the tile. A group's scaled dot product is an integer below 2^24,
 * so it is exact by whichever instructions it is summed. The float steps that follow are the same on every instruction
 * set, and are one chain for each row and column.
 */

#define EACH_SUM UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int side = 0; side < 2; side++)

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
        } else { /* It may wrap around on the way, but ends within an int16. */
            ushorts products = (ushorts)MULTIPLY_BYTES(codes[side], quads[quad] + (ivec){0});
            dots[row][side] = (ivec)((ushorts)dots[row][side] + products);
        }
        __asm__("" : "+v"(dots[row][side])); /* or the compiler regroups the sums, and spills them */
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

/* totals[row][side] += a group's dot product, times the scales that vary within the block. */
INLINE void add_group(int rows, dm_type type, const char *block, const block_scales scales[2], ptrdiff_t group,
                      const char *inputs, vec totals[][2]) {
    const dm_format *format = &DM_FORMATS[type];
    int parts = parts_of(type), scaled = format->values > DM_GROUP;
    ivec dots[INTEGER_TILE_ROWS][2], scaled_dots[INTEGER_TILE_ROWS][2]; /* integers if sums_in_shorts, else floats */
    UNROLLED for (int part = 0; part < parts; part++) {
        EACH_SUM dots[row][side] = (zero_of(type) ? input_at(type, inputs, row)->offsets[part] : 0) + (ivec){0};
        UNROLLED for (int step = 0; step < 8 / parts; step++) {
            int quad = part * 8 / parts + step;
            uvec codes[2] = {codes_at(type, block, 0, group, quad), codes_at(type, block, 1, group, quad)};
            add_quad(rows, type, dots, codes, inputs, quad);
        }
        int span = format->span == DM_GROUP ? group : 2 * group + part;
        EACH_SUM {
            ivec *sum = &scaled_dots[row][side];
#ifndef DOT_BYTES
            if (sums_in_shorts(type)) {
                shorts scale = scaled ? byte_twice(scales[side].scales, span) : 1 + (shorts){0};
                *sum = (part ? *sum : (ivec){0}) + MULTIPLY_SHORTS(dots[row][side], scale);
                continue;
            }
#endif
            vec dot = to_floats(dots[row][side]), scale = scaled ? to_floats(byte_at(scales[side].scales, span)) : splat(1);
            *sum = (ivec)(part ? VECTOR_FMA(dot, scale, (vec)*sum) : scaled ? dot * scale : dot);
        }
    }
    EACH_SUM {
        vec dot = sums_in_shorts(type) ? to_floats(scaled_dots[row][side]) : (vec)scaled_dots[row][side];
        vec scale = splat(input_at(type, inputs, row)->scale);
        totals[row][side] = VECTOR_FMA(dot, scaled ? scale : scale * scales[side].factor, totals[row][side]);
    }
    __asm__("" ::: "memory"); /* The totals wait in memory: the next group's dot products need the registers. */
}

/* sums[row][side] += what a block's mins contribute. */
INLINE void add_mins(int rows, dm_type type, const block_scales scales[2], const char *inputs, vec sums[][2]) {
    const dm_format *format = &DM_FORMATS[type];
    int spans_in_group = DM_GROUP / format->span;
    UNROLLED for (int span = 0; span < format->values / format->span; span++) EACH_SUM {
        vec min = scales[side].min_factor;
        if (format->values > DM_GROUP) min = -min * to_floats(byte_at(scales[side].mins, span));
        float sum = input_at(type, inputs, span / spans_in_group * rows + row)->sums[span % spans_in_group];
        sums[row][side] = VECTOR_FMA(min, splat(sum), sums[row][side]);
    }
}

INLINE void integer_tile(int rows, dm_type type, const tile_job *job, vec sums[][2]) {
    const dm_format *format = &DM_FORMATS[type];
    int groups = format->values / DM_GROUP, tiles = job->tiles;
    const char *inputs = job->op->quantized + (size_t)job->first_row * (job->op->weight.inputs / DM_GROUP) * group_bytes(type);
    dm_streams ahead = job->ahead;
    EACH_SUM sums[row][side] = splat(0);
    for (int slab = 0, slabs = job->op->weight.inputs / format->values; slab < slabs; slab++) {
        const char *block = slab_at(type, job, slab);
        block_scales scales[2];
        vec totals[INTEGER_TILE_ROWS][2];
        UNROLLED for (int side = 0; side < 2; side++) read_scales(type, block, side, &scales[side]);
        if (format->has_min) add_mins(rows, type, scales, inputs, sums);
        EACH_SUM totals[row][side] = splat(0);
        _Pragma("GCC unroll 1") for (ptrdiff_t round = 0; round < groups / format->unroll; round++) {
            UNROLLED for (int step = 0; step < format->unroll; step++, inputs += rows * group_bytes(type)) {
                fetch_ahead(&ahead, dm_slab_bytes(type, LANES) / groups, tiles);
                add_group(rows, type, block, scales, round * format->unroll + step, inputs, groups > 1 ? totals : sums);
            }
        }
        if (groups > 1) EACH_SUM sums[row][side] = VECTOR_FMA(scales[side].factor, totals[row][side], sums[row][side]);
    }
}
