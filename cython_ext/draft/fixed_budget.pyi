from typing_extensions import disjoint_base

@disjoint_base
class FixedBudget:
    def __new__(
        cls, by_recency: bool, corpus_nodes: int | None, min_breadth: int, max_breadth: int, depth: int
    ) -> FixedBudget: ...
