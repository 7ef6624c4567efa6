/* Kernels that treat one row at a time. */

/* Reads a column of a packed matrix, so that tied embeddings are held once. */
static TARGET void embed_row(const dm_op *op, int token, int row) {
    const dm_weight *table = &op->weight;
    int column = token % PANEL, inputs = dm_slab_inputs(table->type), slabs = table->inputs / inputs;
    size_t slab_bytes = dm_slab_bytes(table->type, LANES), stream_bytes = dm_stream_bytes(table, LANES);
    for (int index = 0; index < slabs; index++) {
        const char *slab = table->panels + dm_slab_offset((size_t)token / PANEL * slabs + index, slab_bytes, stream_bytes);
        float values[256];
        if (DM_FORMATS[table->type].span) dequantize_column(table->type, slab, column, values);
        else for (int k = 0; k < inputs; k++) values[k] = float_weights(table->type, slab, column / LANES, k)[column % LANES];
        for (int k = 0; k < inputs; k += LANES) store(cell(&op->out, row, index * inputs + k), load(values + k));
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
