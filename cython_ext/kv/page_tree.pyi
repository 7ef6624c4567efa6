from typing import final

@final
class MemoryBudget:
    def __new__(cls, limit_bytes: int) -> MemoryBudget: ...

@final
class PageTree:
    def __new__(cls, memory: MemoryBudget, block_size: int, count_duplicates: bool) -> PageTree: ...
    def keys(self) -> list[int]: ...
