/* Kernels that treat one row at a time. */

/* Reads a column of a packed matrix, so that tied embeddings are held once. */
static TARGET void embed_row(const dm_op *op, int token, int row) {
    const dm_weight *table = &op->weight;
    const char *panel = table->panels + token / PANEL * dm_panel_bytes(table, LANES);
    int column = token % PANEL;
    for (int k = 0; k < table->inputs; k++) {
        if (table->bfloat16) {
            uint32_t bits = (uint32_t)((const uint16_t *)panel)[k * PANEL + column % LANES * 2 + column / LANES] << 16;
            memcpy(cell(&op->out, row, k), &bits, sizeof bits);
        } else {
            *cell(&op->out, row, k) = ((const float *)panel)[k * PANEL + column];
        }
    }
}

static TARGET void select_row(const dm_op *op, int from, int to) {
    for (int k = 0; k < op->in.width; k += LANES) store(cell(&op->out, to, k), load(cell(&op->in, from, k)));
}

static TARGET void normalize_row(const dm_op *op, int row) {
    int width = op->in.width;
    vec squares = splat(0);
    for (int k = 0; k < width; k += LANES) {
        vec x = load(cell(&op->in, row, k));
        squares = VECTOR_FMA(x, x, squares);
    }
    vec factor = splat(1.0f / sqrtf(sum_of_lanes(squares) / width + op->epsilon));
    for (int k = 0; k < width; k += LANES)
        store(cell(&op->out, row, k), load(cell(&op->in, row, k)) * factor * load(op->scale + k));
}
