/* Activations as the integer kernels read them: int8, with a scale for each DM_GROUP inputs of each row.
 *
 * Rows are stored as [tile][group][row of the tile], so that a tile reads one stream. A group is a run of 32-bit words:
 *
 *   scale    a float
 *   sums     for the types with a min, the sum of each span's dequantized values, as floats
 *   offsets  the start of each partial dot product, which cancels the codes' zero point and the row's share of pairing
 *   quads    four int8 each; if widened, a quad is two words of int16: values 0 and 2, then 1 and 3
 */

#define QUANTIZE_GROUPS 16 /* the groups that one task quantizes in each row */
#define MOST_TILE_ROWS 8

INLINE int is_scaled(dm_type type) { return DM_FORMATS[type].values > DM_GROUP; }
INLINE int has_signed_codes(dm_type type) { return DM_FORMATS[type].largest > 63; }
INLINE int spans_of(dm_type type) { return DM_FORMATS[type].span == DM_GROUP ? 1 : 2; } /* in a group */

#ifdef DOT_BYTES
INLINE int is_widened(dm_type type) { return 0; }
INLINE int sums_in_shorts(dm_type type) { return 0; }
#else
/* Without a dot product instruction, bytes are multiplied into int16, which full-size codes would overflow. */
INLINE int is_widened(dm_type type) { return has_signed_codes(type); }
INLINE int sums_in_shorts(dm_type type) { return !is_widened(type); }
#endif

/* Signed codes are shifted up by 128 for an instruction that takes unsigned ones. */
INLINE int is_shifted(dm_type type) { return DOT_TAKES_UNSIGNED && !is_widened(type) && has_signed_codes(type); }
INLINE int zero_of(dm_type type) { return is_shifted(type) ? 128 : DM_FORMATS[type].zero; }

/* Returns the number of partial dot products in a group: one for each span, or more if an int16 can hold the sum of
 * only 8 or 4 products. */
INLINE int parts_of(dm_type type) {
    int largest = sums_in_shorts(type) ? DM_FORMATS[type].largest : 0;
    return largest > 32 ? 4 : largest > 16 ? 2 : spans_of(type);
}

/* Pairing is Winograd's inner product. For inputs x, y and codes v, w,
 *
 *   x v + y w = (x + w) (y + v) - x y - v w,
 *
 * where x y belongs to the row and v w to the column. So two quads take one multiplication and two additions, in place
 * of two multiplications. That pays on a processor whose adders would otherwise idle, and gives the same integer.
 *
 * The sums must fit a byte. So codes are centred on `middle_of`, and activations leave them room. They do so on every
 * instruction set, because results must not depend on it. Only blocks of 256 give up that precision: llama.cpp has one
 * scale for all their activations, and so is still less precise, but it rounds those of other blocks as we do. */
INLINE int can_pair(dm_type type) { return is_scaled(type) && DM_FORMATS[type].largest <= 32; }
INLINE int middle_of(dm_type type) { return DM_FORMATS[type].zero ?: (DM_FORMATS[type].largest + 1) / 2; }

INLINE int largest_activation(dm_type type) {
    return 127 - (!can_pair(type) ? 0 : DM_FORMATS[type].zero ? DM_FORMATS[type].largest : middle_of(type));
}

/* Whether this quad of a group is paired with the next. Single quads between the pairs keep the multipliers as busy as
 * the adders. */
INLINE int starts_pair(int spans, int quad) { return quad >= 0 && quad % (spans == 1 ? 3 : 4) == 0; }

#ifndef HAS_SPARE_ADDERS
#define HAS_SPARE_ADDERS 0
#endif

/* Whether a multiplication of this many rows unpacks its weights into memory, for all its tiles to share. */
INLINE int shares_weights(dm_type type, int rows) {
#ifndef DOT_SQUARE
    if (type == DM_Q8_0) return rows >= 48; /* its codes need no unpacking, so a copy in the L1 cache gains little */
#endif
#ifdef SHUFFLE_SHORTS
    if (dm_has_grid(type)) return rows > 1;
#endif
    return rows >= LEAST_SHARING_ROWS || dm_has_grid(type);
}

