"""Cython declarations of the types and functions in `kernels/pool.h` and the headers that it includes."""

from libc.stdint cimport int32_t, uint8_t


cdef extern from "kernels/pool.h" nogil:
    enum:
        DM_COLUMNS
        DM_STREAMS
        DM_PAGE
        DM_MAX_HEAD_DIM
        DM_MAX_EXPERTS
        DM_MAX_STATE_DIM
        DM_MAX_TAPS
        DM_MAX_PLANS
        DM_MOST_LANES
        DM_GROUP
        DM_MOST_GROUP_BYTES
        DM_SCRATCH_BYTES

    ctypedef enum dm_type:
        DM_TYPE_COUNT

    ctypedef struct dm_format:
        const char *name
        int values, span

    const dm_format *DM_FORMATS
    int dm_block_bytes(dm_type type)

    ctypedef struct dm_grid_format:
        int entry_values

    ctypedef struct dm_grid:
        pass

    const dm_grid_format *DM_GRID_FORMATS
    bint dm_has_grid(dm_type type)
    int dm_grid_entries(dm_type type)

    ctypedef struct dm_rows:
        float *data
        size_t row_stride, block_stride
        int width, outputs_only

    ctypedef struct dm_weight:
        char *panels
        const float *bias
        int count, inputs
        dm_type type
        const dm_grid *grid

    ctypedef struct dm_attention:
        char *cache
        size_t page_bytes
        int element_bytes, heads, kv_heads, head_dim, value_dim, window
        const float *rotations
        const float *query_scales
        const float *query_norm
        const float *key_norm
        const float *value_norm
        const float *sinks
        int reads_only, plan, bidirectional

    ctypedef struct dm_recurrence:
        float *states
        float *nodes
        size_t state_stride, node_stride
        int taps, key_heads, value_heads, key_dim, value_dim, tiled
        const float *weights
        const float *bias

    ctypedef struct dm_activation:
        int kind
        float alpha, limit

    ctypedef struct dm_expert_group:
        int32_t expert, first, rows

    ctypedef struct dm_routing:
        int experts, active, renormalize
        int32_t *group_count
        dm_expert_group *groups
        int32_t *pairs
        int32_t *rows
        float *weights
        const float *scales

    ctypedef enum dm_kind:
        DM_EMBED, DM_SELECT, DM_NORM, DM_QUANTIZE, DM_LINEAR, DM_LINEAR_ADD, DM_LINEAR_GATED
        DM_MOVE, DM_ROTATE, DM_ATTEND, DM_MERGE, DM_CHOOSE, DM_ROUTE, DM_DISPATCH, DM_COMBINE, DM_COMBINE_ADD
        DM_NORM_ADD, DM_GATE, DM_REPLAY_CONVOLUTION, DM_CONVOLVE, DM_REPLAY_DELTA, DM_DELTA
        DM_LAYER_NORM, DM_ADD_LOOKUP, DM_MEAN

    ctypedef struct dm_op:
        dm_kind kind
        dm_rows source "in"
        dm_rows out
        dm_weight weight
        char *quantized
        dm_rows gate
        dm_activation activation
        dm_attention attention
        dm_recurrence recurrence
        dm_routing routing
        const dm_weight *experts
        bint dispatches
        const float *scale
        const float *shift
        const int32_t *indexes
        const int32_t *refined
        char *residuals
        float epsilon, multiplier, cap
        int group, sum_lanes, threads

    ctypedef struct dm_batch:
        int rows, sequences, outputs, moves, pages_stride
        const int32_t *tokens
        const int32_t *positions
        const int32_t *slots
        const int32_t *parents
        const int32_t *starts
        const int32_t *pages
        const int32_t *output_rows
        const int32_t *move_slots
        int state_move_count
        const int32_t *states
        const int32_t *first_nodes
        const int32_t *state_moves

    ctypedef struct dm_plan:
        pass

    ctypedef struct dm_step:
        dm_batch batch
        dm_plan plans[DM_MAX_PLANS]

    ctypedef struct dm_streams:
        pass

    ctypedef struct dm_isa:
        const char *name
        int lanes
        int (*count_tasks)(const dm_op *op, const dm_step *step)
        void (*run_task)(const dm_op *op, const dm_step *step, int task, const dm_streams *upcoming, void *scratch)

    ctypedef struct dm_pool:
        pass

    const dm_isa *dm_supported_isa(int rank)
    void dm_pack(const dm_weight *weight, int lanes, const char *rows, int first, int count)
    void dm_pack_grid(dm_grid *grid, dm_type type, const uint8_t *ranks)
    size_t dm_stream_bytes(const dm_weight *weight, int lanes)
    int dm_delta_node_floats(int key_dim, int value_dim)
    int dm_value_dim(int head_dim)
    size_t dm_head_page_bytes(int head_dim, int element_bytes)
    int dm_make_plan(dm_plan *plan, const dm_batch *batch, const dm_attention *shape, int threads)
    void dm_free_plan(dm_plan *plan)
    dm_pool *dm_new_pool(int threads)
    void dm_free_pool(dm_pool *pool)
    void dm_limit_threads(int threads)
    int dm_run(dm_pool *pool, const dm_isa *isa, const dm_op *ops, int op_count, const dm_step *step)


cdef extern from "kernels/numa.h" nogil:
    bint dm_interleave(void *start, size_t size_bytes, const int *nodes, int count)
