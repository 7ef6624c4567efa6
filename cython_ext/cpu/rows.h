/* Kernels that treat one row at a time. */

/* Reads a column of a packed matrix, so that tied embeddings are held once. */
static TARGET void embed_row(const dm_op *op, int token, int row) {
    const dm_weight *table = &op->weight;
    const char *panel = table->panels + token / PANEL * dm_panel_bytes(table, LANES);
    int column = token % PANEL, values = DM_FORMATS[table->type].values;
    if (!DM_FORMATS[table->type].span) {
        for (int k = 0; k < table->inputs; k++)
            *cell(&op->out, row, k) = float_weights(table->type, panel, column / LANES, k)[column % LANES];
        return;
    }
    for (int first = 0; first < table->inputs; first += values, panel += dm_block_bytes(table->type) * PANEL) {
        float block[256];
        dequantize_column(table->type, panel, column, block);
        for (int k = 0; k < values; k += LANES) store(cell(&op->out, row, first + k), load(block + k));
    }
}

static TARGET void select_row(const dm_op *op, int from, int to) {
    for (int k = 0; k < op->in.width; k += LANES) store(cell(&op->out, to, k), load(cell(&op->in, from, k)));
}

static TARGET void normalize_row(const dm_op *op, int row) {
    int width = op->in.width;
    float lanes[DM_MOST_LANES];
    for (int first = 0; first < op->sum_lanes; first += LANES) {
        vec squares = splat(0);
        for (int k = first; k < width; k += op->sum_lanes) {
            vec x = load(cell(&op->in, row, k));
            squares = VECTOR_FMA(x, x, squares);
        }
        store(lanes + first, squares);
    }
    vec factor = splat(1.0f / sqrtf(sum_of_lanes(lanes, op->sum_lanes) / width + op->epsilon));
    for (int k = 0; k < width; k += LANES)
        store(cell(&op->out, row, k), load(cell(&op->in, row, k)) * factor * load(op->scale + k));
}
