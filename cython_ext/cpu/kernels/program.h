/* A forward pass as a list of operations, recorded once and run by a pool of threads for every batch.
 *
 * Each operation is cut into tasks. A task alone decides the order of its sums, and that order depends on nothing but
 * the token being computed. So a token's logits have the same bits in any batch and on any number of threads.
 */
#ifndef DRAFTMESH_PROGRAM_H
#define DRAFTMESH_PROGRAM_H

#include <stddef.h>
#include <stdint.h>

#include "formats.h"
#include "plan.h"

#define DM_COLUMNS 32       /* the number of columns in the widest panel */
#define DM_STREAMS 2        /* a core reads memory faster in several sequential streams than in one */
#define DM_MAX_STATE_DIM 128 /* the largest key or value dimension of a gated-delta head */
#define DM_MAX_TAPS 8        /* the largest kernel size of a convolution */
#define DM_MAX_PLANS 8       /* the most kinds of attention layer in one model */
#define DM_MOST_LANES 16
#define DM_MOST_GROUP_BYTES 84 /* the most bytes that DM_GROUP quantized activations take */
#define DM_MAX_EXPERTS 1024

/* Activations, in blocks of DM_COLUMNS columns, padded with zeros. A linear layer writes plain rows, but reads its
 * input as [block][row][column], so that a tile's rows lie at constant offsets and need no registers for their
 * addresses. */
typedef struct {
    float *data;
    size_t row_stride, block_stride;
    int width;
    int outputs_only; /* holds only the rows whose logits are wanted */
} dm_rows;

/* A weight matrix, packed in `count` panels. A panel is two vectors' worth of output columns. It is cut along its
 * inputs into slabs of one quantization block, or of DM_GROUP floats. A slab is [word or field][column], where a
 * column's words and fields are those of its block in the file. The slabs of all panels are stored round-robin in
 * DM_STREAMS equal parts of `panels`. */
typedef struct {
    char *panels;
    const float *bias;
    int count, inputs;
    dm_type type;
    const dm_grid *grid; /* if the type has one */
} dm_weight;

/* One recurrent layer's view of the sequences' states, and of the updates that drafted nodes save for replay. */
typedef struct {
    float *states, *nodes;
    size_t state_stride, node_stride;
    int taps; /* a convolution's kernel size; its `weights` are [tap][padded channel], oldest tap first */
    int key_heads, value_heads, key_dim, value_dim;
    int tiled; /* if set, value head h reads key head h % key_heads; otherwise neighbouring heads share one */
    /* For a gated delta rule, both are [value head]: the decay rate, and the bias of the time step. */
    const float *weights, *bias;
} dm_recurrence;

typedef struct {
    enum { DM_IDENTITY, DM_SIGMOID, DM_SILU, DM_GELU, DM_CLAMPED_SILU, DM_EXACT_GELU } kind;
    float alpha, limit; /* the parameters of DM_CLAMPED_SILU */
} dm_activation;

/* The rows, in a buffer of (row, expert) pairs, that go to one expert. */
typedef struct {
    int32_t expert, first, rows;
} dm_expert_group;

/* Which experts each row goes to. DM_CHOOSE and DM_ROUTE write the arrays, and the operations after them read them. */
typedef struct {
    int experts, active, renormalize;
    int32_t *group_count;
    dm_expert_group *groups;
    int32_t *pairs; /* [row][active]: the row's indexes in the buffer of pairs, in order of expert id */
    int32_t *rows;  /* [pair]: the row that it stands for */
    float *weights; /* [row][active] */
    const float *scales; /* [expert]: a factor for each expert's routing weight; may be NULL */
} dm_routing;

typedef enum {
    DM_EMBED, DM_SELECT, DM_NORM,
    DM_NORM_ADD,     /* out = (out + norm(in)) * multiplier */
    DM_LAYER_NORM,
    DM_ADD_LOOKUP,   /* out[row] += in[indexes[row]] */
    DM_MEAN,         /* out[sequence] = the mean of the sequence's rows, from its output row on */
    DM_GATE,         /* out = in * activation(gate) */
    DM_QUANTIZE,     /* quantizes `in` into `quantized`, in the form that the type of `weight` needs */
    DM_LINEAR,       /* out = activation(product) */
    DM_LINEAR_ADD,   /* out += product */
    DM_LINEAR_GATED, /* out = activation(out) * product */
    DM_MOVE, DM_ROTATE, DM_ATTEND, DM_MERGE,
    DM_REPLAY_CONVOLUTION, DM_CONVOLVE, DM_REPLAY_DELTA, DM_DELTA,
    DM_CHOOSE,   /* reads the router's logits */
    DM_ROUTE,
    DM_DISPATCH, /* copies each row to its pairs */
    DM_COMBINE,  /* out = the weighted sum of the row's pairs */
    DM_COMBINE_ADD
} dm_kind;