INLINE int pairs_quads(dm_type type, int rows) {
    return rows >= LEAST_SHARING_ROWS && shares_weights(type, rows) && can_pair(type) && HAS_SPARE_ADDERS;
}

INLINE int sharing_tile_rows(dm_type type) { return SHARING_TILE_ROWS(parts_of(type)); }
INLINE int integer_tile_rows(dm_type type, int rows) { return shares_weights(type, rows) ? sharing_tile_rows(type) : INTEGER_TILE_ROWS; }

/* The indexes of a group's words. */
enum { SCALE_WORD, SUMS_WORD };
INLINE int offsets_word(dm_type type) { return SUMS_WORD + DM_FORMATS[type].has_min * spans_of(type); }
INLINE int quads_word(dm_type type) { return offsets_word(type) + parts_of(type); }
INLINE int group_words(dm_type type) { return quads_word(type) + DM_GROUP / 4 * (1 + is_widened(type)); }
INLINE size_t group_bytes(dm_type type) { return 4 * group_words(type); }
_Static_assert(4 * 2 + 2 * DM_GROUP < DM_MOST_GROUP_BYTES, "the caller sizes the buffer by this, with room to spare");

/* The functions below quantize LANES groups together. What a group has one of, such as its scale, is in its lane. */

/* Returns each group's largest magnitude. Magnitudes are compared as integers, so that a NaN counts as the largest and
 * reaches the result, as it would in floats. */
INLINE vec largest_magnitudes(const float *const groups[LANES]) {
    ivec most[LANES];
    UNROLLED for (int group = 0; group < LANES; group++) {
        most[group] = (ivec)load(groups[group]) & INT32_MAX;
        UNROLLED for (int k = LANES; k < DM_GROUP; k += LANES) most[group] = greater(most[group], (ivec)load(groups[group] + k) & INT32_MAX);
    }
    UNROLLED for (int count = LANES / 2; count; count /= 2) UNROLLED for (int k = 0; k < count; k++)
        most[k] = greater(even_lanes(most[2 * k], most[2 * k + 1]), odd_lanes(most[2 * k], most[2 * k + 1]));
    return choose((vec)most[0] < splat(1e-20f), splat(0), (vec)most[0]); /* keeps the scales clear of subnormals */
}

/* Transposes the groups' bytes, so that quads[quad] has that quad of every group. */
INLINE void gather_quads(const int8_t narrow[LANES * DM_GROUP], uvec quads[8]) {
    ivec from[8], to[8];
    memcpy(from, narrow, sizeof from);
    UNROLLED for (int round = 0; round < 3; round++) {
        UNROLLED for (int k = 0; k < 4; k++) {
            to[k] = even_lanes(from[2 * k], from[2 * k + 1]);
            to[4 + k] = odd_lanes(from[2 * k], from[2 * k + 1]);
        }
        UNROLLED for (int k = 0; k < 8; k++) from[k] = to[k];
    }
    UNROLLED for (int k = 0; k < 8; k++) quads[k] = (uvec)from[k];
}

