# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The `recency` and `frequency` policies, which split a tree's nodes between the corpora and the other sources.

The corpora together get `--corpus-nodes` nodes, half by default. The prompt, history and prediction get the rest. Each
side takes its matches longest first, whichever of its sources holds them, and adds their continuations to one tree.
Nodes that a side cannot fill, or that both sides chose, go to the other side.

Within one match, `recency` goes breadth-first with the latest occurrence first. A node has from `--max-breadth`
children at a match of one token down to `--min-breadth` at `--history-depth` tokens. `frequency` goes best-first, by
the product of each token's share among its `--max-breadth` most frequent siblings. The chosen nodes are then scored by
`blend`'s mixture, so that the worker can cut them like any other draft.
"""

cimport cython

from draftmesh.cython_ext.draft.blend cimport TreeNode
from draftmesh.cython_ext.draft.sources.base cimport CORPUS, MAX_FOLLOWERS, Followers

from draftmesh.errors import DraftmeshError


cdef int child_of(Tree* tree, int parent, int32_t token, int kind) noexcept nogil:
    """Returns the index of the child of `parent` that has `token`, adding the node if it is missing."""
    cdef int index
    for index in range(parent + 1, tree.size):
        if tree.nodes[index].parent == parent and tree.nodes[index].token == token:
            return index
    tree.nodes[tree.size] = TreeNode(0, token, parent, 1 if parent < 0 else tree.nodes[parent].depth + 1, kind)
    tree.size += 1
    return tree.size - 1


cdef void push(Frontier* frontier, Branch branch, int room) noexcept nogil:
    """Inserts a branch by priority, behind those of equal priority.

    The frontier keeps only `room` branches: each is a different node, so any beyond that would never be used.
    """
    cdef int place = frontier.size
    if place < room:
        frontier.size += 1
    while place > frontier.taken and frontier.branches[place - 1].priority < branch.priority:
        if place < room:
            frontier.branches[place] = frontier.branches[place - 1]
        place -= 1
    if place < room:
        frontier.branches[place] = branch


@cython.final
cdef class FixedBudget:
    """Chooses a tree's nodes, and leaves their scores to `Blend`."""

    def __cinit__(self, bint by_recency, corpus_nodes, min_breadth, max_breadth, int depth):
        if not 1 <= min_breadth <= max_breadth <= MAX_FOLLOWERS:
            raise DraftmeshError(f"Breadths must rise within 1 to {MAX_FOLLOWERS}, not {min_breadth} to {max_breadth}.")
        if corpus_nodes is not None and not 0 <= corpus_nodes <= TREE_NODES:
            raise DraftmeshError(f"The corpora get from 0 to {TREE_NODES} nodes, not {corpus_nodes}.")
        self._by_recency = by_recency
        self._corpus_nodes = -1 if corpus_nodes is None else corpus_nodes
        self._min_breadth, self._max_breadth, self._depth = min_breadth, max_breadth, depth
        self._narrowing = (max_breadth - min_breadth) / max(1.0, depth - 1.0)

    cdef void grow(self, Sources sources, Cursor* matches, Tree* tree) noexcept nogil:
        """Fills `tree` from both sides: the corpora, and all the other sources.

        Nodes that one side leaves unused, or has in common with the other, go to the other side.

        `matches` is scratch space for one cursor of each source.
        """
        cdef int share = tree.max_nodes // 2 if self._corpus_nodes < 0 else self._corpus_nodes
        tree.size = 0
        if tree.max_depth:
            self._fill(sources, matches, False, tree, tree.max_nodes - share)
            self._fill(sources, matches, True, tree, tree.max_nodes)
            self._fill(sources, matches, False, tree, tree.max_nodes)

    cdef void _fill(self, Sources sources, Cursor* matches, bint corpora, Tree* tree, int size) noexcept nogil:
        """Grows the tree to `size` from the matches of one side's sources, longest first."""
        cdef int longest, i
        for i in range(sources.count):
            matches[i] = sources.cursors[i]
            if ((<Source>sources.indexes[i]).kind == CORPUS) != corpora:
                matches[i].length = 0
        while tree.size < size:
            longest = 0
            for i in range(1, sources.count):
                if matches[i].length > matches[longest].length:
                    longest = i
            if matches[longest].length == 0:
                return
            self._walk(<Source>sources.indexes[longest], matches[longest], tree, size)
            (<Source>sources.indexes[longest]).shorten(&matches[longest])

    cdef void _walk(self, Source source, Cursor match, Tree* tree, int size) noexcept nogil:
        cdef Frontier frontier
        cdef double breadth = self._min_breadth + max(0, self._depth - match.length) * self._narrowing
        cdef Branch stem = Branch(1, breadth, 0, -1, match)
        frontier.size = frontier.taken = 0
        self._branch(source, stem, &frontier, size)
        while frontier.taken < frontier.size:
            stem = frontier.branches[frontier.taken]
            frontier.taken += 1
            stem.parent = child_of(tree, stem.parent, stem.token, source.kind)
            if tree.size == size:
                return
            if tree.nodes[stem.parent].depth < tree.max_depth and source.step(&stem.cursor, stem.token):
                self._branch(source, stem, &frontier, size)

    cdef void _branch(self, Source source, Branch stem, Frontier* frontier, int room) noexcept nogil:
        """Queues the children of node `stem.parent`. Equal priorities make the walk breadth-first."""
        cdef Followers followers
        cdef double total = 0, priority = stem.priority
        cdef int i
        followers.size, followers.by_recency = 0, self._by_recency
        followers.limit = max(1, <int>(stem.breadth + 1e-9)) if self._by_recency else self._max_breadth
        source.list_followers(stem.cursor, &followers)
        for i in range(followers.size):
            total += followers.best[i].count
        stem.breadth -= self._narrowing
        for i in range(followers.size):
            stem.token = followers.best[i].token
            if not self._by_recency:
                stem.priority = priority * (followers.best[i].count / total)
            push(frontier, stem, room)
