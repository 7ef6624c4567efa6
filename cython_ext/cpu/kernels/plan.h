/* A batch, the shape of an attention layer, and the plan that cuts that layer's work on the batch into tasks. */
#ifndef DRAFTMESH_PLAN_H
#define DRAFTMESH_PLAN_H

#include <stddef.h>
#include <stdint.h>

#define DM_PAGE 16          /* tokens in a KV page */
#define DM_SPLIT 128        /* attention sums its keys in splits of this many positions */
#define DM_MOST_QUERIES 192 /* the most queries that share one pass over a split */
#define DM_QUERY_STEP 12    /* a block is a multiple of this many queries, which is a multiple of every tile */
#define DM_BLOCK_FLOATS (48 << 10) /* a thread's room for a block's queries and totals */
#define DM_MAX_HEAD_DIM 512
#define DM_MAX_NODES 255    /* the most drafted nodes in one sequence */

/* See `Batch` in the worker. */
typedef struct {
    int rows, sequences, outputs, moves, pages_stride;
    const int32_t *tokens, *positions, *slots, *parents, *starts, *pages, *output_rows, *move_slots;
    int state_move_count;
    const int32_t *states, *first_nodes, *state_moves;
} dm_batch;

/* One layer's view of the KV cache. A page holds, for each KV head, keys as [word][DM_PAGE], so that a vector spans
 * keys, and then values as [word][value_dim], so that a vector spans dimensions. In a float32 cache a word is one
 * element. In an int16 cache it is two neighbouring dimensions of a key, or one dimension of two neighbouring values,
 * and the keys and the values each begin with their DM_PAGE scales, in float32. */
typedef struct {
    char *cache;
    size_t page_bytes;
    int element_bytes; /* 4 for float32, 2 for int16 */
    int heads, kv_heads, head_dim, value_dim, window;
    const float *rotations; /* [position][cos, sin][head_dim / 2] */
    const float *query_scales; /* [position] */
    const float *query_norm, *key_norm, *value_norm;
    const float *sinks; /* [head]: attention sinks, scores that join the softmax but have no value */
    int reads_only;     /* another layer has written the cache, and a row holds only queries */
    int plan;           /* the index of this layer's plan in dm_step.plans */
    int bidirectional;  /* a query attends to its whole sequence, which has no drafted nodes */
} dm_attention;

/* Some queries of one sequence and KV head, against the splits from `split` up to `split_end`. */
typedef struct {
    int sequence, kv_head, query, queries, split, split_end;
    int trunk; /* the sequence's length without its draft */
    /* If the queries' splits are divided among tasks, each split's result is saved in `partials`, [query][split]. */
    int partials_per_query;
    float *partials;
} dm_span;

/* The tasks of DM_ATTEND and of DM_MERGE for one kind of attention layer, and that kind's view of the batch. */
typedef struct {
    dm_batch batch;
    dm_span *attends, *merges;
    int attend_count, merge_count;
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

/* The floats in a query's partial result: `value_dim` weighted sums, the whole number that was subtracted from the
 * scores, and the sum of the weights, padded. */
static inline int dm_partial_width(const dm_attention *shape) { return shape->value_dim + 16; }

/* A value is padded to whole panels of the widest instruction set. */
static inline int dm_value_dim(int head_dim) { return (head_dim + 31) / 32 * 32; }

static inline size_t dm_head_page_bytes(int head_dim, int element_bytes) {
    return DM_PAGE * ((size_t)(head_dim + dm_value_dim(head_dim)) * element_bytes + (element_bytes == 2 ? 2 * sizeof(float) : 0));
}

/* An estimate of a span's time. Reading a split from memory takes about as long as a tile's arithmetic on it. */
static inline int64_t dm_span_cost(const dm_span *span) {
    return (int64_t)(span->queries + DM_QUERY_STEP) * (span->split_end - span->split);
}

#endif
