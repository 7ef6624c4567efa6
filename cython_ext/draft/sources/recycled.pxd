cimport cython
from libc.stdint cimport int32_t, uint64_t

from draftmesh.cython_ext.draft.sources.base cimport LISTED, Cursor, Source

cdef struct Guess:
    int32_t token
    float share

cdef struct Entry:
    uint64_t key
    int32_t rows  # How many rows of logits are averaged here; 0 in an empty entry.
    Guess guesses[LISTED]

cdef struct NotedRow:
    Cursor context
    Guess guesses[LISTED]


@cython.final
cdef class RecycledTable:
    cdef Entry* _entries

    cdef Entry* _entry(self, uint64_t key) noexcept nogil
    cdef void _add(self, uint64_t key, const Guess* guesses) noexcept nogil


cdef class Recycled(Source):
    cdef RecycledTable _table
    cdef uint64_t _scope
    cdef NotedRow* _noted
    cdef int _count, _room

    cdef uint64_t _key(self, int32_t before, int32_t token) noexcept nogil
    cdef int reserve(self, int rows) except -1
    cdef void note(self, Cursor context, const float* logits, const int32_t* ids, Py_ssize_t size) noexcept nogil
    cdef void add_noted(self) noexcept nogil
