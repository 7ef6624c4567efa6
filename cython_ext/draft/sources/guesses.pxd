from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.sources.base cimport LISTED, Source

cdef enum:
    GUESS_NODES = 256

cdef struct GuessNode:
    int32_t parent
    int32_t token
    int32_t listed  # The number of entries in `tokens`, or 0 if the model was not run at this node.
    int32_t tokens[LISTED]
    float logits[LISTED]


cdef class Guesses(Source):
    cdef GuessNode _nodes[GUESS_NODES]
    cdef int _size

    cdef void clear(self) noexcept nogil
    cdef int add(self, list path, list tokens, list logits) except -1
