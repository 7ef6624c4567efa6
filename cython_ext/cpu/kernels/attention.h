/* Paged attention over a prefix and a tree of drafts.
 *
 * A query sums its keys one split of positions after another. The keys of the trunk (the sequence's tokens without the
 * draft) are stored at the index of their position, and the drafted nodes' follow in the order of drafting. A tile of
 * queries reads them all once, and each query gives a weight of 0 to those that it must not see. A node is stored after
 * its ancestors, so the other terms of each sum are in order of position, as they would be without a draft. */

#include <float.h>

#include "attention_tile.h"

#define LOG2_E 1.44269504f
#define LN_2 0.693147181f

typedef struct {
    attention_tile tile;
    float query_scales[DM_MOST_QUERIES];
    _Alignas(64) float block[DM_BLOCK_FLOATS]; /* the queries as [tile][word][TILE_QUERIES], and then their totals */
} attention_scratch;

_Static_assert(sizeof(attention_scratch) <= DM_SCRATCH_BYTES, "attention needs a larger DM_SCRATCH_BYTES");
_Static_assert(DM_QUERY_STEP % TILE_QUERIES == 0, "a block must have room for whole tiles");

/* A query, and the positions that it attends to. */
typedef struct {
    int row, head, first, end;
} query_view;

INLINE query_view query_at(const dm_attention *layer, const dm_batch *batch, const dm_span *span, int index) {
    int group = layer->heads / layer->kv_heads, query = span->query + index;
    int row = batch->starts[span->sequence] + query / group;
    int end = layer->bidirectional ? span->trunk : batch->positions[row] + 1;
    return (query_view){row, span->kv_head * group + query % group, end - layer->window, end};
}

/* Where a row's key is stored in its sequence. */
INLINE int index_of(const dm_batch *batch, int sequence, int row) {
    return batch->positions[batch->starts[sequence]] + row - batch->starts[sequence];
}

/* Lists `count` pages from a split's first. Past the sequence's end it repeats the last, whose keys are then masked. */
static TARGET void find_pages(const dm_attention *layer, const dm_batch *batch, const dm_span *span, int split, int count,
                              const char **pages) {
    const int32_t *table = batch->pages + (size_t)span->sequence * batch->pages_stride;
    int last = index_of(batch, span->sequence, batch->starts[span->sequence + 1] - 1) / DM_PAGE;
    for (int page = 0; page < count; page++)
        pages[page] = head_page(layer, table[dm_min(split * (DM_SPLIT / DM_PAGE) + page, last)], span->kv_head);
}

/* Sets the scores of the keys that a query must not see to -infinity. Returns whether any is left. */
static TARGET int mask_scores(const dm_batch *batch, const dm_span *span, const query_view *query, int start,
                              const attention_tile *tile, float *scores) {
    int first = dm_max(query->first - start, 0), end = dm_min(dm_min(query->end, span->trunk) - start, DM_SPLIT);
    int nodes = 0, indexes[DM_SPLIT];
    float kept[DM_SPLIT];
    for (int row = query->row; batch->parents[row] >= 0; row = batch->parents[row]) {
        int position = batch->positions[row] - start;
        if (position < first || position >= DM_SPLIT) continue;
        indexes[nodes] = index_of(batch, span->sequence, row) - start;
        kept[nodes] = scores[indexes[nodes]];
        nodes++;
    }
    static const int32_t counting[DM_MOST_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int k = tile->first; k < tile->end; k += LANES) {
        ivec keys = (ivec)load(counting) + k;
        store(scores + k, choose(((keys - first) | (end - 1 - keys)) >> 31, splat(-INFINITY), load(scores + k)));
    }
    for (int node = 0; node < nodes; node++) scores[indexes[node]] = kept[node];
    return first < end || nodes;
}

/* Computes the partial results of `count` queries over the split from position `start`. Returns a bit for each query
 * that attends to a key there; the others' results are meaningless. */
