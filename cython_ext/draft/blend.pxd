cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.guesses cimport Row
from draftmesh.cython_ext.draft.pooling cimport Choices, Pool
from draftmesh.cython_ext.draft.sources.base cimport KINDS, Cursor, Level

cdef enum:
    TREE_NODES = 255
    FEATURES = 6

cdef struct TreeNode:
    double score
    int32_t token
    int32_t parent
    int32_t depth
    int32_t kind

cdef struct Visit:  # What `Blend.grow` found at a node whose children it has scored.
    int32_t place  # The node's place among the models' guesses.
    float best     # The probability of its likeliest child.

cdef struct Tree:
    int size
    int max_nodes
    int max_depth
    int max_children  # Only `Blend.grow` obeys this limit, and only where it knows nothing but text.
    double min_score
    TreeNode nodes[TREE_NODES]

cdef struct Coefficients:
    double of[KINDS][FEATURES]

cdef struct Sources:  # A request's sources, each with its cursor at the end of the request's text.
    int count
    PyObject** indexes
    Cursor* cursors
    Coefficients* coefficients  # The mixture's coefficients for the request's scope.
    Pool* pool
    PyObject* ranker
    PyObject* guesses  # NULL until a model has run for the request.
    int position       # The number of tokens that the request has emitted.

cdef struct Term:  # The weight of one level (one match in one source) in the mixture, and the features behind it.
    int kind
    double weight
    double features[FEATURES]

cdef struct Candidate:
    int32_t token
    int32_t slot
    double total
    double mass[KINDS]


@cython.final
cdef class Mixture:
    cdef Coefficients coefficients
    cdef Pool pools[2]  # For greedy requests, and for sampled ones.


@cython.final
cdef class Blend:
    cdef int _room, _term_count, _slot_count
    cdef Level* _levels
    cdef Term* _terms
    cdef Candidate* _candidates
    cdef int32_t* _slots
    cdef Cursor* _cursors
    cdef Choices _choices
    cdef Visit visits[TREE_NODES + 1]  # Of the last `grow`: the root, and then the tree's first `visited` nodes.
    cdef int visited

    cdef int reserve(self, int sources) except -1
    cdef void grow(self, Sources sources, Tree* tree) noexcept nogil
    cdef void score(self, Sources sources, Tree* tree) noexcept nogil
    cdef void learn(self, Sources sources, int place, int32_t token) noexcept nogil
    cdef void guess(self, Sources sources, const int32_t* path, int depth, int model, Row row) noexcept nogil
    cdef const Cursor* _descend(self, Sources sources, const Tree* tree, int index) noexcept nogil
    cdef double _weigh(self, Sources sources, const Cursor* cursors) noexcept nogil
    cdef int _merge(self) noexcept nogil
    cdef void _list_text(self, double total) noexcept nogil
    cdef int _describe(self, Sources sources, int place, int depth) noexcept nogil
    cdef void _expand(self, Sources sources, const Cursor* cursors, Tree* tree, int parent) noexcept nogil
