/* A causal convolution along each sequence, one channel at a time.
 *
 * A sequence's state is its last inputs, as [tap][padded channel], oldest first. A forward pass advances the state only
 * to the trunk's last row. It saves each drafted node's input, and the next pass first shifts the inputs of the
 * accepted nodes into the state. */

#define CONVOLUTION_CHANNELS 512 /* the channels that one task computes */

static inline int padded_channels(const dm_op *op) { return dm_ceil_div(op->in.width, DM_COLUMNS) * DM_COLUMNS; }
static inline int channel_chunks(const dm_op *op) { return dm_ceil_div(op->in.width, CONVOLUTION_CHANNELS); }

INLINE float *state_at(const dm_op *op, int state) { return op->recurrence.states + state * op->recurrence.state_stride; }
INLINE float *node_at(const dm_op *op, int node) { return op->recurrence.nodes + node * op->recurrence.node_stride; }

static TARGET void replay_convolution(const dm_op *op, const dm_batch *batch, int chunk) {
    int stride = padded_channels(op), first = chunk * CONVOLUTION_CHANNELS, held = op->recurrence.taps - 1;
    size_t size = dm_min(CONVOLUTION_CHANNELS, stride - first) * sizeof(float);
    for (const int32_t *move = batch->state_moves; move < batch->state_moves + 3 * batch->state_move_count; move += 3) {
        for (int tap = 0; tap < held; tap++) {
            int source = tap + (move[2] >= 0);
            const float *from = source < held ? state_at(op, move[0]) + source * stride : node_at(op, move[2]);
            memmove(state_at(op, move[1]) + tap * stride + first, from + first, size);
        }
    }
}

/* Returns a block of the input at `row`. Rows before `start`, the sequence's first in this batch, are read from
 * `state`. */
INLINE const float *past_input(const dm_op *op, const float *state, int start, int row, int column) {
    if (row >= start) return cell(&op->in, row, column);
    return state + (op->recurrence.taps - 1 + row - start) * padded_channels(op) + column;
}

static TARGET void convolve_task(const dm_op *op, const dm_batch *batch, int task) {
    const dm_recurrence *layer = &op->recurrence;
    int sequence = task / channel_chunks(op), start = batch->starts[sequence], root = dm_root(batch, sequence);
    int stride = padded_channels(op), first = task % channel_chunks(op) * CONVOLUTION_CHANNELS;
    int end = dm_min(first + CONVOLUTION_CHANNELS, stride), taps = layer->taps;
    float *state = state_at(op, batch->states[sequence]);
    for (int tap = 0; tap < taps - 1 && !batch->positions[start]; tap++)
        memset(state + tap * stride + first, 0, (end - first) * sizeof(float));

    for (int row = start; row < batch->starts[sequence + 1]; row++) {
        int path[DM_MAX_TAPS];
        for (int tap = taps - 1, at = row; tap >= 0; tap--, at = at > root ? batch->parents[at] : at - 1) path[tap] = at;
        for (int column = first; column < end; column += DM_COLUMNS) {
            vec sums[DM_COLUMNS / LANES];
            EACH_VECTOR sums[part] = layer->bias ? load(layer->bias + column + part * LANES) : splat(0);
            for (int tap = 0; tap < taps; tap++) {
                const float *x = past_input(op, state, start, path[tap], column), *weights = layer->weights + tap * stride + column;
                EACH_VECTOR sums[part] = VECTOR_FMA(load(x + part * LANES), load(weights + part * LANES), sums[part]);
            }
            EACH_VECTOR store(cell(&op->out, row, column) + part * LANES, gated(&op->activation, sums[part], splat(1.0f)));
            if (row > root) {
                float *kept = node_at(op, batch->first_nodes[sequence] + row - root - 1);
                memcpy(kept + column, cell(&op->in, row, column), DM_COLUMNS * sizeof(float));
            }
        }
    }
    for (int tap = 0; tap < taps - 1; tap++)
        for (int column = first; column < end; column += DM_COLUMNS)
            memcpy(state + tap * stride + column, past_input(op, state, start, root + 2 - taps + tap, column), DM_COLUMNS * sizeof(float));
}
