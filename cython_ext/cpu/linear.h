/* Linear layers. A task multiplies a block of rows by one panel, while it fetches the next panel from memory. */

#define ROW_BLOCK_BYTES (400 << 10) /* a block's inputs stay in the second-level cache while the panels pass */

/* Every tile of a task fetches its share of the next panel, from `ahead`, so that memory and arithmetic overlap evenly. */
typedef struct {
    const dm_op *op;
    size_t first_slab, stream_bytes;
    dm_streams ahead;
    int tiles, first_row, rows;
} tile_job;

INLINE const char *slab_at(dm_type type, const tile_job *job, int slab) {
    return job->op->weight.panels + dm_slab_offset(job->first_slab + slab, dm_slab_bytes(type, LANES), job->stream_bytes);
}

/* Fetches what falls to one tile of `size` bytes of the next panel, and moves `ahead` on. */
INLINE void fetch_ahead(dm_streams *ahead, int size, int tiles) {
    int lines = dm_ceil_div(size, 64 * DM_STREAMS), step = dm_ceil_div(size, lines * DM_STREAMS * tiles);
    UNROLLED for (int line = 0; line < lines; line++, ahead->at += step)
        UNROLLED for (int stream = 0; stream < DM_STREAMS; stream++) prefetch(ahead->at + stream * ahead->stride);
}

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

static TARGET void linear_task(const dm_op *op, int rows, int task, const dm_streams *upcoming) {
    int blocks = row_blocks(op, rows), block = task / op->weight.count, panel = task % op->weight.count;
    int all_tiles = dm_ceil_div(rows, tile_rows(op)), first_tile = dm_share(all_tiles, blocks, block);
    int slabs = op->weight.inputs / dm_slab_inputs(op->weight.type);
    tile_job job = {op, (size_t)panel * slabs, dm_stream_bytes(&op->weight, LANES)};
    job.ahead = upcoming ? *upcoming : dm_panel_start(&op->weight, LANES, panel + 1);
    job.tiles = dm_share(all_tiles, blocks, block + 1) - first_tile;
    size_t share = slabs * dm_slab_bytes(op->weight.type, LANES) / (DM_STREAMS * job.tiles);
    for (int tile = first_tile; tile < first_tile + job.tiles; tile++, job.ahead.at += share) {
        vec sums[TILE_ROWS][2];
        job.first_row = dm_share(rows, all_tiles, tile);
        job.rows = dm_share(rows, all_tiles, tile + 1) - job.first_row;
        MULTIPLY[op->weight.type](&job, sums);
        for (int row = 0; row < job.rows; row++)
            for (int side = 0; side < 2; side++) finish(op, job.first_row + row, panel * PANEL + side * LANES, sums[row][side]);
    }
}
