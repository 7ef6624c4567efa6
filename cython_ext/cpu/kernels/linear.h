/* Linear layers. A task multiplies a block of rows by one panel of weights, while it prefetches the next weights. */

#define ROW_BLOCK_BYTES (400 << 10) /* so that a block's inputs stay in the L2 cache across all panels */
#define MOST_BLOCK_ROWS 160         /* so that a block's sums stay in the L1 cache */
#define LEAD_BYTES 1024              /* how far past the current slab a task with one tile prefetches, in each stream */
#define LEAST_SHARING_TILES 3       /* with this many tiles, it pays to unpack a block of 256 once for all of them */

/* The arguments of a tile's multiplication. Each tile of a task prefetches its share of one panel's bytes, starting at
 * `ahead`, so that memory reads overlap evenly with arithmetic. */
typedef struct {
    const dm_op *op;
    size_t first_slab, stream_bytes;
    dm_streams ahead;
    int tiles, first_row, rows;
} tile_job;

INLINE const char *slab_at(dm_type type, const tile_job *job, int slab) {
    return job->op->weight.panels + dm_slab_offset(job->first_slab + slab, dm_slab_bytes(type, LANES), job->stream_bytes);
}

/* Prefetches one tile's share of the next `size` bytes, and advances `ahead`. */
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
    }                                                                                          \
    static TARGET void share_##name(const tile_job *job, const int *starts, vec sums[][2]) {   \
        if (is_scaled(DM_##name)) integer_tiles(DM_##name, job, starts, sums);                 \
    }
#define KERNEL_NAME(name, ...) multiply_##name,
#define SHARING_NAME(name, ...) [DM_##name] = share_##name,
DM_FLOAT_TYPES(FLOAT_KERNEL)
DM_QUANTIZED_TYPES(INTEGER_KERNEL)
static void (*const MULTIPLY[])(const tile_job *, vec[][2]) = {DM_FLOAT_TYPES(KERNEL_NAME) DM_QUANTIZED_TYPES(KERNEL_NAME)};
static void (*const MULTIPLY_SHARING[])(const tile_job *, const int *, vec[][2]) = {DM_QUANTIZED_TYPES(SHARING_NAME)};

static inline int tile_rows(const dm_op *op) { return op->quantized ? INTEGER_TILE_ROWS : TILE_ROWS; }

static TARGET int row_blocks(const dm_op *op, int rows) {
    int row_bytes = op->weight.inputs / DM_GROUP * (op->quantized ? group_bytes(op->weight.type) : DM_GROUP * sizeof(float));
    int tiles = dm_max(4, dm_min(MOST_BLOCK_ROWS, ROW_BLOCK_BYTES / row_bytes) / tile_rows(op));
    return dm_ceil_div(rows, tiles * tile_rows(op));
}

INLINE void finish(const dm_op *op, int row, int column, vec result) {
    float *out = cell(&op->out, row, column);
    if (op->weight.bias) result += load(op->weight.bias + column);
    if (op->kind == DM_LINEAR_ADD) result = result * splat(op->multiplier) + load(out);
    if (op->kind == DM_LINEAR_GATED) result = gated(&op->activation, load(out), result);
    if (op->cap) result = soft_cap(result, op->cap);
    store(out, result);
}

static TARGET void linear_task(const dm_op *op, int rows, int task, const dm_streams *upcoming) {
    int blocks = row_blocks(op, rows), block = task / op->weight.count, panel = task % op->weight.count;
    int all_tiles = dm_ceil_div(rows, tile_rows(op)), first_tile = dm_share(all_tiles, blocks, block);
    int slabs = op->weight.inputs / dm_slab_inputs(op->weight.type);
    tile_job job = {op, (size_t)panel * slabs, dm_stream_bytes(&op->weight, LANES)};
    job.tiles = dm_share(all_tiles, blocks, block + 1) - first_tile;
    /* A task with several tiles reads its panel once for each, so it prefetches the whole next panel. A task with one
     * tile does best when it prefetches only a little ahead. */
    size_t lead = job.tiles == 1 ? dm_slab_bytes(op->weight.type, LANES) + LEAD_BYTES : 0;
    job.ahead = upcoming && !lead ? *upcoming : dm_panel_start(&op->weight, LANES, panel + !lead);
    job.ahead.at += lead;
    int starts[MOST_BLOCK_ROWS + 1];
    for (int tile = 0; tile <= job.tiles; tile++) starts[tile] = dm_share(rows, all_tiles, first_tile + tile);

    vec sums[MOST_BLOCK_ROWS][2];
    if (is_scaled(op->weight.type) && job.tiles >= LEAST_SHARING_TILES && rows >= all_tiles * (INTEGER_TILE_ROWS - 1)) {
        MULTIPLY_SHARING[op->weight.type](&job, starts, sums);
    } else {
        size_t share = slabs * dm_slab_bytes(op->weight.type, LANES) / (DM_STREAMS * job.tiles);
        for (int tile = 0; tile < job.tiles; tile++, job.ahead.at += share) {
            job.first_row = starts[tile];
            job.rows = starts[tile + 1] - starts[tile];
            MULTIPLY[op->weight.type](&job, sums + starts[tile] - starts[0]);
        }
    }
    if (upcoming)
        for (dm_streams next = *upcoming; next.at < upcoming->at + lead;) fetch_ahead(&next, 64 * DM_STREAMS, 1);
    for (int row = starts[0]; row < starts[job.tiles]; row++)
        EACH_SIDE finish(op, row, panel * PANEL + side * LANES, sums[row - starts[0]][side]);
}
