/* Cuts a batch's attention into tasks. All attention layers of one kind use the same plan.
 *
 * The queries of a sequence and KV head are divided into blocks, as large as the threads allow, because a block reads
 * the keys and values once. A block that would still leave threads idle is cut along its keys into parts. */
#include <stdlib.h>

#include "program.h"

#define BLOCKS_PER_THREAD 4
#define LEAST_BLOCK_QUERIES 24 /* with smaller blocks, memory could not keep up with the arithmetic */
/* A block is cut if it costs more than this fraction of a thread's share. Parts are cheap only for few queries, since
 * each query saves a partial result for each split. */
#define PARTS_PER_THREAD(queries) ((queries) <= DM_QUERY_STEP ? 8 : 3)
#define MOST_PARTIAL_BYTES (256 << 20)

/* Sets the span's range of splits to those that the rows from `first_row` to `last_row` attend to. */
static void find_splits(dm_span *span, const dm_batch *batch, int first_row, int last_row, const dm_attention *shape) {
    int least = batch->positions[first_row], most = least;
    for (int row = first_row; row <= last_row; row++) {
        least = dm_min(least, batch->positions[row]);
        most = dm_max(most, batch->positions[row]);
    }
    span->split = dm_max(0, least + 1 - shape->window) / DM_SPLIT;
    span->split_end = (shape->bidirectional ? span->trunk - 1 : most) / DM_SPLIT + 1;
}

static int block_queries(const dm_batch *batch, const dm_attention *shape, int threads) {
    int fitting = dm_min(DM_MOST_QUERIES, DM_BLOCK_FLOATS / (shape->head_dim + dm_partial_width(shape)));
    int wanted = dm_max(LEAST_BLOCK_QUERIES, batch->rows * shape->heads / (BLOCKS_PER_THREAD * threads));
    return dm_min(fitting, wanted) / DM_QUERY_STEP * DM_QUERY_STEP;
}

/* Writes the blocks of at most `size` queries, and returns their number. A sequence's last queries have the most keys,
 * so they come first, and short tasks are left for the end. */
static int list_blocks(dm_span *blocks, const dm_batch *batch, const dm_attention *shape, int size) {
    int group = shape->heads / shape->kv_heads, count = 0;
    for (int sequence = 0; sequence < batch->sequences; sequence++) {
        int start = batch->starts[sequence], queries = (batch->starts[sequence + 1] - start) * group;
        int trunk = batch->positions[dm_root(batch, sequence)] + 1;
        int steps = dm_ceil_div(queries, DM_QUERY_STEP), pieces = dm_ceil_div(queries, size);
        for (int piece = pieces - 1; piece >= 0; piece--) {
            int first = dm_share(steps, pieces, piece) * DM_QUERY_STEP;
            int end = dm_min(queries, dm_share(steps, pieces, piece + 1) * DM_QUERY_STEP);
            blocks[count] = (dm_span){.sequence = sequence, .trunk = trunk, .query = first, .queries = end - first};
            find_splits(&blocks[count++], batch, start + first / group, start + (end - 1) / group, shape);
        }
    }
    for (int block = count; block < count * shape->kv_heads; block++) {
        blocks[block] = blocks[block - count];
        blocks[block].kv_head++;
    }
    return count * shape->kv_heads;
}

/* Returns the number of parts for a block, and takes the floats of their partial results from `room`. */
static int count_parts(const dm_span *block, int64_t thread_cost, int width, size_t *room) {
    int splits = block->split_end - block->split;
    int64_t parts = (dm_span_cost(block) * PARTS_PER_THREAD(block->queries) + thread_cost - 1) / thread_cost;
    size_t floats = (size_t)block->queries * splits * width;
    if (parts == 1 || splits == 1 || floats > *room) return 1;
    *room -= floats;
    return parts < splits ? (int)parts : splits;
}

static void add_parts(dm_plan *plan, const dm_span *block, int parts, int width, float *partials) {
    int splits = block->split_end - block->split;
    dm_span whole = *block;
    whole.partials_per_query = splits;
    for (int index = 0; index < parts; index++) {
        dm_span *part = &plan->attends[plan->attend_count++];
        *part = whole;
        part->split += dm_share(splits, parts, index);
        part->split_end = block->split + dm_share(splits, parts, index + 1);
        part->partials = partials + (size_t)dm_share(splits, parts, index) * width;
    }
    for (int query = 0; query < block->queries; query++) {
        dm_span *merge = &plan->merges[plan->merge_count++];
        *merge = whole;
        merge->query += query;
        merge->queries = 1;
        merge->partials = partials + (size_t)query * splits * width;
    }
}

/* Replaces the plan's costly blocks by their parts. */
static int cut_blocks(dm_plan *plan, int width, int threads) {
    const size_t all_room = MOST_PARTIAL_BYTES / sizeof(float);
    dm_span *blocks = plan->attends;
    int count = plan->attend_count, attends = 0, merges = 0;
    int64_t cost = 0;
    for (int block = 0; block < count; block++) cost += dm_span_cost(&blocks[block]);
    int64_t thread_cost = (cost + threads - 1) / threads;
    size_t room = all_room;
    for (int block = 0; block < count; block++) {
        int parts = count_parts(&blocks[block], thread_cost, width, &room);
        attends += parts;
        merges += parts > 1 ? blocks[block].queries : 0;
    }
    if (!merges) return 0;

    plan->attends = malloc(attends * sizeof(dm_span));
    plan->merges = malloc(merges * sizeof(dm_span));
    plan->partials = aligned_alloc(64, (all_room - room) * sizeof(float));
    plan->attend_count = 0;
    int failed = !plan->attends || !plan->merges || !plan->partials;
    room = all_room;
    for (int block = 0; block < count && !failed; block++) {
        float *partials = plan->partials + (all_room - room);
        int parts = count_parts(&blocks[block], thread_cost, width, &room);
        if (parts > 1) add_parts(plan, &blocks[block], parts, width, partials);
        else plan->attends[plan->attend_count++] = blocks[block];
    }
    free(blocks);
    return failed ? -1 : 0;
}

int dm_make_plan(dm_plan *plan, const dm_batch *batch, const dm_attention *shape, int threads) {
    int size = block_queries(batch, shape, threads);
    size_t most = (size_t)batch->rows * shape->heads / size + (size_t)batch->sequences * shape->kv_heads;
    *plan = (dm_plan){.batch = *batch, .attends = malloc((most + 1) * sizeof(dm_span))};
    if (!plan->attends) return -1;
    plan->attend_count = list_blocks(plan->attends, batch, shape, size);
    return threads > 1 ? cut_blocks(plan, dm_partial_width(shape), threads) : 0;
}

void dm_free_plan(dm_plan *plan) {
    free(plan->attends);
    free(plan->merges);
    free(plan->partials);
}
