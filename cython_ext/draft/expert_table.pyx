# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: extra_compile_args = -O3
"""Predicts which experts of a mixture-of-experts model a pass will read. A row's token says most about its experts."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from draftmesh.cython_ext.draft.tables cimport new_table

cdef enum:
    TABLE_BYTES = 16 << 20
    SURE = 255  # Chances are stored in a byte.
    MEMORY = 4  # In a running average, the newest row has a weight of at least 1 / MEMORY.

cdef float USUAL_RATE = 0.01

cdef struct Entry:
    uint64_t key
    int32_t rows  # How many rows are averaged here; 0 in an empty entry.


@cython.final
cdef class ExpertTable:
    """One direct-mapped table for all scopes, of how often a token chose each expert. A scope reads its own entries."""

    cdef Py_ssize_t _width, _size
    cdef Entry* _entries
    cdef uint8_t* _chances  # [entry, expert]
    cdef float* _usual      # [expert]: the chances for a token that the table lacks
    cdef float* _unread     # [expert]: the chance that no row added since `start` chooses it

    def __cinit__(self, const float[::1] usual not None):
        cdef Py_ssize_t i
        self._width = usual.shape[0]
        self._size = max(1, <Py_ssize_t>TABLE_BYTES // max(64, self._width))
        self._entries = <Entry*>calloc(self._size, sizeof(Entry))
        self._chances = <uint8_t*>new_table(self._size, self._width)
        self._usual = <float*>calloc(2 * self._width, sizeof(float))
        if not (self._entries and self._chances and self._usual):
            raise MemoryError()
        self._unread = self._usual + self._width
        for i in range(self._width):
            self._usual[i] = usual[i]

    def __dealloc__(self):
        free(self._entries)
        free(self._chances)
        free(self._usual)

    def learn(self, int64_t scope, const int32_t[::1] tokens not None, const uint8_t[::1] chosen not None, int first):
        if first < 0 or (first + tokens.shape[0]) * self._width > chosen.shape[0]:
            raise ValueError("Each token needs a row with a mark for each expert.")
        cdef Py_ssize_t width = self._width, row, place, i
        cdef uint64_t key
        cdef uint8_t* chances
        cdef const uint8_t* marks
        cdef float* usual = self._usual
        cdef float part, rate = USUAL_RATE
        for row in range(tokens.shape[0]):
            key = key_of(scope, tokens[row])
            place = (key >> 32) * self._size >> 32
            if self._entries[place].key != key:
                self._entries[place] = Entry(key, 0)
            self._entries[place].rows = min(self._entries[place].rows + 1, <int32_t>MEMORY)
            part = 1.0 / self._entries[place].rows
            chances = self._chances + place * width
            marks = &chosen[(first + row) * width]
            for i in range(width):
                chances[i] = <uint8_t>(chances[i] + part * (<int>SURE * marks[i] - chances[i]))
            for i in range(width):
                usual[i] += rate * (marks[i] - usual[i])

    def count(self, const uint8_t[::1] chosen not None):
        cdef Py_ssize_t read = 0, row, i
        cdef uint8_t mark
        for i in range(self._width):
            mark = 0
            for row in range(chosen.shape[0] // self._width):
                mark |= chosen[row * self._width + i]
            read += mark
        return read

    def start(self):
        cdef Py_ssize_t i
        for i in range(self._width):
            self._unread[i] = 1

    def add(self, int64_t scope, int32_t token):
        cdef uint64_t key = key_of(scope, token)
        cdef Py_ssize_t place = (key >> 32) * self._size >> 32, i
        cdef const uint8_t* chances = self._chances + place * self._width
        cdef const float* usual = self._usual
        cdef float* unread = self._unread
        # The context matters too, so the usual chances count as half a row more.
        cdef float rows = self._entries[place].rows if self._entries[place].key == key else 0
        cdef float own = rows / (rows + 0.5) / SURE, common = 0.5 / (rows + 0.5), read
        cdef int32_t added = 0  # In 1024ths, because a sum of integers vectorizes.
        for i in range(self._width):
            read = unread[i] * (own * chances[i] + common * usual[i])
            unread[i] -= read
            added += <int32_t>(1024 * read + <float>0.5)
        return added / 1024.0


cdef inline uint64_t key_of(int64_t scope, int32_t token) noexcept:
    return (<uint64_t>scope ^ <uint32_t>token) * <uint64_t>0x9E3779B97F4A7C15ULL
