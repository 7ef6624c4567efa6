/* Rearranges a matrix into panels. It only moves bits, so a matrix keeps its size and values. */
#include <string.h>

#include "program.h"

/* Q5_0 and Q5_1 keep value i's fifth bit at bit i. This moves it to bit i / 4 of byte i % 4, so that one shift lines up
 * the fifth bits of four values. */
static uint32_t fifth_bits_by_byte(uint32_t bits) {
    uint32_t moved = 0;
    for (int quad = 0; quad < 8; quad++) moved |= ((bits >> 4 * quad & 15) * 0x00204081 & 0x01010101) << quad;
    return moved;
}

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

static inline __attribute__((always_inline)) void pack_block(dm_type type, const char *block, char *packed, int column,
                                                             int columns) {
    const dm_format *format = &DM_FORMATS[type];
    int word_bytes = 4 * format->words, field_bytes = format->field_bytes;
    const char *words = format->fields_last ? block : block + format->fields * field_bytes;
    const char *fields = format->fields_last ? block + word_bytes : block;
    uint32_t moved[64];
    memcpy(moved, words, word_bytes);
    if (type == DM_Q5_0 || type == DM_Q5_1) moved[0] = fifth_bits_by_byte(moved[0]);
    if (type == DM_Q6_K) six_bits_by_span(words, moved);
    for (int index = 0; index < format->words; index++) memcpy(packed + 4 * (index * columns + column), &moved[index], 4);
    packed += word_bytes * columns;
    for (int index = 0; index < format->fields; index++)
        memcpy(packed + field_bytes * (index * columns + column), fields + field_bytes * index, field_bytes);
}

static inline __attribute__((always_inline)) void pack_rows(dm_type type, const dm_weight *weight, int lanes,
                                                            const char *rows, int first, int count) {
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
        default: break;
    }
}
