"""The block index, which turns KV events into an answer to one question: how much of this prompt does each pod hold?

    Term    Meaning
    Page    A backend's cache unit. Each event states its size, and names pages by opaque hashes.
    Block   The index's unit: 16 tokens by default, at most 4,096. Any page size works with any block size.
    Source  One cache: a pod's data-parallel rank. Sources share no pages.
    Tier    An event's `medium`, lower-cased. None means `gpu`, and `cpu_pinned` is `cpu`.

Keys
----

Keys equal llm-d's. `H` is FNV-1a 64 over the canonical CBOR of its three arguments as an array.

    root   = H(FNV-1a 64 of the seed, null, LoRA name or else model name)
    key[i] = H(key[i-1] or root, the tokens of block i, extra)

`extra` is `[{"Hash": salt}]` for the first block of a salted prompt, and otherwise null. An empty salt is no salt. A
trailing partial block has no key. The seed is empty by default and need not match any backend's.

The last token of a bigram event is lookahead and is dropped, so EAGLE and plain pods give a prompt the same keys.

The salt is the event's `cache_salt`, or the string after any LoRA name in the `extra_keys` of a prompt's first page.
Later pages inherit the salt and the adapter from their parent.

What is held
------------

- A block is held while every page that overlaps it is held. Pages may go and come back in any order.
- A backend loads a page whole, so a block inside a larger page counts only if the prompt matches all of that page.
- One hash may name pages of two sizes, as when vLLM names a chunk on the CPU by its last page on the GPU.
- A block whose pages lie on different tiers counts as on the worst of them.
- If several chains of pages give the same key, the best one counts. Bigram pages that differ only in lookahead do this,
  so a match can overstate the backend's reuse by one page.
- A store or a removal applies to one tier and one `group_idx` (0 if absent). Removing an unknown hash does nothing.
- A store without tokens adds its tier to the pages that are already held in its group, and ignores other hashes.
- A repeated store changes nothing, and the first removal wins. A source can count duplicates instead, for a vLLM that
  holds several copies of a page. Counting leaks if requests use `kv_cache_report_mode=full`.
- `AllBlocksCleared` empties every tier of its source.

An event that can't be indexed is counted by reason. The whole event is left out, unless the reason says otherwise:

- `unknown_parent`: no tier holds the parent. Only a nil parent starts a prompt.
- `length_mismatch`: the tokens don't fill the pages exactly, as with sliding-window and Mamba layers.
- `spec_kind`: the layers are not `full_attention`, `mla_attention` or `sink_full_attention`.
- `ownership`, `remote`: the store or removal has `ownership`, or `locality` is `REMOTE`.
- `unnamed_lora`: a `lora_id` comes without a name, as from vLLM 0.11 and older.
- `too_many_tiers`: the source has already named 32 pairs of tier and group.
- `extra_keys`: a page depends on media or prompt embeddings. That page and those after it are left out.
- `hash_conflict`: a hash is already held with other tokens or another prefix. That page and those after it are
  left out.
- `memory_cap`: the index is full. The pages that don't fit are left out.

Scoring
-------

For each of the prompt's keys, from the first, a source gains the weight of its best tier, and stops at its first miss.
A pod scores as its best rank. A pod without the first key has no score.

    Tier       Default weight          Allowed
    `gpu`      1.0                     Above 0, at most 1
    `cpu`      0.8                     Above 0, at most 1
    Any other  5/8 of `cpu`'s, so 0.5  Above 0, below `cpu`'s; up to 12 such tiers can be named

For example, five blocks that are on `gpu`, on both `gpu` and `cpu`, on `cpu`, nowhere and on `gpu` score 2.8.

Memory
------

The index keeps no tokens: a page that ends inside a block keeps the half-finished hash. Each page takes a 56-byte
record and a slot in a hash table, and each key takes another slot. Memory therefore follows the number of pages: at
page size 1 a block costs 16 records.

The cap (1 GiB by default) covers the records, tables and salts of all sources together. At the cap, new pages are left
out and removals still apply, so the index can miss a block but never reports one that is gone. A page that was left out
stays unknown, with its descendants, until the backend announces it again.

A source reuses the room that its own removals free. It gives memory back to the others only when it is empty, cleared
or dropped, so a pod that joins a full index gets little room: raise the cap if `memory_cap` is counted.
"""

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
        """The number of block keys that the source holds on any tier."""

@final
class BlockIndex:
    """An index of which sources hold which blocks. Use it from one thread at a time."""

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
        """Adds an empty source. The caller must keep it, since the same arguments would add a second one."""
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
        """Returns the score of each pod that holds the prompt's first block: that of the pod's best source.

        If `token_ids` is a buffer, it holds uint32.
        """
    def keys(self, source: Source) -> list[int]:
        """The keys that the source holds on any tier, sorted."""
    @property
    def block_size(self) -> int: ...
    @property
    def events(self) -> Counter[tuple[str, str]]:
        """Event counts by type (stored, removed, cleared, unknown) and shape (flat or bigram if stored, or none)."""
    @property
    def errors(self) -> Counter[str]:
        """Counts of malformed events by kind. A batch that cannot be decoded never reaches the index."""
    @property
    def skips(self) -> Counter[str]:
        """Counts, by reason, of the events that were left out in whole or in part."""
    @property
    def admissions(self) -> int:
        """How many times a source began to hold a block key."""
    @property
    def evictions(self) -> int:
        """The number of page hashes in all removal events."""
    @property
    def lookups(self) -> int: ...
    @property
    def lookup_blocks(self) -> int:
        """The number of blocks in all scored prompts."""
    @property
    def lookup_hits(self) -> int:
        """How many of `lookup_blocks` were held by the pod with the longest match."""
    @property
    def blocks(self) -> int:
        """The number of block keys held, summed over the sources."""
    @property
    def pages(self) -> int: ...
    @property
    def used_bytes(self) -> int:
        """The memory that counts against `max_bytes`."""
