from typing_extensions import disjoint_base

from draftmesh.cython_ext.draft.sources.base import Source

@disjoint_base
class Guesses(Source):
    def __new__(cls, kind: int) -> Guesses: ...
