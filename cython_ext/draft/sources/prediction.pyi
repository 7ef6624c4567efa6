from typing_extensions import Buffer, disjoint_base

from draftmesh.cython_ext.draft.sources.base import Source

@disjoint_base
class Prediction(Source):
    def __new__(cls, tokens: Buffer) -> Prediction: ...
