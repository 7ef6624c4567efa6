/* Paged attention over a prefix and a tree of drafts.
 *
 * A query sums its keys in order of position, one split after another, wherever the keys are stored. The keys of the
 * trunk (the sequence's tokens without the draft) lie at the index of their position, and are read once for a whole
 * tile of queries. The other keys, those of a drafted node's ancestors, lie in the order of drafting and are gathered
 * for each query. */

#define QUERY_STRIDE (DM_MAX_HEAD_DIM + 16)
#define MOST_PARTIAL (DM_MAX_HEAD_DIM + 16)

typedef struct {
    _Alignas(64) float queries[TILE_ROWS * QUERY_STRIDE];
    _Alignas(64) float scores[TILE_ROWS][DM_SPLIT], node_scores[TILE_ROWS][DM_MAX_NODES + 1 + 2 * PANEL];
    int stored_at[TILE_ROWS][DM_SPLIT];
} tile_scratch;

typedef struct {
    _Alignas(64) float totals[DM_QUERY_BLOCK * MOST_PARTIAL], partials[DM_QUERY_BLOCK * MOST_PARTIAL];
    tile_scratch tile;
} attention_scratch;

_Static_assert(sizeof(attention_scratch) <= DM_SCRATCH_BYTES, "attention needs a larger DM_SCRATCH_BYTES");

typedef struct {
    const dm_attention *layer;
    const int32_t *pages;
    int kv_head;
    int first_row, first_index; /* the batch row of the sequence's first new token, and its index in the sequence */
    int trunk, length;          /* the number of stored keys without the drafted nodes, and with them */
} sequence_view;

INLINE int slot_at(const sequence_view *view, int index) {
    index = dm_min(index, view->length - 1); /* lanes past the end read something valid, and are masked later */
    return view->pages[index / DM_PAGE] * DM_PAGE + index % DM_PAGE;
}

static TARGET sequence_view view_of(const dm_op *op, const dm_batch *batch, const dm_span *span) {
    int start = batch->starts[span->sequence], end = batch->starts[span->sequence + 1], root = dm_root(batch, span->sequence);
    int first_index = batch->positions[start];
    return (sequence_view){&op->attention, batch->pages + (size_t)span->sequence * batch->pages_stride, span->kv_head,
                           start, first_index, batch->positions[root] + 1, first_index + end - start};
}

