from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.automaton cimport Automaton, Clone, Leader
from draftmesh.cython_ext.draft.sources.base cimport Cursor, Source


cdef class PromptIndex(Source):
    cdef Automaton _automaton
    cdef Cursor end  # The cursor on the last tokens of the indexed text itself.

    cdef int append(self, int32_t token) except -1 nogil
    cdef int32_t _holder(self, int32_t state, int32_t length) noexcept nogil
    cdef int _rank(self, Clone* clone, Leader* leaders) noexcept nogil
