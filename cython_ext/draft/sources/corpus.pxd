from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.automaton cimport Edge, Position
from draftmesh.cython_ext.draft.sources.base cimport Source

cdef enum:
    MAX_POSITIONS = 1000000000  # Clones have fewer than two edges per position, so every index fits in 31 bits.

cdef struct FrozenClone:
    int32_t length
    int32_t link
    int32_t count
    int32_t last
    int32_t first_edge


cdef class Corpus(Source):
    cdef object _snapshot, _header
    cdef const Position* _positions
    cdef const FrozenClone* _clones
    cdef const Edge* _edges
    cdef int32_t _position_count, _clone_count, _edge_count

    cdef bint _text_is_sound(self, int32_t vocab_size, int32_t documents) noexcept nogil
    cdef bint _clones_are_sound(self) noexcept nogil
    cdef bint _edges_are_sound(self, int32_t vocab_size) noexcept nogil
    cdef int32_t _edges_end(self, int32_t index) noexcept nogil
    cdef int32_t _target(self, int32_t state, int32_t token) noexcept nogil
    cdef int32_t _link(self, int32_t state) noexcept nogil
