/* Linear layers. A task multiplies a block of rows by one panel of weights, while it prefetches the next weights. */

#define ROW_BLOCK_BYTES (400 << 10) /* so that a block's inputs stay in the L2 cache across all panels */
#define MOST_BLOCK_ROWS 160         /* so that a block's sums stay in the L1 cache */
#define LEAST_BLOCK_ROWS 32         /* smaller blocks would cost more work than they spread */
#define TASKS_PER_THREAD 4
#define AMORTIZING_ROWS 72          /* with fewer in a block, unpacking costs more than inputs from the L3 cache do */
#define LEAD_BYTES 1024             /* how far past its current weights a task prefetches, in each stream */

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

/* Each fetch_ahead prefetches `lines` addresses, `step` bytes apart, in each stream. */
typedef struct {
    dm_streams next;
    int lines, step;
} prefetcher;

/* Returns a prefetcher that covers `size` bytes in `calls` calls, with enough lines to do so in `least_calls`. If that
 * and `size` are constants, so is the number of instructions. */
INLINE prefetcher new_prefetcher(dm_streams first, int size, int least_calls, int calls) {
    int lines = dm_ceil_div(size, 64 * DM_STREAMS * least_calls);
    return (prefetcher){first, lines, dm_ceil_div(size, lines * DM_STREAMS * calls)};
}

INLINE void fetch_ahead(prefetcher *ahead) {
    for (int line = 0; line < ahead->lines; line++, ahead->next.at += ahead->step)
        UNROLLED for (int stream = 0; stream < DM_STREAMS; stream++) prefetch(ahead->next.at + stream * ahead->next.stride);
}

#include "float_tile.h"
#include "integer_tile.h"
#include "grids.h"
#include "shared_tiles.h"

#define FLOAT_KERNEL(name, ...)                                                      \
    static TARGET void multiply_##name(const tile_job *job, vec sums[][2]) {         \
        WITH_CONSTANT_ROWS(TILE_ROWS, job->rows, float_tile, DM_##name, job, sums)   \
    }
#define INTEGER_KERNEL(name, ...)                                                              \
    static TARGET void multiply_##name(const tile_job *job, vec sums[restrict][2]) {           \
        WITH_CONSTANT_ROWS(INTEGER_TILE_ROWS, job->rows, integer_tile, DM_##name, job, sums)   \
    }
#define KERNEL_NAME(name, ...) [DM_##name] = multiply_##name,
DM_FLOAT_TYPES(FLOAT_KERNEL)
DM_QUANTIZED_TYPES(INTEGER_KERNEL)
#ifdef SHUFFLE_SHORTS
#define GRID_KERNEL(name, ...) \
    static TARGET void multiply_##name(const tile_job *job, vec sums[restrict][2]) { grid_row(DM_##name, job, sums); }
DM_GRID_TYPES(GRID_KERNEL)
#define GRID_KERNEL_NAMES DM_GRID_TYPES(KERNEL_NAME)
#else
#define GRID_KERNEL_NAMES
#endif
static void (*const MULTIPLY[])(const tile_job *, vec[][2]) = {
    DM_FLOAT_TYPES(KERNEL_NAME) DM_QUANTIZED_TYPES(KERNEL_NAME) GRID_KERNEL_NAMES};

INLINE int tile_rows(const dm_op *op, int rows) { return op->quantized ? integer_tile_rows(op->weight.type, rows) : TILE_ROWS; }

static TARGET int row_blocks(const dm_op *op, int rows) {
    int row_bytes = op->weight.inputs / DM_GROUP * (op->quantized ? group_bytes(op->weight.type) : DM_GROUP * sizeof(float));
    int least_rows = op->quantized ? AMORTIZING_ROWS : 4 * TILE_ROWS;
    int tiles = dm_min(MOST_BLOCK_ROWS, dm_max(least_rows, ROW_BLOCK_BYTES / row_bytes)) / tile_rows(op, rows);
    /* A matrix with few panels gets smaller blocks, so that every thread has several tasks. */
    int wanted = op->routing.experts ? 1 : dm_ceil_div(TASKS_PER_THREAD * op->threads, op->weight.count);
    return dm_max(dm_ceil_div(rows, tiles * tile_rows(op, rows)), dm_min(wanted, rows / LEAST_BLOCK_ROWS));
}

