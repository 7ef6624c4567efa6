/* The kernels, written once over vectors of LANES floats. Each isa_*.c compiles them for one instruction set, and defines:
 *
 *   TILE_ROWS, INTEGER_TILE_ROWS  rows whose sums fit the registers
 *   VECTOR_FMA, VECTOR_MAX
 *   LOAD_HALVES, STORE_HALVES     LANES floats from and to float16
 *   SHUFFLE_BYTES                 picks bytes by index, within each 16
 *   DOT_BYTES                     adds to each int32 lane the products of its four codes with one quad of activations,
 *                                 or else MULTIPLY_BYTES and MULTIPLY_SHORTS, which add neighbouring products
 *   DOT_TAKES_UNSIGNED            whether those read the codes as unsigned
 */
#include "program.h"
#include "vector.h"

#include "unpack.h"
#include "quantize.h"
#include "linear.h"
#include "rows.h"
#include "kv_cache.h"
#include "attention.h"

static TARGET int count_tasks(const dm_op *op, const dm_step *step) {
    const dm_plan *plan = &step->plan;
    int rows = row_count(op, step);
    switch (op->kind) {
    case DM_QUANTIZE: return dm_ceil_div(rows, INTEGER_TILE_ROWS) * quantize_chunks(op);
    case DM_LINEAR: case DM_LINEAR_ADD: case DM_LINEAR_GATED: return row_blocks(op, rows) * op->weight.count;
    case DM_MOVE: return step->batch.moves ? op->attention.kv_heads : 0;
    case DM_ROTATE: return op->attention.kv_heads * dm_ceil_div(rows, ROTATE_ROWS);
    case DM_ATTEND: return plan->part_count ? plan->part_count : plan->block_count;
    case DM_MERGE: return plan->part_count ? plan->block_count : 0;
    default: return rows;
    }
}

static TARGET void run_task(const dm_op *op, const dm_step *step, int task, const dm_streams *upcoming) {
    switch (op->kind) {
    case DM_EMBED: embed_row(op, step->batch.tokens[task], task); break;
    case DM_SELECT: select_row(op, step->batch.output_rows[task], task); break;
    case DM_NORM: normalize_row(op, task); break;
    case DM_QUANTIZE: quantize_task(op, row_count(op, step), task); break;
    case DM_LINEAR: case DM_LINEAR_ADD: case DM_LINEAR_GATED: linear_task(op, row_count(op, step), task, upcoming); break;
    case DM_MOVE: move_task(&op->attention, &step->batch, task); break;
    case DM_ROTATE: rotate_task(op, &step->batch, task); break;
    case DM_ATTEND: attend_task(op, step, task); break;
    case DM_MERGE: merge_task(op, step, task); break;
    }
}

const dm_isa ISA = {ISA_NAME, LANES, count_tasks, run_task};
