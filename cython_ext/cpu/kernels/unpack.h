/* Decodes the bits of each quantized type, for the LANES columns of one side of a panel at once.
 *
 * A lane holds one column's words as in its GGUF block, except for the bits that pack.c moves. Four neighbouring codes
 * (a quad) share a word. */

#define EACH_BYTE(value) ((uint32_t)(value) * 0x01010101u)

typedef uint16_t half_lanes __attribute__((vector_size(2 * LANES)));

typedef struct {
    vec factor, min_factor;
    uvec scales[4], mins[4]; /* a signed byte for each span */
} block_scales;

INLINE uvec word_at(const char *block, int side, ptrdiff_t index) { return (uvec)load(block + 4 * (index * PANEL + side * LANES)); }

INLINE const char *field_at(dm_type type, const char *block, int side, int index) {
    return block + 4 * DM_FORMATS[type].words * PANEL + DM_FORMATS[type].field_bytes * (index * PANEL + side * LANES);
}

INLINE uvec integer_field(dm_type type, const char *block, int side, int index) {
    uint8_t __attribute__((vector_size(LANES))) narrow;
    half_lanes wide;
    if (DM_FORMATS[type].field_bytes == 1) {
        memcpy(&narrow, field_at(type, block, side, index), sizeof narrow);
        return __builtin_convertvector(narrow, uvec);
    }
    memcpy(&wide, field_at(type, block, side, index), sizeof wide);
    return __builtin_convertvector(wide, uvec);
}

/* In each byte, extracts the `count` bits from bit `from`, and moves them to bit `to`. */
INLINE uvec bits(uvec word, int from, int count, int to) {
    uint32_t mask = (1u << count) - 1;
    if (!__builtin_constant_p(from)) return (word >> from & EACH_BYTE(mask)) << to;
    return (from >= to ? word >> (from - to) : word << (to - from)) & EACH_BYTE(mask << to);
}

INLINE uvec repeated(const int8_t table[16]) {
    uvec copies;
    UNROLLED for (int part = 0; part < LANES / 4; part++) memcpy((char *)&copies + 16 * part, table, 16);
    return copies;
}

/* Replaces each byte of `codes`, all of which are below 16, by its entry in the table. */
INLINE uvec look_up(const int8_t table[16], uvec codes) { return SHUFFLE_BYTES(repeated(table), codes); }

/* Returns the codes of inputs 4 * quad to 4 * quad + 3 of a block's group, one in each byte. grids.h does this for the
 * types with a grid. */
INLINE uvec codes_at(dm_type type, const char *block, int side, ptrdiff_t group, int quad) {
    static const int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    static const int8_t mxfp4_codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#define WORD(index) word_at(block, side, index)
/* A group in four words from `first`: 16 values in the low nibbles, then 16 in the high ones. */
#define NIBBLES(first) bits(WORD((first) + quad % 4), quad / 4 * 4, 4, 0)
    switch (type) {
    case DM_Q4_0: case DM_Q4_1: return NIBBLES(0);
    case DM_Q5_0: case DM_Q5_1: return NIBBLES(1) | bits(WORD(0), quad, 1, 4);
    case DM_IQ4_NL: return look_up(iq4_values, NIBBLES(0));
    case DM_IQ4_XS: return look_up(iq4_values, NIBBLES(1 + 4 * group));
    case DM_MXFP4: return look_up(mxfp4_codes, NIBBLES(0));
    case DM_Q2_K: return bits(WORD(4 + (group >> 2) * 8 + quad), (group & 3) * 2, 2, 0);
    case DM_Q3_K: return bits(WORD(8 + (group >> 2) * 8 + quad), (group & 3) * 2, 2, 0) | bits(WORD(quad), group, 1, 2);
    case DM_Q4_K: return bits(WORD(3 + (group >> 1) * 8 + quad), (group & 1) * 4, 4, 0);
    case DM_Q5_K:
        return bits(WORD(11 + (group >> 1) * 8 + quad), (group & 1) * 4, 4, 0) | bits(WORD(3 + quad), group, 1, 4);
    case DM_Q6_K: {
        ptrdiff_t first = 6 * group + quad / 4 * 3;
        if (quad % 4 < 3) return bits(WORD(first + quad % 4), 0, 6, 0);
        return bits(WORD(first), 6, 2, 0) | bits(WORD(first + 1), 6, 2, 2) | bits(WORD(first + 2), 6, 2, 4);
    }
    default: return WORD(quad);
    }
}

