from typing_extensions import Buffer, disjoint_base

from draftmesh.cython_ext.draft.sources.base import Source

@disjoint_base
class PromptIndex(Source):
    def __new__(cls) -> PromptIndex: ...
    def extend(self, tokens: Buffer) -> None: ...
