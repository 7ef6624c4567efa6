cimport cython
from libc.stdint cimport int32_t, int64_t

# A state is either a position in the text (0 and up), or the bitwise complement of a clone's index (-1 and down).
cdef enum:
    ROOT = -1       # The root state, which is clone 0.
    NOWHERE = 0     # The target of a missing edge. Position 0 holds a separator, so no edge leads to it.
    SEPARATOR = -1  # The token before and after every document.
    INLINE = 2      # The most edges that a clone stores in its own struct.
    LINEAR = 8      # The most edges that are searched one by one. A clone with more is "wide", and hashes them.

cdef struct Position:
    int32_t token
    int32_t link

cdef struct Edge:
    int32_t token
    int32_t target

cdef struct Block:
    int32_t offset
    int32_t capacity

cdef union Edges:
    Edge held[INLINE]
    Block block

cdef struct Clone:
    int32_t length
    int32_t link
    int32_t degree
    Edges edges
    # The state's number of occurrences, and the position of the last. The code that owns the automaton keeps both up to
    # date, and a new clone inherits them.
    int32_t count
    int32_t last

cdef struct Leader:
    int32_t token
    int32_t count


@cython.final
cdef class Automaton:
    cdef Position* positions
    cdef Clone* clones
    cdef Edge* pool
    cdef Py_ssize_t position_count, clone_count, pool_used
    cdef Py_ssize_t position_room, clone_room, pool_room
    cdef int32_t free_blocks[32]

    cdef int separate(self) except -1 nogil
    cdef int append(self, int32_t token) except -1 nogil
    cdef int32_t target(self, int32_t state, int32_t token) noexcept nogil
    cdef int32_t link(self, int32_t state) noexcept nogil
    cdef int32_t count(self, int32_t state) noexcept nogil
    cdef int64_t rank(self, int32_t state) noexcept nogil
    cdef Edge* slots(self, Clone* clone, int32_t* size) noexcept nogil
    cdef int best_edges(self, Clone* clone, Edge* best) noexcept nogil
    cdef Leader* leaders(self, Clone* clone) noexcept nogil
    cdef void drop_positions(self) noexcept nogil

    cdef int _push(self, int32_t token) except -1 nogil
    cdef Edge* _block(self, Block block) noexcept nogil
    cdef Edge* _find(self, Clone* clone, int32_t token) noexcept nogil
    cdef int _allocate(self, int32_t capacity, Block* block) except -1 nogil
    cdef int _grow(self, Clone* clone, int32_t capacity) except -1 nogil
    cdef int _add_edge(self, Clone* clone, Edge edge) except -1 nogil
    cdef int32_t _split(self, int32_t state, int32_t length) except 0 nogil
