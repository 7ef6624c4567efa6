/* Mixture-of-experts layers. Each (row, chosen expert) pair gets a row of its own, and those are sorted by expert, so
 * that an expert's matrix is read once. A row's results are summed in the order of the experts' ids, whatever the batch.
 */

/* Writes the ids of the row's top experts to `ids`, in rising order, and their softmax weights to `weights`. */
static TARGET void choose_experts(const dm_routing *routing, const float *logits, int32_t *ids, float *weights) {
    char chosen[DM_MAX_EXPERTS] = {0};
    float most = 0, total = 0;
    for (int rank = 0; rank < routing->active; rank++) {
        int best = 0;
        while (chosen[best]) best++;
        for (int id = best + 1; id < routing->experts; id++)
            if (logits[id] > logits[best] && !chosen[id]) best = id;
        chosen[best] = 1;
        if (!rank) most = logits[best];
    }
    for (int id = 0, count = 0; id < routing->experts; id++) {
        if (!chosen[id] && routing->renormalize) continue;
        float weight = scalar_exponential(logits[id] - most);
        total += weight;
        if (chosen[id]) ids[count] = id, weights[count++] = weight;
    }
    for (int k = 0; k < routing->active; k++) weights[k] = weights[k] / total * (routing->scales ? routing->scales[ids[k]] : 1);
}

static TARGET void choose_row(const dm_op *op, int row) {
    const dm_routing *routing = &op->routing;
    choose_experts(routing, cell(&op->in, row, 0), routing->pairs + row * routing->active, routing->weights + row * routing->active);
}

/* Sorts the chosen pairs by expert. */
static TARGET void route_task(const dm_op *op, int rows) {
    const dm_routing *routing = &op->routing;
    int active = routing->active, counts[DM_MAX_EXPERTS] = {0}, next[DM_MAX_EXPERTS], used = 0;
    for (int k = 0; k < rows * active; k++) counts[routing->pairs[k]]++;
    for (int id = 0, first = 0; id < routing->experts; first += counts[id++]) {
        next[id] = first;
        if (counts[id]) routing->groups[used++] = (dm_expert_group){id, first, counts[id]};
    }
    *routing->group_count = used;
    for (int k = 0; k < rows * active; k++) {
        routing->pairs[k] = next[routing->pairs[k]]++;
        routing->rows[routing->pairs[k]] = k / active;
    }
}

static TARGET void dispatch_row(const dm_op *op, int row) {
    for (int k = 0; k < op->routing.active; k++) select_row(op, row, op->routing.pairs[row * op->routing.active + k]);
}

static TARGET void combine_row(const dm_op *op, int row) {
    const dm_routing *routing = &op->routing;
    for (int column = 0; column < op->out.width; column += LANES) {
        vec sum = splat(0);
        for (int k = row * routing->active; k < (row + 1) * routing->active; k++)
            sum = VECTOR_FMA(splat(routing->weights[k]), load(cell(&op->in, routing->pairs[k], column)), sum);
        float *out = cell(&op->out, row, column);
        store(out, op->kind == DM_COMBINE_ADD ? sum * splat(op->multiplier) + load(out) : sum);
    }
}

/* Tasks are counted before the routing is known, so there is a slot for the most experts that these rows could use. */
static inline int expert_slots(const dm_op *op, int rows) { return dm_min(op->routing.experts, rows * op->routing.active); }

/* A popular expert can have many times the average's rows, so with many threads several tasks quantize its rows. */
static inline int tasks_per_slot(const dm_op *op, int rows) {
    return op->kind == DM_QUANTIZE ? dm_max(1, dm_min(op->threads / 2, rows / 16)) : op->weight.count;
}

/* Runs DM_QUANTIZE or a linear operation on one expert's rows. The experts in use are spread evenly over the slots. */
static TARGET void expert_task(const dm_op *op, int rows, int task) {
    int slots = expert_slots(op, rows), shares = tasks_per_slot(op, rows), slot = task / shares, used = *op->routing.group_count;
    int index = dm_share(used, slots, slot);
    if (index == dm_share(used, slots, slot + 1)) return;
    dm_expert_group group = op->routing.groups[index];
    dm_op own = *op;
    if (op->dispatches) own.routing.rows += group.first;
    else own.in.data += group.first * own.in.row_stride;
    own.out.data += group.first * own.out.row_stride;
    if (own.quantized) own.quantized += (size_t)group.first * (op->weight.inputs / DM_GROUP) * group_bytes(op->weight.type);
    if (op->kind == DM_QUANTIZE) {
        int parts = quantize_tasks(op, group.rows), end = dm_share(parts, shares, task % shares + 1);
        for (int part = dm_share(parts, shares, task % shares); part < end; part++) quantize_task(&own, group.rows, part);
        return;
    }
    own.weight = op->experts[group.expert];
    for (int block = 0; block < row_blocks(op, group.rows); block++)
        linear_task(&own, group.rows, block * op->weight.count + task % op->weight.count, NULL);
}
