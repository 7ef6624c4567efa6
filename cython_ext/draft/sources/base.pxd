from libc.stdint cimport int32_t, int64_t

cdef enum:
    MAX_MATCH = 256  # The longest match that a cursor follows. It bounds every walk along suffix links.
    LEVELS = 3       # The most matches ("levels") that one source reports for a context.
    LISTED = 8       # The most next tokens that are listed for one match.
    MAX_FOLLOWERS = 255
    PREDICTED = 64   # The same bit as `source_names.PREDICTED`.

cdef enum:  # The kinds of source, in the order of `source_names.SOURCES`.
    PROMPT
    HISTORY
    CORPUS
    PREDICTION
    RECYCLED
    GRAMMAR  # Tokens that a grammar forces. The worker drafts them itself, so they have no index here.
    DRAFT_MODEL
    MTP
    HEAD
    SIBLING  # Running requests. They have weights of their own in the mixture, and `history` gets the credit.
    KINDS

cdef struct Cursor:
    int32_t state
    int32_t length

cdef struct Level:
    int32_t length
    int32_t distinct
    int32_t listed
    int64_t total
    int32_t tokens[LISTED]  # The next tokens, most frequent first. On a tie, the most recent comes first.
    int64_t counts[LISTED]

cdef struct Follower:
    int32_t token
    int32_t last  # When the token last followed the match; higher is later.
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
