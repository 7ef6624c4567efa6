# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""What a draft policy sees of an index: a cursor on a suffix of the context, and the tokens that followed it."""

from draftmesh.errors import DraftmeshError


cdef class Source:
    """An index of text to draft from."""

    cdef Cursor root(self) noexcept nogil:
        """The cursor on the empty match."""
        return Cursor(0, 0)

    cdef bint step(self, Cursor* cursor, int32_t token) noexcept nogil:
        """Extends the match by `token` if the index holds the longer string, and returns whether it did."""
        return False

    cdef void shorten(self, Cursor* cursor) noexcept nogil:
        """Moves the cursor of a non-empty match to the match's longest suffix that occurs more often."""
        cursor.length = 0

    cdef bint describe(self, Cursor cursor, Level* level) noexcept nogil:
        """Fills in all of `level` but its length. Returns False if no token follows the match."""
        return False

    cdef void list_followers(self, Cursor cursor, Followers* followers) noexcept nogil:
        """Passes every token that follows the match to `offer`. This default suits a match that has only one."""
        cdef Level level
        if self.describe(cursor, &level):
            offer(followers, Follower(level.tokens[0], 0, 1))

    cdef Cursor follow(self, Cursor cursor, int32_t token) noexcept nogil:
        """Returns the cursor on the longest match after `token` is appended to the context."""
        while not self.step(&cursor, token) and cursor.length:
            self.shorten(&cursor)
        return cursor

    cdef Cursor seek(self, const int32_t* context, Py_ssize_t size) noexcept nogil:
        cdef Cursor cursor = self.root()
        cdef Py_ssize_t i
        for i in range(max(0, size - <Py_ssize_t>MAX_MATCH), size):
            cursor = self.follow(cursor, context[i])
        return cursor

    cdef int levels(self, Cursor cursor, Level* found) noexcept nogil:
        """Describes up to LEVELS matches that have a continuation, longest first, and returns how many."""
        cdef int count = 0
        while True:
            if self.describe(cursor, &found[count]):
                found[count].length = cursor.length
                count += 1
            if count == LEVELS or cursor.length == 0:
                return count
            self.shorten(&cursor)

    def matches(self, const int32_t[::1] context not None):
        """Returns the longest suffixes of `context` that the index can continue.

        Each is (length, occurrences, distinct next tokens, the most frequent as [(token, count), ...]).
        """
        cdef Level found[LEVELS]
        cdef Level level
        cdef int count = self.levels(self.seek(checked_tokens(context), context.shape[0]), found)
        described = []
        for level in found[:count]:
            listed = [(level.tokens[i], level.counts[i]) for i in range(level.listed)]
            described.append((level.length, level.total, level.distinct, listed))
        return described


cdef inline bint precedes(Follower one, Follower other, bint by_recency) noexcept nogil:
    return one.last > other.last if by_recency or one.count == other.count else one.count > other.count


cdef void offer(Followers* followers, Follower follower) noexcept nogil:
    if followers.size < followers.limit:
        followers.size += 1
    elif not precedes(follower, followers.best[followers.size - 1], followers.by_recency):
        return
    cdef int place = followers.size - 1
    while place and precedes(follower, followers.best[place - 1], followers.by_recency):
        followers.best[place] = followers.best[place - 1]
        place -= 1
    followers.best[place] = follower


cdef const int32_t* checked_tokens(const int32_t[::1] tokens, int64_t vocab_size=2 ** 31) except? NULL:
    """Checks that every token id is in range, and returns a pointer to the ids."""
    cdef Py_ssize_t i
    for i in range(tokens.shape[0]):
        if tokens[i] < 0:
            raise DraftmeshError(f"Token id {tokens[i]} is negative.")
        if tokens[i] >= vocab_size:
            raise DraftmeshError(f"Token id {tokens[i]} is outside the vocabulary of {vocab_size} tokens.")
    return &tokens[0]
