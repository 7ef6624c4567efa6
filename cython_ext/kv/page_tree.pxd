cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from draftmesh.cython_ext.kv.block_keys cimport Chain
from draftmesh.cython_ext.kv.capped_table cimport Budget, Table

cdef enum:
    LEVELS = 16  # A level ranks a tier by weight: higher is better, and 0 is "not held".
    PLACES = 32  # A place is a medium and a group: what one store or removal applies to.


cdef union Keys:
    uint64_t one
    uint64_t* many

cdef struct Page:
    uint64_t hash
    uint64_t state  # `state` and `filled` are the hash `Chain` at the page's end.
    Keys keys  # The keys of the blocks that end in this page.
    uint32_t key_count
    uint32_t places  # One bit for each place that holds the page.
    uint32_t parent, child, previous, next  # Page numbers, or 0. Only pages that share a block are linked.
    uint16_t filled
    uint8_t level  # The level of the best place that holds the page.
    uint8_t head_level  # The lowest level among the pages from the start of this page's first block to this page.


@cython.final
cdef class MemoryBudget:
    cdef Budget budget


@cython.final
@cython.no_gc
cdef class PageTree:
    cdef MemoryBudget memory
    cdef Budget* budget
    cdef uint32_t block_size
    cdef bint count_duplicates
    cdef uint8_t place_levels[PLACES]
    cdef Page* pages
    cdef uint32_t room, top, free_page
    cdef size_t held_pages
    cdef bint has_second_sizes  # Whether one hash has named pages of two sizes.
    cdef uint64_t admissions
    cdef Table numbers  # the backend's page hash → page number
    cdef Table copies  # page number and place → the number of stores beyond the first
    # Maps a block key to a mask with a bit for each level at which a chain of pages holds it. The bit is LEVELS higher
    # if the block is inside a page, and not its last.
    cdef Table held
    cdef Table twins[2 * LEVELS]  # For each level: block key → the number of chains beyond the first that hold it.
    cdef dict salts  # page number → salt, for pages that end inside a prompt's first block

    cdef uint32_t find(self, uint64_t hash, uint32_t places) noexcept
    cdef int store(
        self, const uint64_t* hashes, size_t count, const uint32_t* tokens, size_t page_size, int place,
        uint32_t parent, uint64_t root, bytes salt
    ) except -1
    cdef void hold(self, uint32_t number, int place) noexcept
    cdef int remove(self, const uint64_t* hashes, size_t count, int place) except -1
    cdef size_t match(self, const uint64_t* keys, size_t count, const double* weights, double* score) noexcept
    cdef int clear(self) except -1

    cdef uint32_t _create(
        self, uint64_t hash, uint32_t parent, Chain* chain, const uint32_t* tokens, size_t size, bytes salt
    ) except? 0
    cdef int _remove(self, uint32_t number, int place) except -1
    cdef bint _grow(self) noexcept
    cdef int _prune(self, uint32_t number) except -1
    cdef void _refresh(self, uint32_t number) noexcept
    cdef void _move(self, uint64_t key, int old, int new, bint inner) noexcept
    cdef void _free(self) noexcept