static TARGET unsigned attend_tile(const dm_batch *batch, const dm_span *span, const query_view *queries, int count,
                                   int start, attention_tile *tile) {
    int first = DM_SPLIT, end = 0, is_whole = span->trunk >= start + DM_SPLIT;
    for (int q = 0; q < count; q++) is_whole &= queries[q].first <= start && queries[q].end >= start + DM_SPLIT;
    for (int q = 0; q < count && !is_whole; q++) {
        if (queries[q].end <= start || queries[q].first >= start + DM_SPLIT) continue;
        int stored_end = dm_max(index_of(batch, span->sequence, queries[q].row) + 1, queries[q].end) - start;
        first = dm_min(first, dm_max(queries[q].first - start, 0));
        end = dm_max(end, span->trunk >= start + DM_SPLIT ? dm_min(stored_end, DM_SPLIT) : stored_end);
    }
    if (!is_whole && !end) return 0;
    /* Pages behind the window may belong to another sequence by now. Their keys are masked like any others. */
    tile->first = is_whole ? 0 : first / KEYS_STEP * KEYS_STEP;
    tile->end = is_whole ? DM_SPLIT : dm_ceil_div(end, KEYS_STEP) * KEYS_STEP;

    (is_paired(tile->layer) ? score_pairs : score_floats)(tile, count);
    unsigned attending = (1u << count) - 1;
    for (int q = 0; q < count && !is_whole; q++)
        if (!mask_scores(batch, span, &queries[q], start, tile, tile->scores[q])) attending ^= 1u << q;
    weigh_tile(tile, count);
    (is_paired(tile->layer) ? sum_pairs : sum_floats)(tile, count);
    return attending;
}

INLINE void clear_partial(int dim, float *partial) {
    for (int k = 0; k < dim; k += LANES) store(partial + k, splat(0));
    partial[dim] = -FLT_MAX;
    partial[dim + 1] = 0;
}

/* Merges the next split's partial result into a query's total (online softmax). Both shifts are whole numbers, so the
 * factor between them is exact. */
INLINE void fold(int dim, const float *partial, float *total) {
    float gap = fabsf(partial[dim] - total[dim]), shrink = gap < 60 ? float_of_bits((127 - (int)gap) << 23) : 0;
    int rises = partial[dim] > total[dim];
    const float *smaller = rises ? total : partial, *larger = rises ? partial : total;
    for (int k = 0; k < dim; k += LANES) store(total + k, VECTOR_FMA(splat(shrink), load(smaller + k), load(larger + k)));
    total[dim + 1] = shrink * smaller[dim + 1] + larger[dim + 1];
    total[dim] = larger[dim];
}

static TARGET void write_output(const dm_op *op, const query_view *query, const float *total) {
    const dm_attention *layer = &op->attention;
    float shift = total[layer->value_dim], sum = total[layer->value_dim + 1];
    if (layer->sinks) sum += scalar_exponential(fminf(layer->sinks[query->head] - shift * LN_2, 80.0f));
    vec factor = splat(1.0f / sum);
    for (int k = 0; k < layer->head_dim; k += LANES)
        store(cell(&op->out, query->row, query->head * layer->head_dim + k), load(total + k) * factor);
}

/* Copies a tile's queries to `words`, rounded as the keys are, and pads the tile with zeros. */
static TARGET void gather_queries(const dm_op *op, const query_view *queries, int count, float *words, float *scales) {
    const dm_attention *layer = &op->attention;
    memset(scales, 0, TILE_QUERIES * sizeof(float));
    if (count < TILE_QUERIES) memset(words, 0, key_words(layer) * TILE_QUERIES * sizeof(float));
    for (int q = 0; q < count; q++) {
        const float *head = cell(&op->in, queries[q].row, queries[q].head * layer->head_dim);
        int16_t rounded[DM_MAX_HEAD_DIM];
        scales[q] = is_paired(layer) ? round_head(rounded, head, layer->head_dim) * LOG2_E : LOG2_E;
        copy_items((char *)(words + q), 4 * TILE_QUERIES, is_paired(layer) ? (void *)rounded : head, 4, key_words(layer), 4);
    }
}

