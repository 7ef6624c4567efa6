/* Linear layers. A task multiplies a block of rows by one panel, while it fetches the next panel from memory. */

#define ROW_BLOCK_BYTES (400 << 10) /* a block's inputs stay in the second-level cache while the panels pass */

static inline int row_blocks(const dm_op *op, int rows) {
    int tiles = dm_max(4, ROW_BLOCK_BYTES / (op->weight.inputs * (int)sizeof(float) * TILE_ROWS));
    return dm_ceil_div(rows, tiles * TILE_ROWS);
}

INLINE vec silu(vec x) { return x / (splat(1.0f) + exponential(-VECTOR_MAX(x, splat(-80.0f)))); }

INLINE void finish_row(const dm_op *op, int row, int panel, vec low, vec high) {
    if (op->kind == DM_GATED_LINEAR) { /* the panel holds LANES gate columns and their LANES partners */
        store(cell(&op->out, row, panel * LANES), silu(low) * high);
        return;
    }
    float *out = cell(&op->out, row, panel * PANEL);
    if (op->weight.bias) {
        low += load(op->weight.bias + panel * PANEL);
        high += load(op->weight.bias + panel * PANEL + LANES);
    }
    if (op->kind == DM_LINEAR_ADD) {
        low += load(out);
        high += load(out + LANES);
    }
    store(out, low);
    store(out + LANES, high);
}

INLINE void multiply_tile(int rows, int bfloat16, const dm_op *op, int first_row, const char *weights,
                          const char *ahead, ptrdiff_t ahead_step, vec results[][2]) {
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
    for (int block = 0; block < op->weight.inputs; block += DM_COLUMNS) {
        const float *x = cell(&op->in, first_row, block);
        for (int k = 0; k < DM_COLUMNS; k++, ahead += ahead_step) {
            prefetch(ahead);
            if (bfloat16) {
                uvec pairs = (uvec)load(weights);
                accumulate(rows, sums, x + k, DM_COLUMNS, (vec)(pairs << 16), (vec)(pairs & 0xffff0000u));
            } else {
                accumulate(rows, sums, x + k, DM_COLUMNS, load(weights), load(weights + sizeof(vec)));
            }
            weights += (bfloat16 ? 1 : 2) * sizeof(vec);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        results[row][0] = sums[row][0];
        results[row][1] = sums[row][1];
    }
}

static TARGET void linear_task(const dm_op *op, int rows, int task, const char *upcoming) {
    int blocks = row_blocks(op, rows), block = task / op->weight.count, panel = task % op->weight.count;
    int all_tiles = dm_ceil_div(rows, TILE_ROWS);
    int first_tile = dm_share(all_tiles, blocks, block), tiles = dm_share(all_tiles, blocks, block + 1) - first_tile;
    size_t panel_bytes = dm_panel_bytes(&op->weight, LANES);
    const char *weights = op->weight.panels + panel * panel_bytes;
    /* Every tile fetches its share of the next panel, so that memory and arithmetic overlap evenly. */
    const char *ahead = upcoming ? upcoming : weights + panel_bytes;
    ptrdiff_t ahead_step = dm_ceil_div((int)(panel_bytes / op->weight.inputs), tiles);
    for (int tile = first_tile; tile < first_tile + tiles; tile++, ahead += panel_bytes / tiles) {
        int first_row = dm_share(rows, all_tiles, tile), count = dm_share(rows, all_tiles, tile + 1) - first_row;
        vec results[TILE_ROWS][2];
        if (op->weight.bfloat16) {
            WITH_CONSTANT_ROWS(count, multiply_tile, 1, op, first_row, weights, ahead, ahead_step, results)
        } else {
            WITH_CONSTANT_ROWS(count, multiply_tile, 0, op, first_row, weights, ahead, ahead_step, results)
        }
        for (int row = 0; row < count; row++) finish_row(op, first_row + row, panel, results[row][0], results[row][1]);
    }
}