INLINE uvec less_32(uvec six_bits) { return (uvec)((bytes)six_bits - 32); }

/* Each of IQ1_M's last four half words has four scales of three bits, and above them a nibble of the factor. */
INLINE void read_iq1_m_scales(const char *block, int side, block_scales *out) {
    uvec factor = {0};
    UNROLLED for (int index = 0; index < 4; index++) {
        uvec half = WORD(12 + index / 2) >> index % 2 * 16;
        factor |= (half >> 12 & 15) << 4 * index;
        out->scales[index] = (half << 1 & 0xe) | (half << 6 & 0xe00) | (half << 11 & 0xe0000) | (half << 16 & 0xe000000) | EACH_BYTE(1);
    }
    half_lanes halves = __builtin_convertvector(factor, half_lanes);
    out->factor = LOAD_HALVES(&halves) * DM_GRID_FORMATS[DM_IQ1_M].unit;
}

INLINE void read_grid_scales(dm_type type, const char *block, int side, block_scales *out) {
    int first_sign = dm_first_sign_word(type), words = DM_GROUP / DM_FORMATS[type].span;
    out->factor = LOAD_HALVES(field_at(type, block, side, 0)) * DM_GRID_FORMATS[type].unit;
    for (int index = 0; index < words; index++) {
        uvec scales = {0};
        if (index < words - DM_GRID_FORMATS[type].parity) scales = WORD(first_sign + 8 + index);
        else UNROLLED for (int group = 0; group < 8; group++)
            scales |= WORD(first_sign + group) >> dm_parity_shift(group) & DM_PARITY_BITS >> dm_parity_shift(group);
        out->scales[2 * index] = bits(scales, 0, 4, 1) | EACH_BYTE(1);
        out->scales[2 * index + 1] = bits(scales, 4, 4, 1) | EACH_BYTE(1);
    }
}

INLINE void read_scales(dm_type type, const char *block, int side, block_scales *out) {
    if (dm_has_grid(type)) {
        if (type == DM_IQ1_M) read_iq1_m_scales(block, side, out);
        else read_grid_scales(type, block, side, out);
        return;
    }
    if (type == DM_MXFP4) { /* the factor is half of the stored power of two, since the codes are doubled */
        uvec exponent = integer_field(type, block, side, 0);
        out->factor = choose(exponent < 2, (vec)((exponent + 1) << 21), (vec)((exponent - 1) << 23));
        return;
    }
    out->factor = LOAD_HALVES(field_at(type, block, side, 0));
    if (DM_FORMATS[type].has_min) out->min_factor = LOAD_HALVES(field_at(type, block, side, 1));
    switch (type) {
    case DM_Q2_K:
        UNROLLED for (int index = 0; index < 4; index++) {
            out->scales[index] = bits(WORD(index), 0, 4, 0);
            out->mins[index] = bits(WORD(index), 4, 4, 0);
        }
        break;
    case DM_Q3_K:
        UNROLLED for (int index = 0; index < 4; index++)
            out->scales[index] = less_32(bits(WORD(24 + index % 2), index / 2 * 4, 4, 0) | bits(WORD(26), 2 * index, 2, 4));
        break;
    case DM_Q4_K: case DM_Q5_K:
        out->scales[0] = bits(WORD(0), 0, 6, 0);
        out->scales[1] = bits(WORD(2), 0, 4, 0) | bits(WORD(0), 6, 2, 4);
        out->mins[0] = bits(WORD(1), 0, 6, 0);
        out->mins[1] = bits(WORD(2), 4, 4, 0) | bits(WORD(1), 6, 2, 4);
        break;
    case DM_Q6_K:
        UNROLLED for (int index = 0; index < 4; index++) out->scales[index] = WORD(48 + index);
        break;
    case DM_IQ4_XS: {
        uvec low = WORD(0), high = integer_field(type, block, side, 1), scales[2] = {{0}};
        UNROLLED for (int span = 0; span < 8; span++)
            scales[span / 4] |= ((low >> 4 * span & 15) | (high >> 2 * span & 3) << 4) << span % 4 * 8;
        out->scales[0] = less_32(scales[0]);
        out->scales[1] = less_32(scales[1]);
        break;
    }
    default: break;
    }
#undef NIBBLES
#undef WORD
}

/* Returns, in each lane, the signed byte number `index` of a run of words. */
INLINE ivec byte_at(const uvec *words, int index) { return (ivec)(words[index >> 2] << (24 - 8 * (index & 3))) >> 24; }
