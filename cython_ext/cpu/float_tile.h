/* A few rows of float activations times one panel of F32, F16 or BF16 weights. */

/* The weights of input `k` of a run of blocks, for one side of the panel. */
INLINE vec float_weights(dm_type type, const char *blocks, int side, int k) {
    if (type == DM_F16) return LOAD_HALVES(blocks + 2 * (k * PANEL + side * LANES));
    if (type == DM_F32) return (vec)word_at(blocks, side, k);
    uvec pair = word_at(blocks, side, k / 2);
    return (vec)(k % 2 ? pair & 0xffff0000u : pair << 16);
}

INLINE void float_tile(int rows, dm_type type, const tile_job *job, vec results[][2]) {
    const dm_op *op = job->op;
    const char *weights = job->panel, *ahead = job->ahead;
    int pair_bytes = 2 * PANEL * dm_block_bytes(type) / DM_FORMATS[type].values, lines = dm_ceil_div(pair_bytes, 64);
    ptrdiff_t ahead_step = dm_ceil_div(pair_bytes, lines * job->tiles);
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
    for (int block = 0; block < op->weight.inputs; block += DM_COLUMNS) {
        const float *x = cell(&op->in, job->first_row, block);
        for (int pair = 0; pair < DM_COLUMNS; pair += 2, weights += pair_bytes) {
            UNROLLED for (int line = 0; line < lines; line++, ahead += ahead_step) prefetch(ahead);
            UNROLLED for (int k = 0; k < 2; k++) {
                vec low = float_weights(type, weights, 0, k), high = float_weights(type, weights, 1, k);
                accumulate(rows, sums, x + pair + k, DM_COLUMNS, low, high);
                __asm__("" ::: "memory"); /* reading a pair of BF16 again is cheaper than keeping it in registers */
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        results[row][0] = sums[row][0];
        results[row][1] = sums[row][1];
    }
}
