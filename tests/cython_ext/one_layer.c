/* Runs one random layer for every type of weight, and writes its outputs as floats.
 *
 * Usage: one_layer INSTRUCTION_SET SUM_LANES [TYPES], where TYPES limits it to that many of the first types.
 *
 * It needs no Python, so it can be compiled for another processor and run under an emulator.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"

enum { WIDTH = 256, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 64, VOCABULARY = 45, PROMPT = 125, MOST_NODES = 13, PAGES = 10 };
enum { QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM, LENGTH = PAGES * DM_PAGE };

static const dm_isa *isa;

static uint32_t random_bits(void) {
    static uint64_t state = 1;
    return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32;
}

static float *random_floats(int count) {
    float *values = malloc(count * sizeof(float));
    for (int k = 0; k < count; k++) values[k] = (int32_t)random_bits() * 0x1p-31f;
    return values;
}

static const dm_grid *random_grid(dm_type type) {
    uint8_t ranks[2048 * 8];
    for (size_t k = 0; k < sizeof ranks; k++) ranks[k] = random_bits() % (DM_GRID_FORMATS[type].entry_values == 4 ? 8 : 3);
    dm_grid *grid = malloc(sizeof *grid);
    dm_pack_grid(grid, type, ranks);
    return grid;
}

/* Random codes, with exponents that keep the values near 0.03. */
static dm_weight random_weight(dm_type type, int outputs) {
    const dm_format *format = &DM_FORMATS[type];
    int blocks = outputs * WIDTH / format->values, size = dm_block_bytes(type);
    int exponent = 10 - (format->span ? 31 - __builtin_clz(format->largest) : 0) - (format->values > DM_GROUP ? 4 : 0);
    if (dm_has_grid(type)) exponent += DM_GRID_FORMATS[type].unit < 1 ? 2 : 0;
    char *rows = malloc(blocks * size);
    for (char *block = rows; block < rows + blocks * size; block += size) {
        char *words = block + (format->fields_last ? 0 : size - 4 * format->words);
        char *fields = block + (format->fields_last ? 4 * format->words : 0);
        for (int k = 0; k < format->words; k++) {
            uint32_t word = format->span ? random_bits() : (random_bits() & 0x80ff80ff) | 0x3c003c00;
            memcpy(words + 4 * k, &word, 4);
        }
        for (int k = 0; k < format->fields; k++) {
            uint16_t field = type == DM_MXFP4 ? 120 : (random_bits() & 0x83ff) | dm_max(exponent, 0) << 10;
            memcpy(fields + k * format->field_bytes, &field, format->field_bytes);
        }
        if (type == DM_IQ1_M) block[size - 1] = (block[size - 1] & 0x8f) | 0x10; /* the top nibble of its factor */
    }
    dm_weight weight = {NULL, random_floats(outputs + DM_COLUMNS), dm_ceil_div(outputs, 2 * isa->lanes), WIDTH, type};
    if (dm_has_grid(type)) weight.grid = random_grid(type);
    weight.panels = calloc(DM_STREAMS, dm_stream_bytes(&weight, isa->lanes));
    dm_pack(&weight, isa->lanes, rows, 0, outputs);
    return weight;
}

static dm_rows in_blocks(void) {
    return (dm_rows){calloc(PROMPT * WIDTH, sizeof(float)), DM_COLUMNS, PROMPT * DM_COLUMNS, WIDTH};
}

static dm_rows in_rows(int width) { return (dm_rows){calloc(PROMPT * width, sizeof(float)), width, DM_COLUMNS, width}; }

static dm_op *add_linear(dm_op *op, dm_kind kind, dm_type type, dm_rows in, dm_rows out) {
    dm_weight weight = random_weight(type, out.width);
    char *quantized = DM_FORMATS[type].span ? malloc(PROMPT * WIDTH / DM_GROUP * DM_MOST_GROUP_BYTES) : NULL;
    if (quantized) *op++ = (dm_op){DM_QUANTIZE, in, in, {.inputs = WIDTH, .type = type}, quantized};
    *op++ = (dm_op){kind, in, out, weight, quantized};
    return op;
}

