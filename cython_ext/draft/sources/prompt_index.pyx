# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""An online suffix automaton over one request's text, with counts that are up to date after every token.

Counting every suffix would be quadratic on a run of one token. Cursors match at most MAX_MATCH tokens, so only
states that hold a string of up to MAX_MATCH + 1 tokens are counted, and those exactly.
"""

from libc.stdint cimport int64_t

from draftmesh.cython_ext.draft.automaton cimport LINEAR, NOWHERE, ROOT, Edge
from draftmesh.cython_ext.draft.sources.base cimport (
    LISTED, MAX_MATCH, PROMPT, Follower, Followers, Level, checked_tokens, offer
)


cdef void promote(Leader* leaders, Leader risen) noexcept nogil:
    """Reorders a full list of leaders after one token's count has grown.

    That token is the most recent, so it goes before those with an equal count.
    """
    cdef int place = 0
    if risen.count < leaders[LISTED - 1].count:
        return
    while place < LISTED - 1 and leaders[place].token != risen.token:
        place += 1
    while place and leaders[place - 1].count <= risen.count:
        leaders[place] = leaders[place - 1]
        place -= 1
    leaders[place] = risen


cdef class PromptIndex(Source):
    """An index of a request's prompt and its output so far."""

    def __cinit__(self):
        self.kind = PROMPT
        self._automaton = Automaton()
        self.end = self.root()

    def extend(self, const int32_t[::1] tokens not None):
        cdef const int32_t* ids = checked_tokens(tokens)
        cdef Py_ssize_t i
        with nogil:
            for i in range(tokens.shape[0]):
                self.append(ids[i])

    cdef int append(self, int32_t token) except -1 nogil:
        self._automaton.append(token)
        cdef Clone* clones = self._automaton.clones
        cdef int32_t before = self._holder(self.end.state, self.end.length)
        cdef int32_t state = self._automaton.target(before, token)
        cdef Leader* leaders
        self.end.state = before
        self.step(&self.end, token)

        while True:
            if state < 0:
                clones[~state].count += 1
                clones[~state].last = self._automaton.position_count - 1
            if state == ROOT:
                break
            state = self._automaton.link(state)

        state = before
        while True:
            if state < 0 and clones[~state].degree > LINEAR:
                leaders = self._automaton.leaders(&clones[~state])
                if leaders[0].count:
                    promote(leaders, Leader(token, self._automaton.count(self._automaton.target(state, token))))
            if state == ROOT:
                return 0
            state = self._automaton.link(state)

    cdef int32_t _holder(self, int32_t state, int32_t length) noexcept nogil:
        """Returns whichever of `state` and its suffix link holds the suffix that has `length` tokens."""
        cdef int32_t link = self._automaton.link(state)
        return link if self._automaton.clones[~link].length >= length else state

    cdef int _rank(self, Clone* clone, Leader* leaders) noexcept nogil:
        cdef Edge best[LISTED]
        cdef int listed = self._automaton.best_edges(clone, best), i
        for i in range(listed):
            leaders[i] = Leader(best[i].token, self._automaton.count(best[i].target))
        return listed

    cdef Cursor root(self) noexcept nogil:
        return Cursor(ROOT, 0)

    cdef bint step(self, Cursor* cursor, int32_t token) noexcept nogil:
        cdef int32_t target = self._automaton.target(cursor.state, token)
        if target == NOWHERE:
            return False
        if cursor.length < MAX_MATCH:
            cursor[0] = Cursor(target, cursor.length + 1)
        else:
            cursor.state = self._holder(target, MAX_MATCH)
        return True

    cdef void shorten(self, Cursor* cursor) noexcept nogil:
        cursor.state = self._automaton.link(cursor.state)
        cursor.length = self._automaton.clones[~cursor.state].length

    cdef bint describe(self, Cursor cursor, Level* level) noexcept nogil:
        cdef int32_t newest = self._automaton.position_count - 1
        if cursor.state == newest:
            return False
        if cursor.state >= 0:
            level.tokens[0] = self._automaton.positions[cursor.state + 1].token
            level.counts[0] = level.total = level.distinct = level.listed = 1
            return True

        cdef Clone* clone = &self._automaton.clones[~cursor.state]
        cdef Leader ranked[LISTED]
        cdef Leader* leaders = ranked
        cdef int i
        if clone.degree > LINEAR:
            # A wide state's next tokens are ranked only once. After that, `append` keeps them in order.
            leaders = self._automaton.leaders(clone)
            level.listed = LISTED if leaders[0].count else self._rank(clone, leaders)
        else:
            level.listed = self._rank(clone, leaders)
        for i in range(level.listed):
            level.tokens[i] = leaders[i].token
            level.counts[i] = leaders[i].count
        level.distinct = clone.degree
        level.total = clone.count - (clone.last == newest)  # Nothing follows the occurrence at the end yet.
        return level.listed > 0

    cdef void list_followers(self, Cursor cursor, Followers* followers) noexcept nogil:
        if cursor.state >= 0:
            Source.list_followers(self, cursor, followers)
            return
        cdef int32_t size, i
        cdef int64_t rank
        cdef Edge* edges = self._automaton.slots(&self._automaton.clones[~cursor.state], &size)
        for i in range(size):
            if edges[i].target != NOWHERE:
                rank = self._automaton.rank(edges[i].target)
                offer(followers, Follower(edges[i].token, <int32_t>rank, rank >> 32))
