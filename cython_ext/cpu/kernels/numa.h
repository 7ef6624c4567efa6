/* Places memory across NUMA nodes. The system calls are made directly, so that the build needs no libnuma. */
#ifndef DRAFTMESH_NUMA_H
#define DRAFTMESH_NUMA_H

#include <stddef.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define DM_MOST_NUMA_NODES 1024 /* the most that Linux can be configured for */

/* Has the untouched pages from `start` dealt in turn to these nodes, and returns whether that worked. A policy that the
 * process was started with, as by numactl, is left in force. */
static inline int dm_interleave(void *start, size_t bytes, const int *nodes, int count) {
#if defined(__linux__)
    enum { DEFAULT_POLICY = 0, INTERLEAVE = 3, WORD_BITS = 8 * sizeof(long) }; /* MPOL_DEFAULT and MPOL_INTERLEAVE */
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) || policy != DEFAULT_POLICY) return 0;
    unsigned long mask[DM_MOST_NUMA_NODES / WORD_BITS] = {0};
    for (int k = 0; k < count; k++)
        if ((unsigned)nodes[k] < DM_MOST_NUMA_NODES) mask[nodes[k] / WORD_BITS] |= 1UL << nodes[k] % WORD_BITS;
    /* Linux reads one bit fewer than it is told to. */
    return syscall(SYS_mbind, start, bytes, (long)INTERLEAVE, mask, DM_MOST_NUMA_NODES + 1UL, 0UL) == 0;
#else
    return 0;
#endif
}

#endif
