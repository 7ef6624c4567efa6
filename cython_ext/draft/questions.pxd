from draftmesh.cython_ext.draft.blend cimport Blend, Sources, Tree

cdef struct Question:
    int model
    int shape
    int most
    double pass_price
    double row_price


cdef tuple best_paths(Blend blend, Sources sources, const Tree* tree, Question question)
