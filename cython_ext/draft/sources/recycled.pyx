# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Token recycling: the model's own top tokens after a token or a pair, kept from the logits of verified nodes.

A cursor holds the last two tokens: the last as its state, and the one before as its length.

The eight best tokens of each row are averaged into a table, under the node's last token and under its last two. This
lets the drafter guess words that it has seen in no text. The table takes up to 21 MB for all scopes together. A scope
reads only its own entries, though another scope's may replace them. Only `blend` uses the table, and `draftmesh replay`
cannot, since a log has no logits. The worker does not update it while the load is so high that only nodes with a score
above 0.5 are worth verifying.
"""

cimport cython
from libc.math cimport INFINITY, expf, isfinite
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free, realloc

from draftmesh.cython_ext.draft.sources.base cimport RECYCLED, Level
from draftmesh.cython_ext.draft.tables cimport new_table

from hashlib import blake2b

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) nogil

cdef enum:
    TABLE_BITS = 18
    MEMORY = 16  # In a running average, the newest row has a weight of at least 1 / MEMORY.
    UNIT = 1024  # A level holds integer counts, so each row's probabilities are scaled to this total.
    BLOCK = 64   # Logits that are compared at once.
    LINE = 16    # Logits in a cache line.
    AHEAD = 1024
    NO_TOKEN = -1
    ANY_TOKEN = -2


cdef inline void rank(Guess* guesses, int place, Guess guess) noexcept nogil:
    """Puts `guess` at index `place`, overwriting it, and moves it ahead of all guesses with a smaller share."""
    while place and guesses[place - 1].share < guess.share:
        guesses[place] = guesses[place - 1]
        place -= 1
    guesses[place] = guess


cdef inline bint any_above(const float* logits, float bound) noexcept nogil:
    """Whether any of BLOCK logits exceeds `bound`. The loop has no branch and a fixed length, so it vectorizes."""
    cdef int above = 0, i
    for i in range(BLOCK // LINE):
        prefetch(logits + <int>AHEAD + i * LINE)
    for i in range(BLOCK):
        above += logits[i] > bound
    return above


cdef bint top_guesses(const float* logits, Py_ssize_t size, Guess* guesses) noexcept nogil:
    """Writes the LISTED best tokens and their softmax to `guesses`. Returns False if the best logit is not finite."""
    cdef Py_ssize_t block, i
    cdef float best, total = 0
    for i in range(LISTED):
        guesses[i] = Guess(NO_TOKEN, -INFINITY)
    for block in range((size + BLOCK - 1) // BLOCK):
        if (block + 1) * BLOCK > size or any_above(logits + block * BLOCK, guesses[LISTED - 1].share):
            for i in range(block * BLOCK, min(size, (block + 1) * BLOCK)):
                if logits[i] > guesses[LISTED - 1].share:
                    rank(guesses, LISTED - 1, Guess(i, logits[i]))
    best = guesses[0].share
    for i in range(LISTED):
        guesses[i].share = expf(guesses[i].share - best)
        total += guesses[i].share
    for i in range(LISTED):
        guesses[i].share /= total
    return isfinite(best)


@cython.final
cdef class RecycledTable:
    """One direct-mapped table for all scopes. A new key evicts the entry that was in its slot."""

    def __cinit__(self):
        self.clear()

    def __dealloc__(self):
        free(self._entries)

    def clear(self):
        cdef Entry* entries = <Entry*>new_table(1 << TABLE_BITS, sizeof(Entry))
        if entries == NULL:
            raise MemoryError()
        free(self._entries)
        self._entries = entries

    cdef Entry* _entry(self, uint64_t key) noexcept nogil:
        return &self._entries[key >> (64 - TABLE_BITS)]

    cdef void _add(self, uint64_t key, const Guess* guesses) noexcept nogil:
        cdef Entry* entry = self._entry(key)
        cdef Guess guess
        cdef int place, i
        if entry.key != key:
            entry.key, entry.rows = key, 0
        entry.rows = min(entry.rows + 1, <int32_t>MEMORY)
        cdef float part = 1.0 / entry.rows
        for i in range(LISTED):
            entry.guesses[i].share *= 1 - part
        for i in range(LISTED):
            guess, place = Guess(guesses[i].token, guesses[i].share * part), 0
            while place < LISTED - 1 and entry.guesses[place].token != guess.token:
                place += 1
            if entry.guesses[place].token == guess.token:
                guess.share += entry.guesses[place].share
            if guess.share > entry.guesses[place].share:
                rank(entry.guesses, place, guess)


cdef class Recycled(Source):
    """One scope's part of a table."""

    def __cinit__(self, RecycledTable table not None, str scope not None):
        self.kind = RECYCLED
        self._table = table
        self._scope = int.from_bytes(blake2b(scope.encode(errors="surrogatepass"), digest_size=8).digest(), "little")

    def __dealloc__(self):
        free(self._noted)

    cdef uint64_t _key(self, int32_t before, int32_t token) noexcept nogil:
        return (self._scope ^ (<uint64_t><uint32_t>before << 32 | <uint32_t>token)) * <uint64_t>0x9E3779B97F4A7C15ULL

    cdef int reserve(self, int rows) except -1:
        """Makes room to `note` this many rows."""
        self.add_noted()
        if rows > self._room:
            noted = <NotedRow*>realloc(self._noted, rows * sizeof(NotedRow))
            if noted == NULL:
                raise MemoryError()
            self._noted, self._room = noted, rows
        return 0

    cdef void note(self, Cursor context, const float* logits, const int32_t* ids, Py_ssize_t size) noexcept nogil:
        """Notes a row of logits after `context`. `ids` has each logit's token, or is NULL for a whole vocabulary."""
        cdef Guess* guesses = self._noted[self._count].guesses
        cdef int i
        if top_guesses(logits, size, guesses):
            for i in range(LISTED):
                if ids != NULL and guesses[i].token != NO_TOKEN:
                    guesses[i].token = ids[guesses[i].token]
            self._noted[self._count].context = context
            self._count += 1

    cdef void add_noted(self) noexcept nogil:
        """Moves the noted rows into the table.

        That has to wait until the mixture has learned from the step's tokens. They came from these very rows, so the
        table would seem to have foreseen them.
        """
        cdef NotedRow* row
        cdef int i
        for i in range(self._count):
            row = &self._noted[i]
            self._table._add(self._key(row.context.length, row.context.state), row.guesses)
            self._table._add(self._key(ANY_TOKEN, row.context.state), row.guesses)
        self._count = 0

    cdef Cursor root(self) noexcept nogil:
        return Cursor(NO_TOKEN, NO_TOKEN)

    cdef Cursor follow(self, Cursor cursor, int32_t token) noexcept nogil:
        return Cursor(token, cursor.state)

    cdef int levels(self, Cursor cursor, Level* found) noexcept nogil:
        cdef int count = 0, length, i
        cdef uint64_t key
        cdef Entry* entry
        cdef Level* level
        for length in range(2, 0, -1):
            key = self._key(cursor.length if length == 2 else <int32_t>ANY_TOKEN, cursor.state)
            entry, level = self._table._entry(key), &found[count]
            if entry.key == key and entry.rows:
                level.length, level.total, level.listed = length, entry.rows * UNIT, 0
                level.distinct = <int32_t>(0.5 + 1 / entry.guesses[0].share)
                for i in range(LISTED):
                    level.tokens[i] = entry.guesses[i].token
                    level.counts[i] = <int64_t>(entry.guesses[i].share * level.total)
                    level.listed += level.counts[i] > 0
                count += 1
        return count
