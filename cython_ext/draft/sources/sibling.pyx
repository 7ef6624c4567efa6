# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The output of a running request, as the other requests of its scope draft from it."""

from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.sources.base cimport SIBLING, Cursor, Level, Source

cdef enum:
    SOUGHT = 24  # The index grows at every step, so readers find their match again, from this many of their tokens.


cdef class Sibling(PromptIndex):
    def __cinit__(self):
        self.kind = SIBLING

    cdef Cursor seek(self, const int32_t* context, Py_ssize_t size) noexcept nogil:
        cdef Py_ssize_t skipped = max(0, size - <Py_ssize_t>SOUGHT)
        return Source.seek(self, context + skipped, size - skipped)

    cdef int levels(self, Cursor cursor, Level* found) noexcept nogil:
        """Describes only the longest match. One output is too short for its common tokens to say anything."""
        while cursor.length:
            if self.describe(cursor, found):
                found.length = cursor.length
                return 1
            self.shorten(&cursor)
        return 0
