/* The kernels, written once over vectors of LANES floats. Each isa_*.c compiles them for one instruction set, and defines:
 *
 *   TILE_ROWS, INTEGER_TILE_ROWS  rows whose sums fit the registers
 *   SHARING_TILE_ROWS(parts)      the same for weights that are unpacked into memory, which LEAST_SHARING_ROWS rows repay
 *   VECTOR_FMA, VECTOR_MAX
 *   LOAD_HALVES                   LANES floats from float16
 *   SHUFFLE_BYTES                 picks bytes by index, within each 16
 *   SHUFFLE_SHORTS                optional: picks int16 by index from four vectors in memory. With it come
 *   CHOOSE_SHORTS, SELECT_BITS    which take each int16, or each bit, from one of two vectors
 *   DOT_BYTES                     adds to each int32 lane the products of its four codes with one quad of activations,
 *                                 or else MULTIPLY_BYTES and MULTIPLY_SHORTS, which add neighbouring products
 *   DOT_TAKES_UNSIGNED            whether those read the codes as unsigned
 *
 * Some also define:
 *
 *   DOT_LANES, DOT_PAIRED         DOT_BYTES for two vectors, and for the sums that quantize.h calls pairing
 *   INTEGER_MAX                   the greater int32 in each lane
 *   HAS_SPARE_ADDERS              whether pairing pays on this processor
 *   DOT_SQUARE                    adds the products of two rows and two columns, eight bytes deep
 */
#include "program.h"
#include "vector.h"

#include "activations.h"
#include "unpack.h"
#include "quantize.h"
#include "linear.h"
#include "rows.h"
#include "kv_cache.h"
#include "attention.h"
#include "experts.h"
#include "convolution.h"
#include "gated_delta.h"

static inline int is_per_expert(const dm_op *op) { return op->routing.experts && op->kind < DM_CHOOSE; }

static TARGET int count_tasks(const dm_op *op, const dm_step *step) {
    const dm_plan *plan = &step->plans[op->attention.plan];
    const dm_batch *batch = &step->batch;
    int rows = row_count(op, step);
    if (is_per_expert(op)) return expert_slots(op, rows) * tasks_per_slot(op, rows);
    switch (op->kind) {
    case DM_ROUTE: return 1;
    case DM_QUANTIZE: return quantize_tasks(op, rows);
    case DM_LINEAR: case DM_LINEAR_ADD: case DM_LINEAR_GATED: return row_blocks(op, rows) * op->weight.count;
    case DM_MOVE: return plan->batch.moves && !op->attention.reads_only ? op->attention.kv_heads : 0;
    case DM_ROTATE: return op->attention.kv_heads * dm_ceil_div(rows, ROTATE_ROWS);
    case DM_ATTEND: return plan->attend_count;
    case DM_MERGE: return plan->merge_count;
    case DM_REPLAY_CONVOLUTION: return batch->state_move_count ? channel_chunks(op) : 0;
    case DM_CONVOLVE: return batch->sequences * channel_chunks(op);
    case DM_REPLAY_DELTA: return batch->state_move_count ? op->recurrence.value_heads : 0;
    case DM_DELTA: return batch->sequences * op->recurrence.value_heads;
    default: return rows;
    }
}

static TARGET void run_task(const dm_op *op, const dm_step *step, int task, const dm_streams *upcoming, void *scratch) {
    if (is_per_expert(op)) {
        expert_task(op, row_count(op, step), task);
        return;
    }
    const dm_plan *plan = &step->plans[op->attention.plan];
    switch (op->kind) {
    case DM_EMBED: embed_row(op, step->batch.tokens[task], task); break;
    case DM_SELECT: select_row(op, step->batch.output_rows[task], task); break;
    case DM_NORM: case DM_NORM_ADD: normalize_row(op, task); break;
    case DM_LAYER_NORM: layer_norm_row(op, task); break;
    case DM_ADD_LOOKUP: add_lookup_row(op, task); break;
    case DM_MEAN: mean_of_sequence(op, &step->batch, task); break;
    case DM_GATE: gate_row(op, task); break;
    case DM_QUANTIZE: quantize_task(op, row_count(op, step), task); break;
    case DM_LINEAR: case DM_LINEAR_ADD: case DM_LINEAR_GATED: linear_task(op, row_count(op, step), task, upcoming); break;
    case DM_MOVE: move_task(&op->attention, &plan->batch, task); break;
    case DM_ROTATE: rotate_task(op, &plan->batch, task); break;
    case DM_ATTEND: attend_task(op, plan, task, scratch); break;
    case DM_MERGE: merge_task(op, plan, task, scratch); break;
    case DM_REPLAY_CONVOLUTION: replay_convolution(op, &step->batch, task); break;
    case DM_CONVOLVE: convolve_task(op, &step->batch, task); break;
    case DM_REPLAY_DELTA: replay_delta(op, &step->batch, task); break;
    case DM_DELTA: delta_task(op, &step->batch, task, scratch); break;
    case DM_CHOOSE: choose_row(op, task); break;
    case DM_ROUTE: route_task(op, row_count(op, step)); break;
    case DM_DISPATCH: dispatch_row(op, task); break;
    case DM_COMBINE: case DM_COMBINE_ADD: combine_row(op, task); break;
    }
}

const dm_isa ISA = {ISA_NAME, LANES, count_tasks, run_task};