typedef struct {
    dm_kind kind;
    dm_rows in, out;
    dm_weight weight;
    char *quantized; /* the quantized input, if the weight is quantized */
    /* DM_GATE broadcasts a gate of width 1 over the row. For DM_DELTA, a row is [strength, step][value head]. */
    dm_rows gate;
    dm_activation activation;
    dm_attention attention;
    dm_recurrence recurrence;
    /* If this is set, DM_QUANTIZE and the linear kinds work on (row, expert) pairs, and `weight` gives only the
     * shape. */
    dm_routing routing;
    const dm_weight *experts; /* [expert] */
    int dispatches;           /* if set, the `in` of DM_QUANTIZE has rows, and each pair is quantized from its row */
    const float *scale, *shift; /* of a norm */
    const int32_t *indexes;
    /* If `refined` is set, it marks the rows that get about 15 bits in place of 8, for twice the work: DM_QUANTIZE also
     * quantizes what their rounding lost, into `residuals`, and a linear kind adds the product of that. */
    const int32_t *refined;
    char *residuals;
    float epsilon;
    int group;        /* if not 0, a norm normalizes each run of this many columns separately */
    float cap;        /* if not 0, DM_LINEAR gives cap * tanh(product / cap) */
    float multiplier; /* scales an embedding, or what is added to the residual */
    /* A sum along a row is made of this many interleaved partial sums. DM_MOST_LANES gives the same order on every
     * instruction set. */
    int sum_lanes;
    int threads; /* how many will share the tasks, which may decide their size but never a result */
} dm_op;

typedef struct {
    dm_batch batch;
    dm_plan plans[DM_MAX_PLANS];
} dm_step;

/* An address in the first stream of a matrix, and the distance to the same offset in the next stream. */
typedef struct {
    const char *at;
    size_t stride;
} dm_streams;

/* Each thread has this much scratch memory for a task's large arrays. They cannot be on the stack, because musl gives a
 * thread only 128 KB. setup.py fails the build if a stack frame is too large. */
#define DM_SCRATCH_BYTES (256 << 10)

typedef struct {
    const char *name;
    int lanes;
    int (*count_tasks)(const dm_op *op, const dm_step *step);
    /* `upcoming` is weight data that this thread will read after this task, or NULL for the next panel.
     * `scratch` is the thread's own DM_SCRATCH_BYTES, aligned to 64. */
    void (*run_task)(const dm_op *op, const dm_step *step, int task, const dm_streams *upcoming, void *scratch);
} dm_isa;

/* Returns the supported instruction set of this rank, where 0 is the best, or NULL past the last. */
const dm_isa *dm_supported_isa(int rank);

/* Packs `count` rows of blocks, laid out as in the model's file, into the output columns from `first`. */
void dm_pack(const dm_weight *weight, int lanes, const char *rows, int first, int count);

/* Packs a type's grid. `ranks` is [entry][value]: each value's rank among the grid's distinct ones, from 0. */
void dm_pack_grid(dm_grid *grid, dm_type type, const uint8_t *ranks);

static inline int dm_min(int a, int b) { return a < b ? a : b; }
static inline int dm_max(int a, int b) { return a > b ? a : b; }
static inline int dm_ceil_div(int a, int b) { return (a + b - 1) / b; }
/* Where part `index` starts when `total` items are cut into `parts` nearly equal ones. */
static inline int dm_share(int total, int parts, int index) { return (int)((int64_t)total * index / parts); }

static inline int dm_slab_inputs(dm_type type) { return dm_max(DM_GROUP, DM_FORMATS[type].values); }

static inline size_t dm_slab_bytes(dm_type type, int lanes) {
    return (size_t)dm_slab_inputs(type) / DM_FORMATS[type].values * dm_block_bytes(type) * 2 * lanes;
}

static inline size_t dm_stream_bytes(const dm_weight *weight, int lanes) {
    int slabs = weight->count * (weight->inputs / dm_slab_inputs(weight->type));
    return dm_ceil_div(slabs, DM_STREAMS) * dm_slab_bytes(weight->type, lanes);
}

static inline size_t dm_slab_offset(size_t slab, size_t slab_bytes, size_t stream_bytes) {
    return slab % DM_STREAMS * stream_bytes + slab / DM_STREAMS * slab_bytes;
}

static inline dm_streams dm_panel_start(const dm_weight *weight, int lanes, int panel) {
    size_t slab = (size_t)panel * (weight->inputs / dm_slab_inputs(weight->type));
    return (dm_streams){weight->panels + slab / DM_STREAMS * dm_slab_bytes(weight->type, lanes), dm_stream_bytes(weight, lanes)};
}

/* The floats that a drafted node saves for one gated-delta head: its key, its correction and its decay, padded. */
static inline int dm_delta_node_floats(int key_dim, int value_dim) { return key_dim + value_dim + 16; }

#endif
