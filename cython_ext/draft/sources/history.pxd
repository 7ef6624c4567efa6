cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from draftmesh.cython_ext.draft.sources.base cimport Source

cdef enum:
    KEY_NODES = 4  # The length of a scope's key: its 128-bit digest, stored as a path of 32-bit tokens.

cdef struct Node:
    int64_t count
    int32_t token
    int32_t parent
    int32_t link      # The suffix link: the node of the same string without its first token.
    int32_t degree
    int32_t unhashed  # One child that is kept out of the hash table, since most nodes have no other.
    int32_t chain     # The next node in the same hash bucket.
    int32_t first     # The first child. Children form a list that starts with the LISTED most frequent, in order.
    int32_t before
    int32_t after
    int32_t older     # `older` and `newer` link all nodes into a ring, ordered by last use.
    int32_t newer
    uint32_t last     # The trie's clock at the last occurrence.


@cython.final
cdef class HistoryTrie:
    cdef Node* _nodes
    cdef int32_t* _buckets
    cdef int32_t _capacity, _depth
    cdef uint32_t _clock  # The number of paths inserted. It wraps around, so only differences are meaningful.
    cdef readonly int32_t size
    cdef uint64_t version  # Changes whenever cursors may have gone stale.

    cdef int32_t _scope_root(self, const int32_t* key) noexcept nogil
    cdef void _insert(self, const int32_t* key, const int32_t* tokens, Py_ssize_t size) noexcept nogil
    cdef int32_t* _bucket(self, int32_t parent, int32_t token) noexcept nogil
    cdef int32_t _child(self, int32_t parent, int32_t token) noexcept nogil
    cdef int32_t _hold(self, int32_t parent, int32_t token) noexcept nogil
    cdef void _release(self, int32_t index) noexcept nogil
    cdef void _rank(self, int32_t index) noexcept nogil
    cdef void _leave_siblings(self, int32_t index) noexcept nogil
    cdef void _leave_ring(self, int32_t index) noexcept nogil
    cdef int32_t _evict(self) noexcept nogil


cdef class History(Source):
    cdef HistoryTrie trie
    cdef int32_t _key[KEY_NODES]
