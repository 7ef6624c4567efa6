# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The text that a request expects its output to resemble, and the output's place in it.

A cursor's state is the position of the token that should come next, and its length is the evidence for that place, in
matching tokens. Length 0 means that the output has diverged; the state is then where it is likely to rejoin.

The output is assumed to start where the prediction starts. After a token that departs from it, the drafter takes the
place in the prediction that has the most evidence: one point for each matching token before it, less one point for each
fourfold distance from where the last good run ended. A jump back counts as four times as far. So the place is kept
among lines that repeat, and is found again after an insertion, a deletion, a substitution or a preamble. While there is
no good place, the draft guesses that the output resumes where it left.
"""

from libc.math cimport log2
from libc.stdint cimport INT32_MAX
from libc.stdlib cimport free, malloc, qsort

from draftmesh.cython_ext.draft.sources.base cimport MAX_MATCH, PREDICTION, Level, checked_tokens

from draftmesh.errors import DraftmeshError

cdef enum:
    NEAR = 2         # The bonus for being at the expected position, in matching tokens.
    TRUSTED = 6      # A position with at least this much evidence becomes the anchor.
    BACKWARD = 4     # A jump back counts as this many times as far.
    SEARCHED = 128   # How many occurrences of a token are tried on each side of the anchor.
    RESUMPTIONS = 3  # After a divergence, the output is guessed to rejoin at one of this many next positions.


cdef int ascending(const void* left, const void* right) noexcept nogil:
    cdef int64_t difference = (<const int64_t*>left)[0] - (<const int64_t*>right)[0]
    return (difference > 0) - (difference < 0)


cdef class Prediction(Source):
    def __cinit__(self, const int32_t[::1] tokens not None):
        cdef const int32_t* ids = checked_tokens(tokens)
        cdef int32_t i
        if tokens.shape[0] > INT32_MAX - RESUMPTIONS:
            raise DraftmeshError(f"A prediction of {tokens.shape[0]:,} tokens is too long.")
        self.kind = PREDICTION
        self.end = Cursor(0, NEAR)
        self._size = tokens.shape[0]
        self._tokens = <int32_t*>malloc((self._size + 1) * sizeof(int32_t))
        self._places = <int64_t*>malloc((self._size + 1) * sizeof(int64_t))
        if self._tokens == NULL or self._places == NULL:
            raise MemoryError()
        with nogil:
            for i in range(self._size):
                self._tokens[i] = ids[i]
                self._places[i] = <int64_t>ids[i] << 32 | i + 1
            qsort(self._places, self._size, sizeof(int64_t), ascending)

    def __dealloc__(self):
        free(self._tokens)
        free(self._places)

    cdef void append(self, int32_t token) noexcept nogil:
        """Takes the output's next token, and updates the output's position in the prediction."""
        self._recent[self._emitted % COMPARED] = token
        self._emitted += 1
        if self.end.length < COMPARED or not self.step(&self.end, token):
            self.end = self._realign(token)
        if self.end.length >= TRUSTED:
            self._anchor, self._anchored_at = self.end.state, self._emitted

    cdef Cursor _realign(self, int32_t token) noexcept nogil:
        """Returns the cursor after the occurrence of `token` in the prediction that has the most evidence.

        Each fourfold increase in the distance from the anchor costs as much as one matching token.
        """
        cdef int64_t key = <int64_t>token << 32, distance
        cdef Py_ssize_t middle = self._first_place(key | self._anchor + 1), i
        cdef Cursor best = Cursor(self._anchor, 0)
        cdef double evidence, most = 1
        cdef int32_t position
        for i in range(max(0, middle - <int>SEARCHED), min(self._size, middle + <int>SEARCHED)):
            if self._places[i] >> 32 == token:
                position = <int32_t>self._places[i]
                distance = position - self._anchor - 1
                if distance < 0:
                    distance *= -<int>BACKWARD
                evidence = self._matched(position) + <int>NEAR - log2(1 + distance) / 2
                if evidence >= most:
                    best, most = Cursor(position, <int32_t>evidence), evidence
        return best

    cdef int32_t _matched(self, int32_t position) noexcept nogil:
        cdef int32_t count = 0, limit = min(self._emitted, position, <int32_t>COMPARED)
        while count < limit:
            if self._tokens[position - 1 - count] != self._recent[(self._emitted - 1 - count) % COMPARED]:
                break
            count += 1
        return count

    cdef Py_ssize_t _first_place(self, int64_t key) noexcept nogil:
        cdef Py_ssize_t low = 0, high = self._size, middle
        while low < high:
            middle = (low + high) // 2
            if self._places[middle] < key:
                low = middle + 1
            else:
                high = middle
        return low

    cdef Cursor seek(self, const int32_t* context, Py_ssize_t size) noexcept nogil:
        return self.end

    cdef bint step(self, Cursor* cursor, int32_t token) noexcept nogil:
        cdef int32_t position
        for position in range(cursor.state, min(self._size, cursor.state + (1 if cursor.length else RESUMPTIONS))):
            if self._tokens[position] == token:
                cursor[0] = Cursor(position + 1, min((cursor.length or <int32_t>NEAR) + 1, <int32_t>MAX_MATCH))
                return True
        return False

    cdef void shorten(self, Cursor* cursor) noexcept nogil:
        cursor[0] = Cursor(cursor.state if cursor.length >= TRUSTED else self._anchor, 0)

    cdef int levels(self, Cursor cursor, Level* found) noexcept nogil:
        if cursor.length < TRUSTED:
            return Source.levels(self, cursor, found)
        found.length = cursor.length
        return self.describe(cursor, found)

    cdef bint describe(self, Cursor cursor, Level* level) noexcept nogil:
        cdef int guesses = 1 if cursor.length else <int>RESUMPTIONS, i
        level.distinct = guesses
        level.listed = min(guesses, self._size - cursor.state)
        for i in range(level.listed):
            level.tokens[i] = self._tokens[cursor.state + i]
            level.counts[i] = 1 << (guesses - 1 - i)
        # The longer the output has diverged, the less likely it is to rejoin now.
        level.total = 1 if cursor.length else (1 << guesses) + self._emitted - self._anchored_at
        return level.listed > 0
