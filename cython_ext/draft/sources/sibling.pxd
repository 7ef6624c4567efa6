from draftmesh.cython_ext.draft.sources.prompt_index cimport PromptIndex


cdef class Sibling(PromptIndex):
    pass
