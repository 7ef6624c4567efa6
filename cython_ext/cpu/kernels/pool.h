/* The threads that run programs. */
#ifndef DRAFTMESH_POOL_H
#define DRAFTMESH_POOL_H

#include "program.h"

typedef struct dm_pool dm_pool;
dm_pool *dm_new_pool(int threads);
void dm_free_pool(dm_pool *pool);

/* Returns 0, or -1 if memory ran out. */
int dm_run(dm_pool *pool, const dm_isa *isa, const dm_op *ops, int op_count, const dm_step *step);

#endif
