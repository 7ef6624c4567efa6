/* A batch, the shape of an attention layer, and the plan that cuts that layer's work on the batch into tasks. */
#ifndef DRAFTMESH_PLAN_H
#define DRAFTMESH_PLAN_H

#include <stddef.h>
#include <stdint.h>

#define DM_PAGE 16          /* tokens in a KV page */
#define DM_SPLIT 128        /* attention sums its keys in splits of this many positions */
#define DM_QUERY_BLOCK 48   /* the most queries that share one pass over a split */
#define DM_MAX_HEAD_DIM 512
#define DM_MAX_NODES 255    /* the most drafted nodes in one sequence */

/* See `Batch` in the worker. */
typedef struct {
    int rows, sequences, outputs, moves, pages_stride;
    const int32_t *tokens, *positions, *slots, *parents, *starts, *pages, *output_rows, *move_slots;
    int state_move_count;
    const int32_t *states, *first_nodes, *state_moves;
} dm_batch;

/* One layer's view of the KV cache. A page holds, for each KV head, keys as [dim][DM_PAGE], so that a vector spans
 * keys, and then values as [DM_PAGE][value_dim], so that a vector spans dimensions. */
typedef struct {
    char *cache;
    size_t page_bytes;
    int element_bytes; /* 4 for float32, 2 for float16 */
    int heads, kv_heads, head_dim, value_dim, window;
    const float *rotations; /* [position][cos, sin][head_dim / 2] */
    const float *query_scales; /* [position] */
    const float *query_norm, *key_norm, *value_norm;
    const float *sinks; /* [head]: attention sinks, scores that join the softmax but have no value */
    int reads_only;     /* another layer has written the cache, and a row holds only queries */
    int plan;           /* the index of this layer's plan in dm_step.plans */
} dm_attention;

/* Up to DM_QUERY_BLOCK queries of one sequence and KV head, against the splits from `split` up to `split_end`. */
typedef struct {
    int sequence, kv_head, query, queries, split, split_end;
} dm_span;

/* The tasks of one kind of attention layer, and that kind's view of the batch. If there are too few blocks to occupy
 * the threads, `parts` gives each split its own task, and DM_MERGE merges their results in the order that a single task
 * would. */
typedef struct {
    dm_batch batch;
    dm_span *blocks, *parts;
    int *first_part;
    int block_count, part_count;
    float *partials;
} dm_plan;

/* Returns 0, or -1 if memory ran out. */
int dm_make_plan(dm_plan *plan, const dm_batch *batch, const dm_attention *shape, int threads);
void dm_free_plan(dm_plan *plan);

/* Returns the last row of a sequence's trunk, which is its tokens without the draft. The drafted nodes follow it. */
static inline int dm_root(const dm_batch *batch, int sequence) {
    int root = batch->starts[sequence + 1] - 1;
    while (batch->parents[root] >= 0) root--;
    return root;
}

/* The floats in a query's partial result: `value_dim` sums, the largest score and the sum of exponentials, padded. */
static inline int dm_partial_width(const dm_attention *shape) { return shape->value_dim + 16; }

#endif
