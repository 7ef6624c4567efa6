/* Rearranges a matrix into panels. It transposes blocks and converts nothing, so a matrix keeps its size and values. */
#include <string.h>

#include "program.h"

/* Q5_0 and Q5_1 keep value i's fifth bit at bit i. At bit i / 4 of byte i % 4, one shift lines four of them up. */
static uint32_t fifth_bits_by_byte(uint32_t bits) {
    uint32_t moved = 0;
    for (int quad = 0; quad < 8; quad++) moved |= ((bits >> 4 * quad & 15) * 0x00204081 & 0x01010101) << quad;
    return moved;
}

static inline __attribute__((always_inline)) void pack_block(dm_type type, const char *block, char *packed, int column,
                                                             int columns) {
    const dm_format *format = &DM_FORMATS[type];
    int word_bytes = 4 * format->words, field_bytes = format->field_bytes;
    const char *words = format->fields_last ? block : block + format->fields * field_bytes;
    const char *fields = format->fields_last ? block + word_bytes : block;
    for (int index = 0; index < format->words; index++) {
        uint32_t word;
        memcpy(&word, words + 4 * index, 4);
        if (index == 0 && (type == DM_Q5_0 || type == DM_Q5_1)) word = fifth_bits_by_byte(word);
        memcpy(packed + 4 * (index * columns + column), &word, 4);
    }
    packed += word_bytes * columns;
    for (int index = 0; index < format->fields; index++)
        memcpy(packed + field_bytes * (index * columns + column), fields + field_bytes * index, field_bytes);
}

static inline __attribute__((always_inline)) void pack_rows(dm_type type, const dm_weight *weight, int lanes,
                                                            const char *rows, int first, int count) {
    int columns = 2 * lanes, blocks = weight->inputs / DM_FORMATS[type].values;
    size_t block_bytes = dm_block_bytes(type), row_bytes = blocks * block_bytes;
    for (int start = first, end; start < first + count; start = end) {
        end = dm_min(first + count, (start / columns + 1) * columns);
        char *packed = weight->panels + start / columns * dm_panel_bytes(weight, lanes);
        for (int block = 0; block < blocks; block++, packed += block_bytes * columns) {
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
