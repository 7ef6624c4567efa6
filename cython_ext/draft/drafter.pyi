from collections.abc import Iterable
from typing import Literal

from typing_extensions import Buffer, disjoint_base

from draftmesh.cython_ext.draft.blend import Mixture
from draftmesh.cython_ext.draft.guesses import Ranker
from draftmesh.cython_ext.draft.sources.corpus import Corpus

MAX_NODES: int

@disjoint_base
class Draft:
    @property
    def tokens(self) -> list[int]: ...
    @property
    def parents(self) -> list[int]: ...
    @property
    def sources(self) -> list[int]: ...
    @property
    def scores(self) -> list[float]: ...

@disjoint_base
class Drafter:
    def __new__(
        cls,
        *,
        policy: Literal["blend", "recency", "frequency"] = "blend",
        learn: bool = True,
        corpus_nodes: int | None = None,
        min_breadth: int = 1,
        max_breadth: int = 10,
        history_nodes: int = 2_000_000,
        history_depth: int = 12,
    ) -> Drafter: ...
    def open(
        self,
        prompt_ids: Buffer,
        *,
        scope: str = "",
        corpora: Iterable[Corpus] = (),
        prediction: Buffer | None = None,
        ranker: Ranker | None = None,
    ) -> DraftSession: ...
    def mixture(self, scope: str) -> Mixture: ...
    def flush(self) -> None: ...

@disjoint_base
class DraftSession:
    def extend(self, tokens: Buffer, *, ends_step: bool = True) -> None: ...
    def corpus_matches(self) -> list[int]: ...
    def guess(self, source: int, path: tuple[int, ...], logits: Buffer, ids: Buffer | None = None) -> None: ...
    def worth_asking(
        self,
        source: int,
        shape: int,
        max_nodes: int,
        max_depth: int,
        most: int,
        price: float,
        pass_price: float,
        row_price: float,
    ) -> tuple[float, list[tuple[int, ...]]]: ...
    def recycle(self, tokens: list[int], parents: list[int], logits: Buffer, ids: Buffer | None = None) -> None: ...
    def propose(
        self, max_nodes: int, *, max_depth: int = 255, min_score: float = 0.0, max_children: int = 255
    ) -> Draft: ...
    def set_corpora(self, corpora: Iterable[Corpus]) -> None: ...
    def set_siblings(self, sessions: Iterable[DraftSession]) -> None: ...
    def close(self) -> None: ...
