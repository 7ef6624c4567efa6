from typing import final

@final
class Allowance:
    def __new__(cls, limit_bytes: int) -> Allowance: ...

@final
class PageTree:
    def __new__(cls, allowance: Allowance, block_size: int, count_duplicates: bool) -> PageTree: ...
    def keys(self) -> list[int]: ...
