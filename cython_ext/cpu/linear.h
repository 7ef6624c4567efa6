/* Linear layers. A task multiplies a block of rows by one panel, while it fetches the next panel from memory. */

#define ROW_BLOCK_BYTES (400 << 10) /* a block's inputs stay in the second-level cache while the panels pass */

/* Every tile of a task fetches its share of the next panel, from `ahead`, so that memory and arithmetic overlap evenly. */
typedef struct {
    const dm_op *op;
    const char *panel, *ahead;
    int tiles, first_row, rows;
} tile_job;

#include "float_tile.h"
#include "integer_tile.h"

#define FLOAT_KERNEL(name, ...)                                                      \
    static TARGET void multiply_##name(const tile_job *job, vec sums[][2]) {         \
        WITH_CONSTANT_ROWS(TILE_ROWS, job->rows, float_tile, DM_##name, job, sums)   \
    }
#define INTEGER_KERNEL(name, ...)                                                              \
    static TARGET void multiply_##name(const tile_job *job, vec sums[restrict][2]) {           \
        WITH_CONSTANT_ROWS(INTEGER_TILE_ROWS, job->rows, integer_tile, DM_##name, job, sums)   \
    }
#define KERNEL_NAME(name, ...) multiply_##name,
DM_FLOAT_TYPES(FLOAT_KERNEL)
DM_QUANTIZED_TYPES(INTEGER_KERNEL)
static void (*const MULTIPLY[])(const tile_job *, vec[][2]) = {DM_FLOAT_TYPES(KERNEL_NAME) DM_QUANTIZED_TYPES(KERNEL_NAME)};

static inline int tile_rows(const dm_op *op) { return op->quantized ? INTEGER_TILE_ROWS : TILE_ROWS; }

static TARGET int row_blocks(const dm_op *op, int rows) {
    int row_bytes = op->weight.inputs / DM_GROUP * (op->quantized ? group_bytes(op->weight.type) : DM_GROUP * sizeof(float));
    return dm_ceil_div(rows, dm_max(4, ROW_BLOCK_BYTES / (row_bytes * tile_rows(op))) * tile_rows(op));
}

INLINE vec silu(vec x) { return x / (splat(1.0f) + exponential(-VECTOR_MAX(x, splat(-80.0f)))); }

INLINE void finish(const dm_op *op, int row, int column, vec result) {
    float *out = cell(&op->out, row, column);
    if (op->weight.bias) result += load(op->weight.bias + column);
    if (op->kind == DM_LINEAR_ADD) result += load(out);
    if (op->kind == DM_LINEAR_GATED) result *= silu(load(out));
    store(out, result);
}

static TARGET void linear_task(const dm_op *op, int rows, int task, const char *upcoming) {
    int blocks = row_blocks(op, rows), block = task / op->weight.count, panel = task % op->weight.count;
    int all_tiles = dm_ceil_div(rows, tile_rows(op)), first_tile = dm_share(all_tiles, blocks, block);
    size_t panel_bytes = dm_panel_bytes(&op->weight, LANES);
    tile_job job = {op, op->weight.panels + panel * panel_bytes, .tiles = dm_share(all_tiles, blocks, block + 1) - first_tile};
    job.ahead = upcoming ? upcoming : job.panel + panel_bytes;
    for (int tile = first_tile; tile < first_tile + job.tiles; tile++, job.ahead += panel_bytes / job.tiles) {
        vec sums[TILE_ROWS][2];
        job.first_row = dm_share(rows, all_tiles, tile);
        job.rows = dm_share(rows, all_tiles, tile + 1) - job.first_row;
        MULTIPLY[op->weight.type](&job, sums);
        for (int row = 0; row < job.rows; row++)
            for (int side = 0; side < 2; side++) finish(op, job.first_row + row, panel * PANEL + side * LANES, sums[row][side]);
    }
}