#ifdef DOT_PAIRED
/* Finds the sums and the offsets among the groups' `words`. `spans` is spans_of(type), as a constant. */
INLINE void sum_groups(int spans, dm_type type, int paired, const uvec quads[8], ivec *words) {
    const uvec ones = EACH_BYTE(1) + (uvec){0};
    UNROLLED for (int span = 0; span < spans; span++) {
        ivec sum = {0}, paired_sum = {0}, products = {0};
        UNROLLED for (int quad = span * 8 / spans; quad < (span + 1) * 8 / spans; quad++) {
            sum = DOT_LANES(sum, ones, quads[quad]);
            if (!starts_pair(spans, quad)) continue;
            paired_sum = DOT_LANES(DOT_LANES(paired_sum, ones, quads[quad]), ones, quads[quad + 1]);
            products = DOT_LANES(products, quads[quad] ^ EACH_BYTE(128), quads[quad + 1]);
        }
        if (DM_FORMATS[type].has_min) words[SUMS_WORD + span] = (ivec)((vec)words[SCALE_WORD] * to_floats(sum));
        words[offsets_word(type) + span] = (paired ? middle_of(type) * paired_sum - products : (ivec){0}) - zero_of(type) * sum;
    }
}
#else
INLINE ivec sum_of_shorts(shorts both) { return ((ivec)((uvec)both << 16) >> 16) + ((ivec)both >> 16); }

/* The same without pairing. If products are summed in int16, each half of a quad needs its own offset. */
INLINE void sum_groups(int spans, dm_type type, int paired, const uvec quads[8], ivec *words) {
    shorts pairs[4]; /* [two quads], with the sums of their first and second halves in the int16 of each lane */
    UNROLLED for (int pair = 0; pair < 4; pair++) {
        pairs[pair] = (shorts){0};
        UNROLLED for (int quad = 2 * pair; quad < 2 * pair + 2; quad++)
            pairs[pair] += ((shorts)((ushorts)quads[quad] << 8) >> 8) + ((shorts)quads[quad] >> 8);
    }
    const shorts halves[2] = {pairs[0] + pairs[1], pairs[2] + pairs[3]}, whole = halves[0] + halves[1];
    for (int span = 0; span < spans * DM_FORMATS[type].has_min; span++)
        words[SUMS_WORD + span] = (ivec)((vec)words[SCALE_WORD] * to_floats(sum_of_shorts(spans == 1 ? whole : halves[span])));
    for (int part = 0, parts = parts_of(type); part < parts; part++) {
        shorts sum = parts == 1 ? whole : parts == 2 ? halves[part] : pairs[part];
        words[offsets_word(type) + part] =
            sums_in_shorts(type) ? (ivec)((ushorts)sum * (uint16_t)-zero_of(type)) : -zero_of(type) * sum_of_shorts(sum);
    }
}
#endif

/* Writes the first `count` of the groups to `out`, one after another. */
static TARGET void quantize_groups(dm_type type, int paired, const float *const groups[LANES], int count, int32_t *out) {
    const vec most = largest_magnitudes(groups), limit = splat(largest_activation(type)), rounder = splat(0x1.8p23f);
    const vec factors = choose(most == splat(0), splat(0), limit / most);
    uint32_t rounded[LANES * DM_GROUP]; /* The addition leaves the nearest integer in the low bits. */
    for (int group = 0; group < LANES; group++) UNROLLED for (int k = 0; k < DM_GROUP; k += LANES)
        store((float *)rounded + group * DM_GROUP + k, load(groups[group] + k) * splat(factors[group]) + rounder);

    ivec words[SUMS_WORD + 2 + 4] = {(ivec)(most / limit)};
    int header = quads_word(type), stride = group_words(type);
    if (is_widened(type)) {
        words[SCALE_WORD] = (ivec)((vec)words[SCALE_WORD] * splat(1.0f / 256)); /* widening leaves the codes 256 times as large */
        for (int group = 0; group < count; group++) for (int k = 0; k < DM_GROUP; k += 4) for (int odd = 0; odd < 2; odd++) {
            const uint32_t *values = rounded + group * DM_GROUP + k + odd;
            out[group * stride + header + k / 2 + odd] = (uint16_t)values[0] | values[2] << 16;
        }
    } else {
        int8_t narrow[LANES * DM_GROUP];
        for (int k = 0; k < LANES * DM_GROUP; k++) narrow[k] = (int8_t)rounded[k];
        for (int group = 0; group < count; group++) memcpy(out + group * stride + header, narrow + group * DM_GROUP, DM_GROUP);
        uvec quads[8];
        gather_quads(narrow, quads);
        if (spans_of(type) == 1) sum_groups(1, type, paired, quads, words);
        else sum_groups(2, type, paired, quads, words);
    }
    for (int word = 0; word < header; word++)
        for (int group = 0; group < count; group++) out[group * stride + word] = words[word][group];
}

