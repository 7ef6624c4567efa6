from typing_extensions import disjoint_base

from draftmesh.cython_ext.draft.sources.base import Source

@disjoint_base
class RecycledTable:
    def __new__(cls) -> RecycledTable: ...
    def clear(self) -> None: ...

@disjoint_base
class Recycled(Source):
    def __new__(cls, table: RecycledTable, scope: str) -> Recycled: ...