/* The tiles of a split share the prefetching of the next split. A lone tile is bound by memory, and does best with a
 * lead that fits the L1 cache: its own values while it reads keys, and the next split's keys while it reads values. */
INLINE void aim_prefetches(attention_tile *tile, const char *const *next_pages, int index, int tiles) {
    const dm_attention *layer = tile->layer;
    int step = dm_ceil_div(64, tiles), values = values_offset(layer), share = index * key_words(layer) * step;
    tile->with_keys = tiles == 1 ? (prefetches){tile->pages, values, step} : (prefetches){next_pages, share, step};
    tile->with_values = (prefetches){next_pages, tiles == 1 ? 0 : values + share, step};
}

static TARGET void attend_task(const dm_op *op, const dm_plan *plan, int task, attention_scratch *scratch) {
    const dm_attention *layer = &op->attention;
    const dm_batch *batch = &plan->batch;
    const dm_span *span = &plan->attends[task], *next = task + 1 < plan->attend_count ? span + 1 : span;
    int dim = layer->value_dim, width = dm_partial_width(layer), tiles = dm_ceil_div(span->queries, TILE_QUERIES);
    int tile_words = key_words(layer) * TILE_QUERIES, starts[DM_MOST_QUERIES / TILE_QUERIES + 1];
    float *totals = scratch->block + tiles * tile_words;
    query_view queries[DM_MOST_QUERIES];
    for (int q = 0; q < span->queries; q++) {
        queries[q] = query_at(layer, batch, span, q);
        if (!span->partials) clear_partial(dim, totals + q * width);
    }
    for (int index = 0; index <= tiles; index++) starts[index] = dm_share(span->queries, tiles, index);
    for (int index = 0; index < tiles; index++)
        gather_queries(op, queries + starts[index], starts[index + 1] - starts[index], scratch->block + index * tile_words,
                       scratch->query_scales + index * TILE_QUERIES);

    attention_tile *tile = &scratch->tile;
    tile->layer = layer;
    const char *next_pages[MOST_KEYS / DM_PAGE];
    for (int split = span->split; split < span->split_end; split++) {
        int start = split * DM_SPLIT, pages = (span->trunk >= start + DM_SPLIT ? DM_SPLIT : MOST_KEYS) / DM_PAGE;
        find_pages(layer, batch, span, split, pages, tile->pages);
        if (split + 1 < span->split_end) find_pages(layer, batch, span, split + 1, pages, next_pages);
        else find_pages(layer, batch, next, next == span ? split : next->split, pages, next_pages);
        for (int index = 0; index < tiles; index++) {
            aim_prefetches(tile, next_pages, index, tiles);
            tile->queries = (const int32_t *)scratch->block + index * tile_words;
            tile->query_scales = scratch->query_scales + index * TILE_QUERIES;
            int first = starts[index], count = starts[index + 1] - first;
            unsigned attending = attend_tile(batch, span, queries + first, count, start, tile);
            for (int q = 0; q < count; q++) {
                int attends = attending >> q & 1;
                if (span->partials) {
                    float *partial = span->partials + ((size_t)(first + q) * span->partials_per_query + split - span->split) * width;
                    if (attends) memcpy(partial, tile->sums[q], width * sizeof(float));
                    else clear_partial(dim, partial);
                } else if (attends) {
                    fold(dim, tile->sums[q], totals + (first + q) * width);
                }
            }
        }
    }
    for (int q = 0; q < span->queries && !span->partials; q++) write_output(op, &queries[q], totals + q * width);
}

/* Merges one query's partial results, in the order that a single task would. */
static TARGET void merge_task(const dm_op *op, const dm_plan *plan, int task, attention_scratch *scratch) {
    const dm_attention *layer = &op->attention;
    const dm_span *span = &plan->merges[task];
    query_view query = query_at(layer, &plan->batch, span, 0);
    clear_partial(layer->value_dim, scratch->block);
    for (int split = 0; split < span->partials_per_query; split++)
        fold(layer->value_dim, span->partials + (size_t)split * dm_partial_width(layer), scratch->block);
    write_output(op, &query, scratch->block);
}