/* Applies the operation's last steps to the sums of `rows` rows, and stores them. */
static TARGET void finish(const dm_op *op, int first_row, int rows, int panel, vec sums[][2]) {
    const float *bias = op->weight.bias;
    const dm_activation activation = op->activation;
    const dm_kind kind = op->kind;
    const float multiplier = op->multiplier, cap = op->cap;
    const size_t stride = op->out.row_stride;
    float *out = cell(&op->out, first_row, panel * PANEL);
    for (int row = 0; row < rows; row++, out += stride) EACH_SIDE {
        vec result = sums[row][side];
        if (bias) result += load(bias + panel * PANEL + side * LANES);
        if (kind == DM_LINEAR_ADD) result = result * splat(multiplier) + load(out + side * LANES);
        if (kind == DM_LINEAR_GATED) result = gated(&activation, load(out + side * LANES), result);
        if (kind == DM_LINEAR && activation.kind) result = gated(&activation, result, splat(1));
        if (cap) result = soft_cap(result, cap);
        store(out + side * LANES, result);
    }
}

/* Adds the products of the refined rows' residuals to their sums, while the panel is still in the cache. */
static __attribute__((noinline)) TARGET void refine(tile_job job, int rows, int panel, const int *starts, vec sums[][2]) {
    dm_op op = *job.op;
    dm_type type = op.weight.type;
    int tiles = job.tiles, most_rows = tile_rows(&op, rows), is_shared = shares_weights(type, rows);
    op.quantized = op.residuals;
    job.op = &op;
    vec products[MOST_BLOCK_ROWS][2];
    for (int first = 0, end; first < tiles; first = dm_max(end, first + 1)) {
        for (end = first; end < tiles && (is_shared || end == first) && refines_any(&op, starts[end], starts[end + 1]);) end++;
        if (end == first) continue;
        job.tiles = end - first, job.first_row = starts[first], job.rows = starts[first + 1] - starts[first];
        if (is_shared) multiply_shared(&job, panel, pairs_quads(type, rows), starts + first, products);
        else MULTIPLY[type](&job, products);
        for (int tile = first; tile < end; tile++) for (int row = 0; row < starts[tile + 1] - starts[tile]; row++)
            if (op.refined[starts[tile] + row]) EACH_SIDE sums[tile * most_rows + row][side] += products[(tile - first) * most_rows + row][side];
    }
}

static TARGET void linear_task(const dm_op *op, int rows, int task, const dm_streams *upcoming) {
    dm_type type = op->weight.type;
    int blocks = row_blocks(op, rows), block = task / op->weight.count, panel = task % op->weight.count;
    int most_rows = tile_rows(op, rows), all_tiles = dm_ceil_div(rows, most_rows), first_tile = dm_share(all_tiles, blocks, block);
    int slabs = op->weight.inputs / dm_slab_inputs(type), is_shared = op->quantized && shares_weights(type, rows);
    size_t slab_bytes = dm_slab_bytes(type, LANES);
    tile_job job = {op, (size_t)panel * slabs, dm_stream_bytes(&op->weight, LANES)};
    job.tiles = dm_share(all_tiles, blocks, block + 1) - first_tile;
    /* A task that reads its panel once does best when it prefetches only a little ahead. One that reads it for each of
     * several tiles prefetches the whole next panel. */
    size_t lead = 0;
    if (is_shared) lead = slab_bytes * BLOCK_GROUPS * DM_GROUP / dm_slab_inputs(type) + LEAD_BYTES;
    else if (job.tiles == 1) lead = slab_bytes + LEAD_BYTES;
    job.ahead = upcoming && !lead ? *upcoming : dm_panel_start(&op->weight, LANES, panel + !lead);
    job.ahead.at += lead;
    int starts[MOST_BLOCK_ROWS + 1];
    for (int tile = 0; tile <= job.tiles; tile++) starts[tile] = dm_share(rows, all_tiles, first_tile + tile);

    vec sums[MOST_BLOCK_ROWS][2]; /* `most_rows` for each tile */
    if (is_shared) multiply_shared(&job, panel, pairs_quads(type, rows), starts, sums);
    else for (int tile = 0; tile < job.tiles; tile++, job.ahead.at += slabs * slab_bytes / (DM_STREAMS * job.tiles)) {
        job.first_row = starts[tile];
        job.rows = starts[tile + 1] - starts[tile];
        MULTIPLY[type](&job, sums + tile * most_rows);
    }
    if (refines_any(op, starts[0], starts[job.tiles])) refine(job, rows, panel, starts, sums);
    if (upcoming && lead) {
        prefetcher next = new_prefetcher(*upcoming, lead * DM_STREAMS, 1, 1);
        fetch_ahead(&next);
    }
    for (int tile = 0; tile < job.tiles; tile++) finish(op, starts[tile], starts[tile + 1] - starts[tile], panel, sums + tile * most_rows);
}
