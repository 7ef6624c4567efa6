from collections import Counter
from collections.abc import Mapping, Sequence
from typing import final

from typing_extensions import Buffer

from draftmesh.cython_ext.kv.events import Batch

@final
class Source:
    """One cache: a pod's data-parallel rank. `BlockIndex.add_source` makes it."""

    @property
    def pod(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def model(self) -> str: ...
    @property
    def blocks(self) -> int:
        """The keys that it holds on any tier."""

@final
class BlockIndex:
    """Which sources hold which blocks. For one thread at a time."""

    def __new__(
        cls,
        block_size: int = 16,
        *,
        seed: str = "",
        tier_weights: Mapping[str, float] | None = None,
        max_bytes: int = 1073741824,
    ) -> BlockIndex:
        """`tier_weights` overrides gpu 1.0, cpu 0.8 and 0.5 for any other medium. A bad value is a DraftmeshError."""
    def add_source(self, pod: str, rank: int, model: str, *, count_duplicates: bool = False) -> Source:
        """A new, empty source. The caller keeps it: equal arguments give another one."""
    def apply(self, source: Source, batch: Batch) -> None:
        """Applies the events in order. One that is faulty or can't be indexed is counted, never raised."""
    def clear(self, source: Source) -> None: ...
    def drop(self, source: Source) -> None:
        """Clears the source and forgets it. It can't be used again."""
    def score(
        self,
        model: str,
        token_ids: Sequence[int] | Buffer,
        *,
        cache_salt: str | None = None,
        lora_name: str | None = None,
    ) -> dict[str, float]:
        """For each pod that holds the first block, the score of its best source. A buffer holds uint32."""
    def keys(self, source: Source) -> list[int]:
        """The keys that the source holds on any tier, sorted."""
    @property
    def block_size(self) -> int: ...
    @property
    def events(self) -> Counter[tuple[str, str]]:
        """By type (stored, removed, cleared, unknown) and shape (flat or bigram if stored, otherwise none)."""
    @property
    def errors(self) -> Counter[str]:
        """Faulty events by kind. Batches that don't decode never get here."""
    @property
    def skips(self) -> Counter[str]:
        """Events left out, in whole or in part, by reason."""
    @property
    def admissions(self) -> int:
        """Keys that a source came to hold."""
    @property
    def evictions(self) -> int:
        """Hashes in removals."""
    @property
    def lookups(self) -> int: ...
    @property
    def lookup_blocks(self) -> int:
        """The blocks of all scored prompts."""
    @property
    def lookup_hits(self) -> int:
        """Of those, the ones that the pod with the longest match held."""
    @property
    def blocks(self) -> int:
        """Held keys, summed over the sources."""
    @property
    def pages(self) -> int: ...
    @property
    def used_bytes(self) -> int:
        """What counts against `max_bytes`."""
