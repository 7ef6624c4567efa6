/* Multiplies a few rows of float activations by one panel of F32, F16 or BF16 weights. */

/* Returns the weights of input `k` in a run of blocks, for one side (half of the columns) of the panel. */
INLINE vec float_weights(dm_type type, const char *blocks, int side, int k) {
    if (type == DM_F16) return LOAD_HALVES(blocks + 2 * (k * PANEL + side * LANES));
    if (type == DM_F32) return (vec)word_at(blocks, side, k);
    uvec pair = word_at(blocks, side, k / 2);
    return (vec)(k % 2 ? pair & 0xffff0000u : pair << 16);
}

INLINE void float_tile(int rows, dm_type type, const tile_job *job, vec results[][2]) {
    const dm_op *op = job->op;
    int octet_bytes = dm_slab_bytes(type, LANES) / 4;
    prefetcher ahead = new_prefetcher(job->ahead, octet_bytes, 1, job->tiles);
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
    for (int block = 0; block < op->weight.inputs; block += DM_COLUMNS) {
        const float *x = cell(&op->in, job->first_row, block);
        const char *weights = slab_at(type, job, block / DM_GROUP);
        for (int octet = 0; octet < DM_COLUMNS; octet += 8, weights += octet_bytes) {
            fetch_ahead(&ahead);
            UNROLLED for (int k = 0; k < 8; k++) {
                vec low = float_weights(type, weights, 0, k), high = float_weights(type, weights, 1, k);
                accumulate(rows, sums, x + octet + k, DM_COLUMNS, low, high);
                /* The barrier makes the compiler load a pair of BF16 again, which is cheaper than keeping it in
                 * registers. */
                __asm__("" ::: "memory");
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        results[row][0] = sums[row][0];
        results[row][1] = sums[row][1];
    }
}
