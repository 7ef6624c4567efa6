# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Recent outputs of all scopes in one depth-limited trie, whose least recently used leaves are evicted.

Node 0 stands for "no node". It is also the head of the ring and the parent of every scope's key, so a scope takes no
memory outside the trie and disappears with its last node.

A node is always marked as used before its parent and its suffix link are. The oldest node is therefore a leaf that no
link points to, and can be evicted without any repair.

An output enters history when its request ends, with the last four tokens of its prompt, so that the opening of the next
answer can be drafted too.
"""

cimport cython
from libc.stdint cimport INT32_MAX
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from draftmesh.cython_ext.draft.sources.base cimport (
    HISTORY, LISTED, MAX_MATCH, Cursor, Follower, Followers, Level, checked_tokens, offer,
)

from hashlib import blake2b

from draftmesh.errors import DraftmeshError


@cython.final
cdef class HistoryTrie:
    def __cinit__(self, capacity, depth):
        if not 2 <= depth <= MAX_MATCH:
            raise DraftmeshError(f"The history depth must be from 2 to {MAX_MATCH}, not {depth}.")
        least = KEY_NODES + 2 * depth  # An insertion works on two paths at a time.
        if not least <= capacity < INT32_MAX:
            raise DraftmeshError(f"The history must have from {least} to {INT32_MAX - 1:,} nodes, not {capacity}.")
        self._capacity, self._depth = capacity, depth
        self.clear()

    def __dealloc__(self):
        free(self._nodes)
        free(self._buckets)

    def clear(self):
        """Empties the trie. The arrays are allocated anew, since untouched pages take no memory."""
        cdef Node* nodes = <Node*>calloc(self._capacity + 1, sizeof(Node))
        cdef int32_t* buckets = <int32_t*>calloc(self._capacity // 4, sizeof(int32_t))
        if nodes == NULL or buckets == NULL:
            free(nodes)
            free(buckets)
            raise MemoryError()
        free(self._nodes)
        free(self._buckets)
        self._nodes, self._buckets = nodes, buckets
        self.size = 0
        self.version += 1

    cdef int32_t _scope_root(self, const int32_t* key) noexcept nogil:
        cdef int32_t node = 0, i
        for i in range(KEY_NODES):
            node = self._child(node, key[i])
            if not node:
                break
        return node

    cdef void _insert(self, const int32_t* key, const int32_t* tokens, Py_ssize_t size) noexcept nogil:
        """Inserts and counts, for each position in `tokens`, the path of up to `depth` tokens that starts there."""
        cdef int32_t key_path[KEY_NODES]
        # The current path's nodes by depth. Each overwrites the previous path's node, after setting that node's suffix
        # link.
        cdef int32_t path[MAX_MATCH + 1]
        cdef int32_t root = 0, node, depth, length, previous_length = 0
        cdef Py_ssize_t start
        self.version += 1
        for depth in range(KEY_NODES):
            root = key_path[depth] = self._hold(root, key[depth])
        self._nodes[root].count += size

        for start in range(size):
            length = min(size - start, self._depth)
            node = root
            self._clock += 1
            for depth in range(1, length + 1):
                if depth <= previous_length:
                    self._nodes[path[depth]].link = node
                node = path[depth] = self._hold(node, tokens[start + depth - 1])
                self._nodes[node].count += 1
                self._nodes[node].last = self._clock
                self._rank(node)
            if length < previous_length:
                self._nodes[path[previous_length]].link = node
            for depth in range(length, 0, -1):
                self._release(path[depth])
            previous_length = length
        self._nodes[path[1]].link = root

        for depth in range(KEY_NODES - 1, -1, -1):
            self._release(key_path[depth])

    cdef int32_t* _bucket(self, int32_t parent, int32_t token) noexcept nogil:
        cdef uint64_t mixed = (<uint64_t>parent << 32 | <uint32_t>token) * <uint64_t>0x9E3779B97F4A7C15ULL
        return &self._buckets[(mixed >> 32) * <uint64_t>(self._capacity // 4) >> 32]

    cdef int32_t _child(self, int32_t parent, int32_t token) noexcept nogil:
        cdef Node* nodes = self._nodes
        cdef int32_t child = nodes[parent].unhashed
        if child and nodes[child].token == token:
            return child
        if nodes[parent].degree == (child != 0):
            return 0
        child = self._bucket(parent, token)[0]
        while child and (nodes[child].parent != parent or nodes[child].token != token):
            child = nodes[child].chain
        return child

    cdef int32_t _hold(self, int32_t parent, int32_t token) noexcept nogil:
        """Finds or creates a child, and keeps it out of the ring, safe from eviction, until `_release`."""
        cdef Node* nodes = self._nodes
        cdef int32_t child = self._child(parent, token)
        cdef int32_t* bucket
        if child:
            self._leave_ring(child)
            return child
        if self.size == self._capacity:
            child = self._evict()
        else:
            self.size += 1
            child = self.size
        memset(&nodes[child], 0, sizeof(Node))
        nodes[child].token = token
        nodes[child].parent = parent
        nodes[parent].degree += 1
        if nodes[parent].unhashed:
            bucket = self._bucket(parent, token)
            nodes[child].chain = bucket[0]
            bucket[0] = child
        else:
            nodes[parent].unhashed = child
        return child

    cdef void _release(self, int32_t index) noexcept nogil:
        """Puts a held node into the ring as the newest."""
        cdef Node* nodes = self._nodes
        nodes[index].older = nodes[0].older
        nodes[index].newer = 0
        nodes[nodes[0].older].newer = index
        nodes[0].older = index

    cdef void _rank(self, int32_t index) noexcept nogil:
        """Moves a node whose count has grown to its place among its siblings.

        It goes before those with an equal count, or right after the first LISTED if they all have a higher count.
        """
        cdef Node* nodes = self._nodes
        cdef Node* node = &nodes[index]
        cdef int32_t before = 0, after, place = 0
        self._leave_siblings(index)
        after = nodes[node.parent].first
        while after and place < LISTED and nodes[after].count > node.count:
            before, after = after, nodes[after].after
            place += 1
        node.before, node.after = before, after
        if before:
            nodes[before].after = index
        else:
            nodes[node.parent].first = index
        if after:
            nodes[after].before = index

    cdef void _leave_siblings(self, int32_t index) noexcept nogil:
        """Unlinks a node from its parent's list of children. It does nothing to a node that was never ranked."""
        cdef Node* nodes = self._nodes
        cdef Node* node = &nodes[index]
        if node.before:
            nodes[node.before].after = node.after
        elif nodes[node.parent].first == index:
            nodes[node.parent].first = node.after
        if node.after:
            nodes[node.after].before = node.before

    cdef void _leave_ring(self, int32_t index) noexcept nogil:
        cdef Node* node = &self._nodes[index]
        self._nodes[node.older].newer = node.newer
        self._nodes[node.newer].older = node.older

    cdef int32_t _evict(self) noexcept nogil:
        """Removes the least recently used node, and returns its index for reuse."""
        cdef Node* nodes = self._nodes
        cdef int32_t oldest = nodes[0].newer
        cdef Node* parent = &nodes[nodes[oldest].parent]
        cdef int32_t* reference
        self._leave_ring(oldest)
        self._leave_siblings(oldest)
        parent.degree -= 1
        if parent.unhashed == oldest:
            parent.unhashed = 0
        else:
            reference = self._bucket(nodes[oldest].parent, nodes[oldest].token)
            while reference[0] != oldest:
                reference = &nodes[reference[0]].chain
            reference[0] = nodes[oldest].chain
        return oldest