static void run_layer(dm_pool *pool, dm_type type, int sum_lanes) {
    dm_rows hidden = in_blocks(), normed = in_blocks(), qkv = in_rows(QKV), attended = in_blocks(), out = in_rows(WIDTH);
    int element_bytes = DM_FORMATS[type].span ? 2 : 4, page_bytes = KV_HEADS * dm_head_page_bytes(HEAD_DIM, element_bytes);
    dm_attention attention = {calloc(PAGES, page_bytes), page_bytes, element_bytes, HEADS, KV_HEADS, HEAD_DIM, HEAD_DIM, LENGTH};
    attention.rotations = random_floats(LENGTH * HEAD_DIM);
    attention.query_scales = random_floats(LENGTH);
    attention.query_norm = random_floats(HEAD_DIM);
    attention.key_norm = random_floats(HEAD_DIM);

    dm_recurrence convolution = {calloc(3 * QKV, sizeof(float)), calloc(MOST_NODES * QKV, sizeof(float)), 0, QKV, .taps = 4};
    convolution.weights = random_floats(4 * QKV);
    int node_floats = HEADS * dm_delta_node_floats(HEAD_DIM, HEAD_DIM);
    dm_recurrence delta = {calloc(WIDTH * HEAD_DIM, sizeof(float)), calloc(MOST_NODES * node_floats, sizeof(float)), 0, node_floats};
    delta.key_heads = KV_HEADS, delta.value_heads = HEADS, delta.key_dim = delta.value_dim = HEAD_DIM;
    delta.weights = (float[]){-0.1f, -0.5f, -1, -2}, delta.bias = random_floats(HEADS);
    dm_rows mixed = in_rows(QKV);
    float *unit_length = random_floats(QKV);
    for (int k = 0; k < QKV; k++) unit_length[k] /= 8;

    dm_op ops[32], *op = ops;
    *op++ = (dm_op){DM_EMBED, hidden, hidden, random_weight(type, VOCABULARY)};
    *op++ = (dm_op){DM_NORM, hidden, normed, .scale = random_floats(WIDTH)};
    op = add_linear(op, DM_LINEAR, type, normed, qkv);
    for (dm_kind kind = DM_MOVE; kind <= DM_MERGE; kind++) *op++ = (dm_op){kind, qkv, attended, .attention = attention};
    op = add_linear(op, DM_LINEAR_ADD, type, attended, hidden);
    for (dm_kind kind = DM_REPLAY_CONVOLUTION; kind <= DM_CONVOLVE; kind++) *op++ = (dm_op){kind, qkv, mixed, .recurrence = convolution};
    *op++ = (dm_op){DM_NORM, mixed, mixed, .scale = unit_length, .group = HEAD_DIM};
    for (dm_kind kind = DM_REPLAY_DELTA; kind <= DM_DELTA; kind++) *op++ = (dm_op){kind, mixed, normed, .gate = qkv, .recurrence = delta};
    *op++ = (dm_op){DM_GATE, normed, normed, .gate = attended, .activation = {DM_GELU}};
    *op++ = (dm_op){DM_NORM_ADD, normed, hidden, .scale = unit_length};
    *op++ = (dm_op){DM_LAYER_NORM, hidden, hidden, .scale = random_floats(WIDTH), .shift = unit_length};
    op = add_linear(op, DM_LINEAR, type, hidden, out);
    op[-1].activation.kind = DM_EXACT_GELU;
    op = add_linear(op, DM_LINEAR_GATED, type, hidden, out);
    op[-1].activation.kind = DM_SILU;
    int32_t refined[PROMPT] = {[0] = 1, [8 ... 40] = 1};
    char *residuals = calloc(PROMPT * WIDTH / DM_GROUP, DM_MOST_GROUP_BYTES);
    for (dm_op *each = op - 2; each < op && DM_FORMATS[type].span; each++) each->refined = refined, each->residuals = residuals;
    for (dm_op *each = ops; each < op; each++) each->sum_lanes = sum_lanes, each->epsilon = 1e-6f, each->multiplier = 1;

    /* First the prompt, then behind it a binary tree of each size. */
    for (int nodes = -1; nodes <= MOST_NODES; nodes++) {
        int rows = nodes < 0 ? PROMPT : nodes + 1, first = nodes < 0 ? 0 : PROMPT;
        int32_t tokens[PROMPT], positions[PROMPT], slots[PROMPT], parents[PROMPT], pages[PAGES], starts[] = {0, rows};
        for (int page = 0; page < PAGES; page++) pages[page] = page;
        for (int row = 0; row < rows; row++) {
            tokens[row] = random_bits() % VOCABULARY;
            parents[row] = nodes < 0 || !row ? -1 : (row - 1) / 2;
            slots[row] = first + row;
            positions[row] = parents[row] < 0 ? first + row : positions[parents[row]] + 1;
        }
        dm_step step = {{rows, 1, 0, nodes > 0, PAGES, tokens, positions, slots, parents, starts, pages, NULL, (int32_t[]){7, 3}}};
        step.batch.states = step.batch.first_nodes = (int32_t[]){0};
        step.batch.state_moves = (int32_t[]){0, 0, 0}, step.batch.state_move_count = nodes > 1;
        if (dm_make_plan(step.plans, &step.batch, &attention, 2) || dm_run(pool, isa, ops, op - ops, &step)) abort();
        dm_free_plan(step.plans);
        fwrite(out.data, sizeof(float), rows * WIDTH, stdout);
    }
}

int main(int count, char **arguments) {
    for (int rank = 0; (isa = dm_supported_isa(rank)) && strcmp(isa->name, arguments[1]); rank++) continue;
    if (!isa) return 2;
    dm_pool *pool = dm_new_pool(2);
    int types = count > 3 ? atoi(arguments[3]) : DM_TYPE_COUNT;
    for (int type = 0; type < types; type++) run_layer(pool, type, atoi(arguments[2]));
    return 0;
}
