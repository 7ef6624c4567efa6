cimport cython
from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.blend cimport TREE_NODES, Sources, Tree
from draftmesh.cython_ext.draft.sources.base cimport Cursor, Source

cdef struct Branch:  # A candidate node that one source can add to the tree.
    double priority
    double breadth
    int32_t token
    int32_t parent
    Cursor cursor  # The source's cursor at the parent node.

cdef struct Frontier:  # A queue of branches, sorted by priority. Those before `taken` are already in the tree.
    int size
    int taken
    Branch branches[TREE_NODES]


@cython.final
cdef class FixedBudget:
    cdef bint _by_recency
    cdef int _corpus_nodes, _min_breadth, _max_breadth, _depth
    cdef double _narrowing

    cdef void grow(self, Sources sources, Cursor* matches, Tree* tree) noexcept nogil
    cdef void _fill(self, Sources sources, Cursor* matches, bint corpora, Tree* tree, int size) noexcept nogil
    cdef void _walk(self, Source source, Cursor match, Tree* tree, int size) noexcept nogil
    cdef void _branch(self, Source source, Branch stem, Frontier* frontier, int room) noexcept nogil