cdef class History(Source):
    """One scope's part of a trie.

    A cursor rests at most `depth - 1` deep, where it still has children. Its length goes on growing there for as long
    as each next token is found, so a long repeat weighs as much as it would in an automaton.
    """

    def __cinit__(self, HistoryTrie trie not None, str scope not None):
        cdef bytes digest = blake2b(scope.encode(errors="surrogatepass"), digest_size=sizeof(self._key)).digest()
        memcpy(self._key, <const char*>digest, sizeof(self._key))
        self.kind = HISTORY
        self.trie = trie

    def add(self, const int32_t[::1] output not None):
        cdef const int32_t* ids = checked_tokens(output)
        if output.shape[0]:
            with nogil:
                self.trie._insert(self._key, ids, output.shape[0])

    cdef Cursor root(self) noexcept nogil:
        return Cursor(self.trie._scope_root(self._key), 0)

    cdef bint step(self, Cursor* cursor, int32_t token) noexcept nogil:
        cdef int32_t child = self.trie._child(cursor.state, token) if cursor.state else 0
        if not child:
            return False
        cursor.state = child if cursor.length + 1 < self.trie._depth else self.trie._nodes[child].link
        cursor.length = min(cursor.length + 1, <int32_t>MAX_MATCH)
        return True

    cdef void shorten(self, Cursor* cursor) noexcept nogil:
        cdef Node* nodes = self.trie._nodes
        cdef int64_t count = nodes[cursor.state].count
        cursor.length = min(cursor.length, self.trie._depth - 1)
        while True:
            cursor[0] = Cursor(nodes[cursor.state].link, cursor.length - 1)
            if cursor.length == 0 or nodes[cursor.state].count != count:
                return

    cdef bint describe(self, Cursor cursor, Level* level) noexcept nogil:
        cdef Node* nodes = self.trie._nodes
        # The nodes of scope keys are never ranked, so node 0 lists no children.
        cdef int32_t child = nodes[cursor.state].first
        level.total = nodes[cursor.state].count
        level.distinct = nodes[cursor.state].degree
        level.listed = 0
        while child and level.listed < LISTED:
            level.tokens[level.listed] = nodes[child].token
            level.counts[level.listed] = nodes[child].count
            level.listed += 1
            child = nodes[child].after
        return level.listed > 0

    cdef void list_followers(self, Cursor cursor, Followers* followers) noexcept nogil:
        cdef Node* nodes = self.trie._nodes
        cdef int32_t child = nodes[cursor.state].first
        while child:
            offer(followers, Follower(nodes[child].token, nodes[child].last - self.trie._clock, nodes[child].count))
            child = nodes[child].after
