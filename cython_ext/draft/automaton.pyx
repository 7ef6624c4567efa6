# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""A suffix automaton that grows one token at a time.

The text starts with a separator, and a separator matches nothing, not even another one. So each prefix of the text
occurs once, and its state needs no edge table: its only edge leads to the next position. Only clones store edges.
"""

cimport cython
from libc.stdint cimport INT32_MAX, uint32_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from draftmesh.cython_ext.draft.sources.base cimport LISTED

cdef enum:
    GRAIN = 4  # Block offsets are in units of this many edges, so that 32 bits can address 64 GiB.
    NO_BLOCK = -1


cdef void* reserve(void* items, Py_ssize_t* room, Py_ssize_t needed, size_t item_bytes) except NULL nogil:
    """Grows an array with `realloc`, which remaps a large one without copying; its unused end takes no memory."""
    cdef Py_ssize_t size = max(needed + needed // 2, 64)
    cdef void* grown = realloc(items, size * item_bytes) if needed < INT32_MAX else NULL
    if grown == NULL:
        with gil:
            raise MemoryError()
    room[0] = size
    return grown


cdef inline int32_t block_edges(int32_t capacity) noexcept nogil:
    """Returns a block's size in edges. A wide clone's block has room for its leaders after its hash table."""
    return capacity + LISTED if capacity > LINEAR else capacity


cdef inline int size_class(int32_t capacity) noexcept nogil:
    cdef int bits = 0
    while capacity >> bits > 1:
        bits += 1
    return bits


cdef inline Edge* probe(Edge* table, int32_t capacity, int32_t token) noexcept nogil:
    """Returns the hash table's slot that holds `token`, or else the empty slot where it belongs."""
    cdef uint32_t mixed = <uint32_t>token * <uint32_t>2654435769U
    cdef int32_t slot = (<uint64_t>mixed * capacity) >> 32
    while table[slot].target != NOWHERE and table[slot].token != token:
        slot = (slot + 1) & (capacity - 1)
    return &table[slot]


