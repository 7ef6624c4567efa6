/* Kernels that work on one row at a time. */

/* One column of a block as floats. This is not inlined, so that its large frame does not add to a linear task's. */
static __attribute__((noinline)) TARGET void dequantize_column(const dm_weight *weight, const char *block, int column, float *out) {
    dm_type type = weight->type;
    const dm_format *format = &DM_FORMATS[type];
    int side = column / LANES, lane = column % LANES, scaled = is_scaled(type);
    block_scales scales;
    unpacked_weights unpacked;
    read_scales(type, block, side, &scales);
    if (dm_has_grid(type)) unpack_grid(weight, block, (dm_streams){block, 0}, &unpacked);
    for (int first = 0; first < format->values; first += 4) {
        int span = first / format->span, group = first / DM_GROUP, quad = first % DM_GROUP / 4;
        float scale = scales.factor[lane] * (scaled ? byte_at(scales.scales, span)[lane] : 1);
        float min = format->has_min ? scales.min_factor[lane] * (scaled ? byte_at(scales.mins, span)[lane] : -1) : 0;
        uint32_t codes = (dm_has_grid(type) ? unpacked.codes[group][quad][side] : codes_at(type, block, side, group, quad))[lane];
        for (int k = 0; k < 4; k++) out[first + k] = scale * ((int8_t)(codes >> 8 * k) - format->zero) - min;
    }
}

/* Looks up a token's embedding as a column of a packed matrix, so that tied embeddings are stored only once. */
static TARGET void embed_row(const dm_op *op, int token, int row) {
    const dm_weight *table = &op->weight;
    int column = token % PANEL, inputs = dm_slab_inputs(table->type), slabs = table->inputs / inputs;
    size_t slab_bytes = dm_slab_bytes(table->type, LANES), stream_bytes = dm_stream_bytes(table, LANES);
    for (int index = 0; index < slabs; index++) {
        const char *slab = table->panels + dm_slab_offset((size_t)token / PANEL * slabs + index, slab_bytes, stream_bytes);
        float values[256];
        if (DM_FORMATS[table->type].span) dequantize_column(table, slab, column, values);
        else for (int k = 0; k < inputs; k++) values[k] = float_weights(table->type, slab, column / LANES, k)[column % LANES];
        for (int k = 0; k < inputs; k += LANES)
            store(cell(&op->out, row, index * inputs + k), load(values + k) * splat(op->multiplier));
    }
}

static TARGET void select_row(const dm_op *op, int from, int to) {
    for (int k = 0; k < op->in.width; k += LANES) store(cell(&op->out, to, k), load(cell(&op->in, from, k)));
}

/* Applies the RMS norm to the `width` columns from `base`. */
INLINE void normalize_run(const dm_op *op, int row, int base, int width) {
    float lanes[DM_MOST_LANES];
    for (int first = 0; first < op->sum_lanes; first += LANES) {
        vec squares = splat(0);
        for (int k = base + first; k < base + width; k += op->sum_lanes) {
            vec x = load(cell(&op->in, row, k));
            squares = VECTOR_FMA(x, x, squares);
        }
        store(lanes + first, squares);
    }
    vec factor = splat(1.0f / sqrtf(sum_of_lanes(lanes, op->sum_lanes) / width + op->epsilon));
    for (int k = base; k < base + width; k += LANES) {
        vec result = load(cell(&op->in, row, k)) * factor * load(op->scale + k);
        if (op->kind == DM_NORM_ADD) result = (load(cell(&op->out, row, k)) + result) * splat(op->multiplier);
        store(cell(&op->out, row, k), result);
    }
}

static TARGET void normalize_row(const dm_op *op, int row) {
    int width = op->group ? op->group : op->in.width;
    for (int base = 0; base < op->in.width; base += width) normalize_run(op, row, base, width);
}

/* The mean of a row's differences from `centre`, or of their squares. */
INLINE float central_moment(int squared, const dm_op *op, int row, float centre) {
    float lanes[DM_MOST_LANES] = {0};
    for (int first = 0; first < op->sum_lanes; first += LANES) {
        vec sum = splat(0);
        for (int k = first; k < op->in.width; k += op->sum_lanes) {
            vec x = load(cell(&op->in, row, k)) - splat(centre);
            sum = squared ? VECTOR_FMA(x, x, sum) : sum + x;
        }
        store(lanes + first, sum);
    }
    return sum_of_lanes(lanes, op->sum_lanes) / op->in.width;
}

static TARGET void layer_norm_row(const dm_op *op, int row) {
    const dm_rows in = op->in, out = op->out;
    const float mean = central_moment(0, op, row, 0), *scale = op->scale, *shift = op->shift;
    vec factor = splat(1.0f / sqrtf(central_moment(1, op, row, mean) + op->epsilon));
    for (int k = 0; k < in.width; k += LANES)
        store(cell(&out, row, k), VECTOR_FMA((load(cell(&in, row, k)) - splat(mean)) * factor, load(scale + k), load(shift + k)));
}

static TARGET void add_lookup_row(const dm_op *op, int row) {
    const dm_rows table = op->in, out = op->out;
    for (int k = 0, index = op->indexes[row]; k < out.width; k += LANES)
        store(cell(&out, row, k), load(cell(&out, row, k)) + load(cell(&table, index, k)));
}

static TARGET void mean_of_sequence(const dm_op *op, const dm_batch *batch, int sequence) {
    int first = batch->output_rows[sequence], end = batch->starts[sequence + 1];
    for (int k = 0; k < op->in.width; k += LANES) {
        vec sum = splat(0);
        for (int row = first; row < end; row++) sum += load(cell(&op->in, row, k));
        store(cell(&op->out, sequence, k), sum / splat(end - first));
    }
}

static TARGET void gate_row(const dm_op *op, int row) {
    for (int k = 0; k < op->in.width; k += LANES) {
        vec gate = op->gate.width == 1 ? splat(*cell(&op->gate, row, 0)) : load(cell(&op->gate, row, k));
        store(cell(&op->out, row, k), gated(&op->activation, gate, load(cell(&op->in, row, k))));
    }
}
