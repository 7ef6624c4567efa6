/* Rearranges a matrix into panels. It only moves bits, so a matrix keeps its size and values. */
#include <string.h>

#include "program.h"

#define INLINE static inline __attribute__((always_inline))

/* Exchanges two binary digits of each bit's position: digit `low`, and the one above it. */
INLINE uint32_t exchange_digits(uint32_t word, int low) {
    static const uint32_t moving_up[] = {0x22222222, 0x0c0c0c0c, 0x00f000f0, 0x0000ff00};
    uint32_t differences = (word ^ word >> (1 << low)) & moving_up[low];
    return word ^ differences ^ differences << (1 << low);
}

/* Deals runs of 2^`digit` bits to the low and the high half of the word in turn. */
INLINE uint32_t deal(uint32_t word, int digit) {
    _Pragma("GCC unroll 4") for (; digit < 4; digit++) word = exchange_digits(word, digit);
    return word;
}

/* Moves value i's bit from bit i to bit i / 4 of byte i % 4, so that one shift lines up the bits of a quad. */
INLINE uint32_t bits_by_byte(uint32_t bits) { return deal(deal(bits, 0), 0); }

/* Moves nibble i to the low half of byte i if i < 4, and otherwise to the high half of byte i - 4. */
INLINE uint32_t nibbles_by_byte(uint32_t word) { return exchange_digits(exchange_digits(word, 3), 2); }

/* Q6_K spreads each code over two distant words. This gives each span three words instead: each byte holds a code of
 * one of the first three quads in its low six bits, and two bits of the fourth quad's code above it. */
static void six_bits_by_span(const char *block, uint32_t *moved) {
    uint32_t words[48];
    memcpy(words, block, sizeof words);
    for (int span = 0; span < 16; span++) {
        int group = span / 2, first = span % 2 * 4;
        const uint32_t *low = words + group / 4 * 16 + group % 2 * 8 + first, *high = words + 32 + group / 4 * 8 + first;
        uint32_t codes[4];
        for (int quad = 0; quad < 4; quad++)
            codes[quad] = (low[quad] >> (group & 2) * 2 & 0x0f0f0f0f) | (high[quad] >> group % 4 * 2 & 0x03030303) << 4;
        for (int k = 0; k < 3; k++) moved[3 * span + k] = codes[k] | (codes[3] >> 2 * k & 0x03030303) << 6;
    }
}

/* Returns a word that has each of four runs of seven signs in a byte of its own. */
INLINE uint32_t sevens_by_byte(uint32_t word) {
    word = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return (word & 0x007f007f) | (word << 1 & 0x7f007f00);
}

/* Sorts the words of a grid type's block into the order that dm_grid_format describes. */
INLINE void sort_grid_block(dm_type type, const char *block, uint32_t *moved) {
    const dm_grid_format *grid = &DM_GRID_FORMATS[type];
    int index_words = dm_index_words(type), high_words = dm_first_sign_word(type) - index_words;
    uint32_t words[32], signs[8], *high = moved + index_words, *scales = high + high_words + 8, last_scales = 0;
    memcpy(words, block, 4 * DM_FORMATS[type].words);
    switch (type) {
    case DM_IQ2_XXS: case DM_IQ3_XXS: /* A word has a group's signs, and above them its scale. */
        for (int group = 0; group < 8; group++) {
            uint32_t word = words[type == DM_IQ2_XXS ? 2 * group + 1 : 16 + group];
            if (type == DM_IQ2_XXS) moved[group] = words[2 * group];
            signs[group] = sevens_by_byte(word);
            last_scales |= word >> 28 << 4 * group;
        }
        break;
    case DM_IQ2_XS: { /* An entry has nine bits of index, and above them its signs. */
        uint16_t entries[32];
        memcpy(entries, words, sizeof entries);
        for (int k = 0; k < 32; k++) ((uint8_t *)moved)[k] = entries[k], ((uint8_t *)signs)[k] = entries[k] >> 9;
        high[0] = 0;
        for (int k = 0; k < 32; k++) high[0] |= (entries[k] >> 8 & 1u) << k;
        scales[0] = words[16], last_scales = words[17];
        break;
    }
    case DM_IQ2_S:
        memcpy(signs, words + 8, sizeof signs);
        memcpy(high, words + 16, 4 * high_words);
        break;
    case DM_IQ3_S: memcpy(signs, words + 18, sizeof signs); break;
    default: break;
    }
    for (int k = 0; k < high_words; k++) high[k] = deal(high[k], 1 + grid->high_bits / 2);
    if (type == DM_IQ1_M) return;
    for (uint32_t *word = scales; word < moved + DM_FORMATS[type].words; word++) *word = nibbles_by_byte(*word);
    last_scales = nibbles_by_byte(last_scales);
    /* Entries that are two apart are decoded together, so their signs must be a nibble apart. The compiler vectorizes
     * this loop only if it has not unrolled it first. */
    _Pragma("GCC unroll 1") for (int group = 0; group < 8; group++)
        signs[group] = bits_by_byte(grid->entry_values == 4 ? exchange_digits(signs[group], 3) : signs[group]);
    for (int group = 0; group < 8; group++)
        high[high_words + group] = signs[group] | (last_scales << dm_parity_shift(group) & DM_PARITY_BITS);
}

