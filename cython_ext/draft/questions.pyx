# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Choosing the nodes of a draft at which a model runs next. Here the root is node 0, and the tree's nodes follow."""

from draftmesh.cython_ext.draft.blend cimport TREE_NODES
from draftmesh.cython_ext.draft.guesses cimport NO_PLACE, Guesses
from draftmesh.cython_ext.draft.pooling cimport usefulness

from enum import IntEnum

cdef enum:  # The values of `Shape`.
    AS_CHAIN
    AS_LEVELS
    AS_TREE

cdef double FOLLOW_UP = 0.5  # A right guess also opens the way to deeper ones, which add this share times its chance.


class Shape(IntEnum):
    """Which nodes of a request a model can run in one pass. In every step it starts at the root."""

    CHAIN = 0
    """One node: a child of the node that it ran last."""
    LEVELS = 1
    """Any nodes whose parents it has run in earlier passes."""
    TREE = 2
    """Any nodes whose parents it has run, or runs in the same pass."""


cdef inline int asked_at(Sources sources, int place) noexcept:
    return 0 if place == NO_PLACE else (<Guesses>sources.guesses).places[place].asked


cdef int last_asked(Sources sources, int model) noexcept:
    """Returns the end of a model's chain, which is its last place because a place comes after its parent."""
    cdef int place = (<Guesses>sources.guesses).size - 1 if sources.guesses else NO_PLACE
    while place != NO_PLACE and not asked_at(sources, place) >> model & 1:
        place -= 1
    return place


cdef tuple path_to(const Tree* tree, int node):
    cdef list tokens = []
    while node:
        tokens.append(tree.nodes[node - 1].token)
        node = tree.nodes[node - 1].parent + 1
    tokens.reverse()
    return tuple(tokens)


cdef tuple best_paths(Blend blend, Sources sources, const Tree* tree, Question question):
    """`tree` must be the one that `blend` grew last, with the price of verifying a node as its `min_score`."""
    cdef double own[TREE_NODES + 1]
    cdef double worth[TREE_NODES + 1]  # The node's own gain, and that of its descendants beyond what they cost.
    cdef bint done[TREE_NODES + 1]
    cdef bint chosen[TREE_NODES + 1]
    cdef int size = blend.visited + 1, node, parent, asked
    cdef double reach, gain = 0, deeper = question.row_price if question.shape == AS_TREE else question.pass_price
    for node in range(size):
        reach, asked = tree.nodes[node - 1].score if node else 1, asked_at(sources, blend.visits[node].place)
        done[node], chosen[node], own[node] = asked >> question.model & 1, False, 0
        if not done[node] and reach > tree.min_score:
            own[node] = (
                usefulness(sources.pool, question.model, asked) * (1 - blend.visits[node].best)
                * (reach - tree.min_score) ** 2 / reach * (1 + FOLLOW_UP * reach)
            )
        worth[node] = own[node]
    for node in range(size - 1, 0, -1):
        worth[tree.nodes[node - 1].parent + 1] += max(0, worth[node] - deeper)

    cdef int end = last_asked(sources, question.model)
    cdef list paths = []
    for node in range(size):
        if done[node] or worth[node] <= question.row_price:
            continue
        if node:
            parent = tree.nodes[node - 1].parent + 1
            if not (done[parent] or (chosen[parent] and question.shape == AS_TREE)):
                continue
            if question.shape == AS_CHAIN and blend.visits[parent].place != end:
                continue
        chosen[node] = True
        gain += own[node] if question.shape == AS_TREE else worth[node]
        paths.append(path_to(tree, node))
        if len(paths) == question.most or question.shape == AS_CHAIN:
            break
    return gain, paths
