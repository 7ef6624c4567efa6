/* The threads that run programs. A process has one set of helper threads, which all of its programs share. */
#ifndef DRAFTMESH_POOL_H
#define DRAFTMESH_POOL_H

#include "program.h"

/* One program's use of the threads: its caller, and the first `threads` - 1 helpers. */
typedef struct dm_pool dm_pool;

/* Starts the helpers that the process does not have yet. Returns NULL if memory or threads ran out. */
dm_pool *dm_new_pool(int threads);
void dm_free_pool(dm_pool *pool);

/* Returns 0, or -1 if memory ran out. Runs that need helpers take turns. A run on one thread waits for no other. */
int dm_run(dm_pool *pool, const dm_isa *isa, const dm_op *ops, int op_count, const dm_step *step);

/* Holds the process's later runs to this many threads, while its other helpers sleep. Any thread may call it. */
void dm_limit_threads(int threads);

/* Where a thread's own range of an operation's tasks starts. Rounding up gives a lone task to the caller, which is the
 * one thread that is always awake. */
static inline int dm_range_start(int tasks, int threads, int thread) {
    return (int)(((int64_t)tasks * thread + threads - 1) / threads);
}

#endif