INLINE void pack_block(dm_type type, const char *block, char *packed, int column, int columns) {
    const dm_format *format = &DM_FORMATS[type];
    int word_bytes = 4 * format->words, field_bytes = format->field_bytes;
    const char *words = format->fields_last ? block : block + format->fields * field_bytes;
    const char *fields = format->fields_last ? block + word_bytes : block;
    uint32_t moved[64];
    memcpy(moved, words, word_bytes);
    if (type == DM_Q5_0 || type == DM_Q5_1) moved[0] = bits_by_byte(moved[0]);
    if (type == DM_Q6_K) six_bits_by_span(words, moved);
    if (dm_has_grid(type)) sort_grid_block(type, words, moved);
    for (int index = 0; index < format->words; index++) memcpy(packed + 4 * (index * columns + column), &moved[index], 4);
    packed += word_bytes * columns;
    for (int index = 0; index < format->fields; index++)
        memcpy(packed + field_bytes * (index * columns + column), fields + field_bytes * index, field_bytes);
}

INLINE void pack_rows(dm_type type, const dm_weight *weight, int lanes, const char *rows, int first, int count) {
    int columns = 2 * lanes, blocks = weight->inputs / DM_FORMATS[type].values;
    int slab_blocks = dm_slab_inputs(type) / DM_FORMATS[type].values;
    size_t block_bytes = dm_block_bytes(type), row_bytes = blocks * block_bytes, stream_bytes = dm_stream_bytes(weight, lanes);
    for (int start = first, end; start < first + count; start = end) {
        end = dm_min(first + count, (start / columns + 1) * columns);
        for (int block = 0; block < blocks; block++) {
            size_t slab = ((size_t)start / columns * blocks + block) / slab_blocks;
            char *packed = weight->panels + dm_slab_offset(slab, dm_slab_bytes(type, lanes), stream_bytes);
            packed += block % slab_blocks * block_bytes * columns;
            const char *source = rows + (start - first) * row_bytes + block * block_bytes;
            for (int column = start % columns, last = column + end - start; column < last; column++, source += row_bytes)
                pack_block(type, source, packed, column, columns);
        }
    }
}

void dm_pack(const dm_weight *weight, int lanes, const char *rows, int first, int count) {
#define PACK_CASE(name, ...) case DM_##name: pack_rows(DM_##name, weight, lanes, rows, first, count); break;
    switch (weight->type) {
        DM_FLOAT_TYPES(PACK_CASE)
        DM_QUANTIZED_TYPES(PACK_CASE)
        DM_GRID_TYPES(PACK_CASE)
        default: break;
    }
}

void dm_pack_grid(dm_grid *grid, dm_type type, const uint8_t *ranks) {
    int values = DM_GRID_FORMATS[type].entry_values;
    for (int entry = 0; entry < dm_grid_entries(type); entry++, ranks += values) {
        uint32_t spread = 0;
        for (int k = 0; k < values; k++) spread |= (uint32_t)ranks[k] << (k % 4 * 8 + k / 4 * 2);
        grid->dense[entry] = (uint16_t)(spread | spread >> 12);
        grid->spread[0][entry] = spread;
        grid->spread[1][entry] = spread << 4;
    }
}
