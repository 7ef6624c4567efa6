/* The kernels, written once over vectors of LANES floats. Each isa_*.c compiles them for one instruction set. */
#include "program.h"
#include "vector.h"

#include "linear.h"
#include "rows.h"
#include "kv_cache.h"
#include "attention.h"

static int count_tasks(const dm_op *op, const dm_step *step) {
    const dm_plan *plan = &step->plan;
    int rows = row_count(op, step);
    switch (op->kind) {
    case DM_LINEAR: case DM_LINEAR_ADD: case DM_GATED_LINEAR: return row_blocks(op, rows) * op->weight.count;
    case DM_MOVE: return step->batch.moves ? op->attention.kv_heads : 0;
    case DM_ROTATE: return op->attention.kv_heads * dm_ceil_div(rows, ROTATE_ROWS);
    case DM_ATTEND: return plan->part_count ? plan->part_count : plan->block_count;
    case DM_MERGE: return plan->part_count ? plan->block_count : 0;
    default: return rows;
    }
}

static TARGET void run_task(const dm_op *op, const dm_step *step, int task, const char *upcoming) {
    switch (op->kind) {
    case DM_EMBED: embed_row(op, step->batch.tokens[task], task); break;
    case DM_SELECT: select_row(op, step->batch.output_rows[task], task); break;
    case DM_NORM: normalize_row(op, task); break;
    case DM_LINEAR: case DM_LINEAR_ADD: case DM_GATED_LINEAR: linear_task(op, row_count(op, step), task, upcoming); break;
    case DM_MOVE: move_task(&op->attention, &step->batch, task); break;
    case DM_ROTATE: rotate_task(op, &step->batch, task); break;
    case DM_ATTEND: attend_task(op, step, task); break;
    case DM_MERGE: merge_task(op, step, task); break;
    }
}

const dm_isa ISA = {ISA_NAME, LANES, count_tasks, run_task};
