/* Cuts a batch's attention into tasks. All attention layers of one kind use the same plan. */
#include <stdlib.h>

#include "program.h"

#define BLOCKS_PER_THREAD 4 /* with fewer blocks, threads would idle at the end of each layer */

/* Sets the span's range of splits to those that the rows from `first_row` to `last_row` attend to. */
static void find_splits(dm_span *span, const dm_batch *batch, int first_row, int last_row, int window) {
    int least = batch->positions[first_row], most = least;
    for (int row = first_row; row <= last_row; row++) {
        least = dm_min(least, batch->positions[row]);
        most = dm_max(most, batch->positions[row]);
    }
    span->split = dm_max(0, least + 1 - window) / DM_SPLIT;
    span->split_end = most / DM_SPLIT + 1;
}

static int plan_parts(dm_plan *plan, const dm_attention *shape) {
    int count = 0;
    for (int block = 0; block < plan->block_count; block++) count += plan->blocks[block].split_end - plan->blocks[block].split;
    if (count == plan->block_count) return 0;
    plan->parts = malloc(count * sizeof(dm_span));
    plan->first_part = malloc(plan->block_count * sizeof(int));
    plan->partials = aligned_alloc(64, (size_t)count * DM_QUERY_BLOCK * dm_partial_width(shape) * sizeof(float));
    if (!plan->parts || !plan->first_part || !plan->partials) return -1;
    for (int block = 0; block < plan->block_count; block++) {
        plan->first_part[block] = plan->part_count;
        for (int split = plan->blocks[block].split; split < plan->blocks[block].split_end; split++) {
            dm_span *part = &plan->parts[plan->part_count++];
            *part = plan->blocks[block];
            part->split = split;
            part->split_end = split + 1;
        }
    }
    return 0;
}

int dm_make_plan(dm_plan *plan, const dm_batch *batch, const dm_attention *shape, int threads) {
    int group = shape->heads / shape->kv_heads;
    size_t most = (size_t)shape->kv_heads * (batch->rows * group / DM_QUERY_BLOCK + batch->sequences);
    *plan = (dm_plan){*batch, malloc((most + 1) * sizeof(dm_span))};
    if (!plan->blocks) return -1;
    for (int kv_head = 0; kv_head < shape->kv_heads; kv_head++) {
        for (int sequence = 0; sequence < batch->sequences; sequence++) {
            int start = batch->starts[sequence], queries = (batch->starts[sequence + 1] - start) * group;
            for (int query = 0; query < queries; query += DM_QUERY_BLOCK) {
                int count = dm_min(DM_QUERY_BLOCK, queries - query);
                dm_span *block = &plan->blocks[plan->block_count++];
                *block = (dm_span){sequence, kv_head, query, count};
                find_splits(block, batch, start + query / group, start + (query + count - 1) / group, shape->window);
            }
        }
    }
    return threads > 1 && plan->block_count < BLOCKS_PER_THREAD * threads ? plan_parts(plan, shape) : 0;
}

void dm_free_plan(dm_plan *plan) {
    free(plan->blocks);
    free(plan->parts);
    free(plan->first_part);
    free(plan->partials);
}
