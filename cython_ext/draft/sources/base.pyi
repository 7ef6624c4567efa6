from typing_extensions import Buffer, disjoint_base

@disjoint_base
class Source:
    def matches(self, context: Buffer) -> list[tuple[int, int, int, list[tuple[int, int]]]]: ...
