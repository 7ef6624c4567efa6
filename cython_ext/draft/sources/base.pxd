from libc.stdint cimport int32_t, int64_t

cdef enum:
    MAX_MATCH = 256  # The longest match that a cursor follows. It bounds every walk along suffix links.
    LEVELS = 3       # Matches that one source reports for a context.
    LISTED = 8       # Continuations listed for one match.
    MAX_FOLLOWERS = 255

cdef enum:  # In the order of `source_names.SOURCES`.
    PROMPT
    HISTORY
    CORPUS
    PREDICTION
    RECYCLED
    GRAMMAR  # The worker drafts these itself.
    DRAFT_MODEL
    MTP
    KINDS

cdef struct Cursor:
    int32_t state
    int32_t length

cdef struct Level:
    int32_t length
    int32_t distinct
    int32_t listed
    int64_t total
    int32_t tokens[LISTED]  # Most frequent first; of equals, the most recent.
    int64_t counts[LISTED]

cdef struct Follower:
    int32_t token
    int32_t last  # Higher for a later occurrence.
    int64_t count

cdef struct Followers:  # The best `limit` continuations of a match: the most recent, or the most frequent.
    int size
    int limit
    bint by_recency
    Follower best[MAX_FOLLOWERS]


cdef class Source:
    cdef int kind

    # What each index implements.
    cdef Cursor root(self) noexcept nogil
    cdef bint step(self, Cursor* cursor, int32_t token) noexcept nogil
    cdef void shorten(self, Cursor* cursor) noexcept nogil
    cdef bint describe(self, Cursor cursor, Level* level) noexcept nogil
    cdef void list_followers(self, Cursor cursor, Followers* followers) noexcept nogil

    # What policies call.
    cdef Cursor follow(self, Cursor cursor, int32_t token) noexcept nogil
    cdef Cursor seek(self, const int32_t* context, Py_ssize_t size) noexcept nogil
    cdef int levels(self, Cursor cursor, Level* found) noexcept nogil


cdef void offer(Followers* followers, Follower follower) noexcept nogil
cdef const int32_t* checked_tokens(const int32_t[::1] tokens, int64_t vocab_size=*) except? NULL
