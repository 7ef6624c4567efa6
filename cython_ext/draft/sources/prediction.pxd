from libc.stdint cimport int32_t, int64_t

from draftmesh.cython_ext.draft.sources.base cimport Cursor, Source

cdef enum:
    COMPARED = 32  # How many of the output's last tokens are compared with a position in the prediction.


cdef class Prediction(Source):
    cdef int32_t* _tokens
    cdef int64_t* _places  # A sorted index of the tokens: each entry is token << 32 | the position after it.
    cdef int32_t _size
    cdef int32_t _anchor   # The position in the prediction where the last trusted match ended.
    cdef int64_t _emitted, _anchored_at
    cdef int32_t _recent[COMPARED]
    cdef Cursor end

    cdef void append(self, int32_t token) noexcept nogil
    cdef Cursor _realign(self, int32_t token) noexcept nogil
    cdef int32_t _matched(self, int32_t position) noexcept nogil
    cdef Py_ssize_t _first_place(self, int64_t key) noexcept nogil