/* Writes scores[row * stride + index - first] for the keys from `first`, a multiple of PANEL, up to `end`. */
INLINE void score_keys(int rows, int size, const sequence_view *view, const float *queries, int first, int end,
                       float *scores, int stride) {
    ptrdiff_t dim = view->layer->head_dim;
    for (int index = first; index < end; index += PANEL) {
        const char *low = slot_key(view->layer, slot_at(view, index), view->kv_head);
        const char *high = slot_key(view->layer, slot_at(view, index + LANES) / LANES * LANES, view->kv_head);
        vec sums[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
        for (ptrdiff_t k = 0; k < dim; k++, low += DM_PAGE * size, high += DM_PAGE * size) {
            prefetch(low + dim * DM_PAGE * size); /* the same page's values */
            if (LANES == DM_PAGE) prefetch(high + dim * DM_PAGE * size);
            accumulate(rows, sums, queries + k, QUERY_STRIDE, load_cached(size, low), load_cached(size, high));
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            store(scores + row * stride + index - first, sums[row][0]);
            store(scores + row * stride + index - first + LANES, sums[row][1]);
        }
    }
}

/* Initializes each query's partial result with the weighted sum of the values from index `first`, a multiple of
 * DM_PAGE, up to `end`. weights[0] is the weight of index `first`. */
INLINE void sum_values(int rows, int size, const sequence_view *view, const float *weights, int first, int end,
                       float *partials) {
    const dm_attention *layer = view->layer;
    ptrdiff_t stride = layer->value_dim;
    for (int column = 0; column < stride; column += PANEL) {
        vec sums[TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
        for (int page = first; page < end; page += DM_PAGE) {
            const char *value = slot_value(layer, slot_at(view, page), view->kv_head) + column * size;
            const char *later_keys = page_keys(layer, slot_at(view, page + DM_SPLIT) / DM_PAGE, view->kv_head);
            later_keys += column * DM_PAGE * size;
            for (ptrdiff_t k = page - first; k < dm_min(page + DM_PAGE, end) - first; k++) {
                prefetch(later_keys);
                if (PANEL * size > 64) prefetch(later_keys + 64);
                accumulate(rows, sums, weights + k, DM_SPLIT, load_cached(size, value), load_cached(size, value + LANES * size));
                value += stride * size;
                later_keys += PANEL * size;
            }
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            store(partials + row * dm_partial_width(layer) + column, sums[row][0]);
            store(partials + row * dm_partial_width(layer) + column + LANES, sums[row][1]);
        }
    }
}

/* Calls `function(rows, size, view, ...)` with constants for the rows and for the size of the cache's elements. */
#define WITH_CONSTANT_SHAPE(rows, function, view, ...)                          \
    if (view->layer->element_bytes == 2) {                                      \
        WITH_CONSTANT_ROWS(TILE_ROWS, rows, function, 2, view, __VA_ARGS__)     \
    } else {                                                                    \
        WITH_CONSTANT_ROWS(TILE_ROWS, rows, function, 4, view, __VA_ARGS__)     \
    }

static TARGET void score_tile(int rows, const sequence_view *view, const float *queries, int first, int end,
                              float *scores, int stride) {
    WITH_CONSTANT_SHAPE(rows, score_keys, view, queries, first, end, scores, stride)
}

/* Turns the scores from `first` up to `end` into unnormalized softmax weights, and zeroes those before `first`.
 * `statistics` gets the largest score and the sum of the weights. */
INLINE void softmax_scores(float *scores, int first, int end, int sum_lanes, float *statistics) {
    int padded = dm_ceil_div(end, LANES) * LANES;
    for (int k = 0; k < first; k++) scores[k] = -INFINITY;
    for (int k = end; k < padded; k++) scores[k] = -INFINITY;
    vec most = splat(-INFINITY);
    for (int k = 0; k < padded; k += LANES) most = VECTOR_MAX(most, load(scores + k));
    statistics[0] = first < end ? max_of_lanes(most) : 0;
    float lanes[DM_MOST_LANES];
    for (int lane = 0; lane < sum_lanes; lane += LANES) {
        vec total = splat(0);
        for (int k = lane; k < padded; k += sum_lanes) {
            vec weights = exponential(load(scores + k) - splat(statistics[0]));
            store(scores + k, weights);
            total += weights;
        }
        store(lanes + lane, total);
    }
    statistics[1] = sum_of_lanes(lanes, sum_lanes);
}

/* Computes one split's partial results for `count` queries, at most TILE_ROWS, starting at query `first_query`. */
static TARGET void attend_tile(const dm_op *op, const dm_batch *batch, const sequence_view *view, int first_query,
                               int count, int split, float *partials, tile_scratch *restrict scratch) {
    const dm_attention *layer = view->layer;
    int group = layer->heads / layer->kv_heads, width = dm_partial_width(layer), start = split * DM_SPLIT;
    int rows[TILE_ROWS], ends[TILE_ROWS], least_end = start + DM_SPLIT, most_end = start, earliest = INT32_MAX;
    float *queries = scratch->queries;
    for (int q = 0; q < count; q++) {
        rows[q] = view->first_row + (first_query + q) / group;
        int head = view->kv_head * group + (first_query + q) % group;
        memcpy(queries + q * QUERY_STRIDE, cell(&op->in, rows[q], head * layer->head_dim), layer->head_dim * sizeof(float));
        int seen = batch->positions[rows[q]] + 1;
        ends[q] = dm_max(start, dm_min(seen, start + DM_SPLIT));
        least_end = dm_min(least_end, ends[q]);
        most_end = dm_max(most_end, ends[q]);
        if (dm_max(start, seen - layer->window) < ends[q]) earliest = dm_min(earliest, dm_max(start, seen - layer->window));
        partials[q * width + layer->value_dim + 1] = 0;
    }
    if (earliest == INT32_MAX) return;
    /* Pages behind the window may belong to another sequence by now. Their scores are masked, and their values skipped. */
    int first_key = earliest / PANEL * PANEL, first_value = earliest / DM_PAGE * DM_PAGE;

    float (*scores)[DM_SPLIT] = scratch->scores;
    int (*stored_at)[DM_SPLIT] = scratch->stored_at, nodes_from = view->trunk / PANEL * PANEL;
    score_tile(count, view, queries, first_key, dm_min(most_end, view->trunk), scores[0] + first_key - start, DM_SPLIT);
    if (most_end > view->trunk)
        score_tile(count, view, queries, nodes_from, view->length, scratch->node_scores[0],
                   sizeof scratch->node_scores[0] / sizeof(float));
    for (int q = 0; q < count; q++) {
        for (int node = rows[q]; ends[q] > view->trunk && batch->parents[node] >= 0; node = batch->parents[node]) {
            int position = batch->positions[node], index = view->first_index + node - view->first_row;
            if (position < start || position >= ends[q]) continue;
            scores[q][position - start] = scratch->node_scores[q][index - nodes_from];
            stored_at[q][position - start] = index;
        }
        int visible_from = dm_min(ends[q], dm_max(start, batch->positions[rows[q]] + 1 - layer->window));
        softmax_scores(scores[q], visible_from - start, ends[q] - start, op->sum_lanes, partials + q * width + layer->value_dim);
    }

    int shared_end = dm_max(first_value, dm_min(least_end, view->trunk));
    WITH_CONSTANT_SHAPE(count, sum_values, view, scores[0] + first_value - start, first_value, shared_end, partials)
    for (int q = 0; q < count; q++) {
        for (int position = shared_end; position < ends[q]; position++) {
            int index = position < view->trunk ? position : stored_at[q][position - start];
            const char *value = slot_value(layer, slot_at(view, index), view->kv_head);
            float *sums = partials + q * width;
            vec weight = splat(scores[q][position - start]);
            for (int k = 0; k < layer->value_dim; k += LANES, value += LANES * layer->element_bytes)
                store(sums + k, VECTOR_FMA(weight, load_cached(layer->element_bytes, value), load(sums + k)));
        }
    }
}

static TARGET void attend_split(const dm_op *op, const dm_batch *batch, const sequence_view *view, const dm_span *span,
                                int split, float *partials, tile_scratch *scratch) {
    int tiles = dm_ceil_div(span->queries, TILE_ROWS);
    for (int tile = 0; tile < tiles; tile++) {
        int first = dm_share(span->queries, tiles, tile), count = dm_share(span->queries, tiles, tile + 1) - first;
        attend_tile(op, batch, view, span->query + first, count, split, partials + first * dm_partial_width(view->layer), scratch);
    }
}

/* Merges the next split's partial results into the totals (online softmax). A sum of 0 marks a query that has seen no
 * key. */
static TARGET void fold(const dm_attention *layer, int queries, const float *partial, float *total) {
    int dim = layer->value_dim, width = dm_partial_width(layer);
    for (int q = 0; q < queries; q++, partial += width, total += width) {
        if (partial[dim + 1] == 0) continue;
        if (total[dim + 1] == 0) {
            memcpy(total, partial, (dim + 2) * sizeof(float));
            continue;
        }
        int rises = partial[dim] > total[dim];
        vec shrink = exponential(splat(-fabsf(partial[dim] - total[dim])));
        const float *smaller = rises ? total : partial, *larger = rises ? partial : total;
        for (int k = 0; k < dim; k += LANES) store(total + k, VECTOR_FMA(shrink, load(smaller + k), load(larger + k)));
        total[dim + 1] = shrink[0] * smaller[dim + 1] + larger[dim + 1];
        total[dim] = larger[dim];
    }
}

/* Merges all splits of a block of queries, and writes the block's output rows. The splits' partial results come from
 * `ready`, or are computed here if `ready` is NULL. */
static TARGET void finish_block(const dm_op *op, const dm_batch *batch, const dm_span *block, const float *ready,
                                attention_scratch *restrict scratch) {
    const dm_attention *layer = &op->attention;
    sequence_view view = view_of(op, batch, block);
    int group = layer->heads / layer->kv_heads, width = dm_partial_width(layer);
    float *totals = scratch->totals, *partials = scratch->partials;
    for (int q = 0; q < block->queries; q++) totals[q * width + layer->value_dim + 1] = 0;
    for (int split = block->split; split < block->split_end; split++) {
        if (!ready) attend_split(op, batch, &view, block, split, partials, &scratch->tile);
        fold(layer, block->queries, ready ? ready + (size_t)(split - block->split) * DM_QUERY_BLOCK * width : partials, totals);
    }
    for (int q = 0; q < block->queries; q++) {
        int query = block->query + q, head = block->kv_head * group + query % group;
        int row = view.first_row + query / group;
        float most = totals[q * width + layer->value_dim], sum = totals[q * width + layer->value_dim + 1];
        if (layer->sinks) sum += scalar_exponential(fminf(layer->sinks[head] - most, 80.0f));
        float factor = 1.0f / sum;
        for (int k = 0; k < layer->head_dim; k += LANES)
            store(cell(&op->out, row, head * layer->head_dim + k), load(totals + q * width + k) * factor);
    }
}

INLINE float *part_results(const dm_op *op, const dm_plan *plan, int part) {
    return plan->partials + (size_t)part * DM_QUERY_BLOCK * dm_partial_width(&op->attention);
}

static TARGET void attend_task(const dm_op *op, const dm_plan *plan, int task, attention_scratch *scratch) {
    if (!plan->part_count) {
        finish_block(op, &plan->batch, &plan->blocks[task], NULL, scratch);
        return;
    }
    const dm_span *part = &plan->parts[task];
    sequence_view view = view_of(op, &plan->batch, part);
    attend_split(op, &plan->batch, &view, part, part->split, part_results(op, plan, task), &scratch->tile);
}

static TARGET void merge_task(const dm_op *op, const dm_plan *plan, int task, attention_scratch *scratch) {
    finish_block(op, &plan->batch, &plan->blocks[task], part_results(op, plan, plan->first_part[task]), scratch);
}