@cython.final
cdef class Automaton:
    def __cinit__(self):
        cdef int i
        for i in range(32):
            self.free_blocks[i] = NO_BLOCK
        self.clones = <Clone*>reserve(NULL, &self.clone_room, 1, sizeof(Clone))
        memset(self.clones, 0, sizeof(Clone))
        self.clones[0].link = ROOT
        self.clones[0].count = 1
        self.clone_count = 1
        self.separate()

    def __dealloc__(self):
        free(self.positions)
        free(self.clones)
        free(self.pool)

    cdef int separate(self) except -1 nogil:
        """Ends a document. Nothing looks up an edge on a separator, so none is stored."""
        return self._push(SEPARATOR)

    cdef int append(self, int32_t token) except -1 nogil:
        cdef int32_t position = self.position_count
        cdef int32_t state = self.positions[position - 1].link
        cdef int32_t known, split
        cdef Edge* edge
        self._push(token)

        # Each suffix that this token has never followed gets an edge to the new position.
        while True:
            edge = self._find(&self.clones[~state], token)
            if edge != NULL:
                break
            self._add_edge(&self.clones[~state], Edge(token, position))
            if state == ROOT:
                return 0
            state = self.clones[~state].link

        known = edge.target
        if known < 0 and self.clones[~known].length == self.clones[~state].length + 1:
            self.positions[position].link = known
            return 0

        split = self._split(known, self.clones[~state].length + 1)
        self.positions[position].link = split
        # This ends at the root too: it links to itself, so the second visit finds its edge already redirected.
        while True:
            edge = self._find(&self.clones[~state], token)
            if edge == NULL or edge.target != known:
                return 0
            edge.target = split
            state = self.clones[~state].link

    cdef int32_t target(self, int32_t state, int32_t token) noexcept nogil:
        cdef Edge* edge
        if state < 0:
            edge = self._find(&self.clones[~state], token)
            return NOWHERE if edge == NULL else edge.target
        if state + 1 < self.position_count and self.positions[state + 1].token == token:
            return state + 1
        return NOWHERE

    cdef int32_t link(self, int32_t state) noexcept nogil:
        return self.clones[~state].link if state < 0 else self.positions[state].link

    cdef int32_t count(self, int32_t state) noexcept nogil:
        return self.clones[~state].count if state < 0 else 1

    cdef int64_t rank(self, int32_t state) noexcept nogil:
        """Returns a sort key: the state's count, then its last occurrence. No two targets of one state tie."""
        return <int64_t>self.count(state) << 32 | (self.clones[~state].last if state < 0 else state)

    cdef Edge* slots(self, Clone* clone, int32_t* size) noexcept nogil:
        """Returns a clone's edge slots, unordered, and their number in `size`. An empty slot's target is NOWHERE."""
        size[0] = clone.edges.block.capacity if clone.degree > LINEAR else clone.degree
        return self._block(clone.edges.block) if clone.degree > INLINE else clone.edges.held

    cdef int best_edges(self, Clone* clone, Edge* best) noexcept nogil:
        """Writes up to LISTED edges with the highest-ranked targets to `best`, in order, and returns their number."""
        cdef int64_t ranks[LISTED]
        cdef int64_t rank
        cdef int32_t size, i
        cdef int found = 0, place
        cdef Edge* edges = self.slots(clone, &size)
        if size == 1:
            best[0] = edges[0]
            return 1
        for i in range(size):
            if edges[i].target == NOWHERE:
                continue
            rank = self.rank(edges[i].target)
            if found < LISTED:
                found += 1
            elif rank < ranks[found - 1]:
                continue
            place = found - 1
            while place and ranks[place - 1] < rank:
                ranks[place] = ranks[place - 1]
                best[place] = best[place - 1]
                place -= 1
            ranks[place] = rank
            best[place] = edges[i]
        return found

    cdef Leader* leaders(self, Clone* clone) noexcept nogil:
        """Returns the space in which the owner caches a wide clone's LISTED most frequent next tokens.

        The space is zeroed whenever the clone's hash table grows.
        """
        return <Leader*>(self._block(clone.edges.block) + clone.edges.block.capacity)

    cdef void drop_positions(self) noexcept nogil:
        """Frees the text. Only clones and their edges can be read afterwards."""
        free(self.positions)
        self.positions = NULL

    cdef int _push(self, int32_t token) except -1 nogil:
        if self.position_count == self.position_room:
            self.positions = <Position*>reserve(
                self.positions, &self.position_room, self.position_count + 1, sizeof(Position)
            )
        self.positions[self.position_count] = Position(token, ROOT)
        self.position_count += 1
        return 0

    cdef Edge* _block(self, Block block) noexcept nogil:
        return self.pool + <Py_ssize_t>block.offset * GRAIN

    cdef Edge* _find(self, Clone* clone, int32_t token) noexcept nogil:
        cdef int32_t size, i
        cdef Edge* edges = self.slots(clone, &size)
        if clone.degree > LINEAR:
            edges = probe(edges, size, token)
            return NULL if edges.target == NOWHERE else edges
        for i in range(size):
            if edges[i].token == token:
                return &edges[i]
        return NULL

    cdef int _allocate(self, int32_t capacity, Block* block) except -1 nogil:
        """Takes a block from the free list or the end of the pool, which may move the pool.

        In a free block, the first edge's token holds the offset of the next free block.
        """
        cdef int32_t* reusable = &self.free_blocks[size_class(capacity)]
        cdef Py_ssize_t end = self.pool_used + block_edges(capacity) // GRAIN
        if reusable[0] != NO_BLOCK:
            block[0] = Block(reusable[0], capacity)
            reusable[0] = self._block(block[0]).token
            return 0
        if end > min(self.pool_room, INT32_MAX):
            self.pool = <Edge*>reserve(self.pool, &self.pool_room, end, GRAIN * sizeof(Edge))
        block[0] = Block(self.pool_used, capacity)
        self.pool_used = end
        return 0

    cdef int _grow(self, Clone* clone, int32_t capacity) except -1 nogil:
        cdef Block block
        cdef int32_t size, i
        self._allocate(capacity, &block)
        cdef Edge* old = self.slots(clone, &size)
        cdef Edge* grown = self._block(block)
        if capacity > LINEAR:
            memset(grown, 0, block_edges(capacity) * sizeof(Edge))
            for i in range(size):
                if old[i].target != NOWHERE:
                    probe(grown, capacity, old[i].token)[0] = old[i]
        else:
            memcpy(grown, old, size * sizeof(Edge))
        if clone.degree > INLINE:
            old.token = self.free_blocks[size_class(size)]
            self.free_blocks[size_class(size)] = clone.edges.block.offset
        clone.edges.block = block
        return 0

    cdef int _add_edge(self, Clone* clone, Edge edge) except -1 nogil:
        cdef int32_t capacity = clone.edges.block.capacity if clone.degree > INLINE else INLINE
        if clone.degree == (capacity - capacity // 4 if capacity > LINEAR else capacity):
            capacity *= 2
            self._grow(clone, capacity)
        if capacity > LINEAR:
            probe(self._block(clone.edges.block), capacity, edge.token)[0] = edge
        elif capacity > INLINE:
            self._block(clone.edges.block)[clone.degree] = edge
        else:
            clone.edges.held[clone.degree] = edge
        clone.degree += 1
        return 0

    cdef int32_t _split(self, int32_t state, int32_t length) except 0 nogil:
        """Moves the strings of `state` that are at most `length` long into a new clone, and returns it."""
        cdef int32_t split = ~<int32_t>self.clone_count
        cdef Block shared
        if self.clone_count == self.clone_room:
            self.clones = <Clone*>reserve(self.clones, &self.clone_room, self.clone_count + 1, sizeof(Clone))
        cdef Clone* clone = &self.clones[~split]
        if state < 0:
            clone[0] = self.clones[~state]
            if clone.degree > INLINE:
                shared = clone.edges.block
                self._allocate(shared.capacity, &clone.edges.block)
                memcpy(self._block(clone.edges.block), self._block(shared), block_edges(shared.capacity) * sizeof(Edge))
            self.clones[~state].link = split
        else:
            clone.link = self.positions[state].link
            clone.edges.held[0] = Edge(self.positions[state + 1].token, state + 1)
            clone.degree = clone.edges.held[0].token != SEPARATOR
            clone.count = 1
            clone.last = state
            self.positions[state].link = split
        clone.length = length
        self.clone_count += 1
        return split
