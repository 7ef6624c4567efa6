cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <stdlib.h>
    #ifdef __linux__
    #include <sys/mman.h>
    #endif

    /* calloc for a table that is read at random places. In small pages, nearly every entry that a step touches would
     * cost a page fault for thousands of steps. */
    static inline void *dm_new_table(size_t count, size_t size) {
        void *table = calloc(count, size);
    #ifdef MADV_HUGEPAGE
        const uintptr_t huge = 2 << 20;
        uintptr_t first = ((uintptr_t)table + huge - 1) & -huge, end = ((uintptr_t)table + count * size) & -huge;
        if (table && first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
    #endif
        return table;
    }
    """
    void* new_table "dm_new_table"(size_t count, size_t size)