/* Like quantize_groups, for what that rounds away. */
static __attribute__((noinline)) TARGET void quantize_residuals(dm_type type, int paired, const float *const groups[LANES], int count,
                                                                int32_t *out) {
    const vec most = largest_magnitudes(groups), limit = splat(largest_activation(type)), rounder = splat(0x1.8p23f);
    const vec factors = choose(most == splat(0), splat(0), limit / most), scales = most / limit;
    float residuals[LANES][DM_GROUP];
    const float *sources[LANES];
    for (int group = 0; group < LANES; group++) {
        sources[group] = residuals[group];
        UNROLLED for (int k = 0; k < DM_GROUP; k += LANES) {
            vec x = load(groups[group] + k), code = (x * splat(factors[group]) + rounder) - rounder;
            store(residuals[group] + k, x - code * splat(scales[group]));
        }
    }
    quantize_groups(type, paired, sources, count, out);
}

static inline int refines_any(const dm_op *op, int first_row, int end_row) {
    for (int row = first_row; op->refined && row < end_row; row++)
        if (op->refined[row]) return 1;
    return 0;
}

static inline int quantize_chunks(const dm_op *op) { return dm_ceil_div(op->weight.inputs / DM_GROUP, QUANTIZE_GROUPS); }

INLINE int quantize_tasks(const dm_op *op, int rows) {
    return dm_ceil_div(rows, integer_tile_rows(op->weight.type, rows)) * quantize_chunks(op);
}

INLINE const float *source_group(const dm_op *op, int row, int group) {
    return cell(&op->in, op->dispatches ? op->routing.rows[row] : row, group * DM_GROUP);
}

static TARGET void quantize_task(const dm_op *op, int rows, int task) {
    dm_type type = op->weight.type;
    int tiles = dm_ceil_div(rows, integer_tile_rows(type, rows)), tile = task % tiles;
    int groups = op->weight.inputs / DM_GROUP, first_group = task / tiles * QUANTIZE_GROUPS;
    int first = dm_share(rows, tiles, tile), own_rows = dm_share(rows, tiles, tile + 1) - first, count = 0;
    const float *sources[QUANTIZE_GROUPS * MOST_TILE_ROWS], *upcoming[QUANTIZE_GROUPS * MOST_TILE_ROWS];
    for (int group = first_group; group < dm_min(groups, first_group + QUANTIZE_GROUPS); group++) {
        for (int row = first; row < first + own_rows; row++, count++) {
            sources[count] = source_group(op, row, group);
            upcoming[count] = source_group(op, dm_min(row + own_rows, rows - 1), group);
        }
    }
    for (int spare = count; spare % LANES; spare++) sources[spare] = sources[0];
    size_t word = ((size_t)first * groups + first_group * own_rows) * group_words(type);
    int paired = pairs_quads(type, rows), refines = refines_any(op, first, first + own_rows);
    for (int done = 0; done < count; done += LANES, word += LANES * group_words(type)) {
        /* The next task reads the next tile. With many rows, that has left the nearer caches. */
        for (int k = done; k < dm_min(count, done + LANES) && tile < tiles - 1; k++)
            UNROLLED for (int column = 0; column < DM_GROUP; column += 16) prefetch(upcoming[k] + column);
        quantize_groups(type, paired, sources + done, dm_min(LANES, count - done), (int32_t *)op->quantized + word);
        if (refines) quantize_residuals(type, paired, sources + done, dm_min(LANES, count - done), (int32_t *)op->residuals + word);
    }
}
