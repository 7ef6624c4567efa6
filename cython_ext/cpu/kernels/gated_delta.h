/* The gated delta rule. Each head has a matrix S, and a token with key k, value v and query q does:
 *
 *     correction = strength * (v - decay * k S);   S = decay * S + k^T correction;   output = q S
 *
 * Prompts, single tokens and draft trees all run this same recurrence, token by token, so they give the same bits. A
 * forward pass advances S only to the trunk's last row. It saves each drafted node's update, and the next pass first
 * replays the updates of the accepted nodes.
 *
 * A row holds all queries, then keys, then values. S is stored as [block of DM_COLUMNS values][key dimension][value].
 */

static inline int head_floats(const dm_recurrence *layer) { return layer->key_dim * layer->value_dim; }

INLINE float *head_state(const dm_op *op, int state, int head) { return state_at(op, state) + head * head_floats(&op->recurrence); }

/* Returns a node's saved update for one head: its key, then its correction, then its decay. */
INLINE float *head_update(const dm_op *op, int node, int head) {
    return node_at(op, node) + head * dm_delta_node_floats(op->recurrence.key_dim, op->recurrence.value_dim);
}

INLINE void update_block(const dm_recurrence *layer, const float *update, int column, const float *from, float *to) {
    vec decay = splat(update[layer->key_dim + layer->value_dim]), correction[DM_COLUMNS / LANES];
    EACH_VECTOR correction[part] = load(update + layer->key_dim + column + part * LANES);
    from += column * layer->key_dim, to += column * layer->key_dim;
    for (int k = 0, dim = layer->key_dim; k < dim; k++, from += DM_COLUMNS, to += DM_COLUMNS) {
        vec key = splat(update[k]);
        EACH_VECTOR store(to + part * LANES, VECTOR_FMA(key, correction[part], load(from + part * LANES) * decay));
    }
}

static TARGET void update_head(const dm_recurrence *layer, const float *update, const float *from, float *to) {
    for (int column = 0; column < layer->value_dim; column += DM_COLUMNS) update_block(layer, update, column, from, to);
}

static TARGET void replay_delta(const dm_op *op, const dm_batch *batch, int head) {
    for (const int32_t *move = batch->state_moves; move < batch->state_moves + 3 * batch->state_move_count; move += 3) {
        float *from = head_state(op, move[0], head), *to = head_state(op, move[1], head);
        if (move[2] >= 0) update_head(&op->recurrence, head_update(op, move[2], head), from, to);
        else memmove(to, from, head_floats(&op->recurrence) * sizeof(float));
    }
}

/* Runs one token: writes its output and its `update`, and the next S unless `to` is NULL. The output is computed from
 * the old S, as decay * q S + (q . k) correction, so that one pass over S gives both k S and q S. */
static TARGET void delta_step(const dm_op *op, int row, int head, const float *from, float *to, float *update) {
    const dm_recurrence *layer = &op->recurrence;
    int dim = layer->key_dim, keys = layer->key_heads * dim;
    int key_head = layer->tiled ? head % layer->key_heads : head / (layer->value_heads / layer->key_heads);
    const float *query = cell(&op->in, row, 0) + key_head * dim, *key = query + keys;
    const float *value = cell(&op->in, row, 0) + 2 * keys + head * layer->value_dim, *gates = cell(&op->gate, row, 0);
    vec strength = times_sigmoid(splat(1.0f), splat(gates[head])), overlap = splat(dot_product(query, key, dim));
    vec decay = exponential(splat(layer->weights[head] * softplus(gates[layer->value_heads + head] + layer->bias[head])));
    memcpy(update, key, dim * sizeof(float));
    update[dim + layer->value_dim] = decay[0];
    for (int column = 0; column < layer->value_dim; column += DM_COLUMNS) {
        vec recalled[DM_COLUMNS / LANES], read[DM_COLUMNS / LANES];
        EACH_VECTOR recalled[part] = read[part] = splat(0);
        const float *state = from + column * dim;
        for (int k = 0; k < dim; k++, state += DM_COLUMNS) {
            prefetch(state + dim * DM_COLUMNS), prefetch(state + dim * DM_COLUMNS + DM_COLUMNS / 2);
            EACH_VECTOR {
                vec held = load(state + part * LANES);
                recalled[part] = VECTOR_FMA(splat(key[k]), held, recalled[part]);
                read[part] = VECTOR_FMA(splat(query[k]), held, read[part]);
            }
        }
        float *out = cell(&op->out, row, head * layer->value_dim + column);
        EACH_VECTOR {
            vec correction = strength * (load(value + column + part * LANES) - decay * recalled[part]);
            store(update + dim + column + part * LANES, correction);
            store(out + part * LANES, VECTOR_FMA(overlap, correction, decay * read[part]));
        }
        if (to) update_block(layer, update, column, from, to);
    }
}

/* Writes to `to` the S after `node`, by replaying the updates on its path. Node 0 is the row after `root`. */
static TARGET void replay_path(const dm_op *op, const dm_batch *batch, int sequence, int root, int head, int node, float *to) {
    int path[DM_MAX_NODES], depth = 0;
    for (; node >= 0; node = batch->parents[root + 1 + node] - root - 1) path[depth++] = node;
    for (const float *from = head_state(op, batch->states[sequence], head); depth--; from = to)
        update_head(&op->recurrence, head_update(op, batch->first_nodes[sequence] + path[depth], head), from, to);
}

_Static_assert(DM_MAX_STATE_DIM * DM_MAX_STATE_DIM * sizeof(float) <= DM_SCRATCH_BYTES, "S needs a larger DM_SCRATCH_BYTES");

/* Runs one head of one sequence. `branch` is scratch memory for the S of a drafted node. */
static TARGET void delta_task(const dm_op *op, const dm_batch *batch, int task, float *restrict branch) {
    const dm_recurrence *layer = &op->recurrence;
    int sequence = task / layer->value_heads, head = task % layer->value_heads;
    int start = batch->starts[sequence], root = dm_root(batch, sequence), nodes = batch->starts[sequence + 1] - root - 1;
    float *state = head_state(op, batch->states[sequence], head);
    _Alignas(64) float update[2 * DM_MAX_STATE_DIM + 1];
    if (!batch->positions[start]) memset(state, 0, head_floats(layer) * sizeof(float));
    for (int row = start; row <= root; row++) delta_step(op, row, head, state, state, update);

    /* The tree is walked as chains, each from a fork down through first children. */
    int first_child[DM_MAX_NODES];
    for (int node = 0; node < nodes; node++) first_child[node] = -1;
    for (int node = nodes - 1; node >= 0; node--)
        if (batch->parents[root + 1 + node] > root) first_child[batch->parents[root + 1 + node] - root - 1] = node;
    for (int top = 0; top < nodes; top++) {
        int fork = batch->parents[root + 1 + top] - root - 1;
        if (fork >= 0 && first_child[fork] == top) continue;
        replay_path(op, batch, sequence, root, head, fork, branch);
        const float *from = fork < 0 ? state : branch;
        for (int node = top; node >= 0; node = first_child[node], from = branch) {
            float *kept = head_update(op, batch->first_nodes[sequence] + node, head);
            delta_step(op, root + 1 + node, head, from, first_child[node] >= 0 ? branch : NULL, kept);
        }
    }
}
