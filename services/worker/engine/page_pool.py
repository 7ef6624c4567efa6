"""The KV page allocator, with reference counts and the prefix cache."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, pages_for, slot_of
from draftmesh.services.worker.sequence import Sequence

PageKey = tuple[int | str, bytes]
"""The previous page's serial number (or the scope, for a first page) and the page's own tokens.

A lookup compares the tokens, so a hash collision can never serve another prompt's keys and values.
"""

Change = tuple[int, PageKey] | int | None
"""A change to the prefix cache: the serial number and key of a new block that can be reused, the serial number of
an evicted one, or None for a flush. A block is a page, or all the pages from one snapshot to the next."""

Kind = Literal["page", "window", "state"]


class Part(NamedTuple):
    """A piece of a cached prefix that can be copied by itself. A snapshot is its sliding pages, and then its state."""

    kind: Kind
    depth: int
    """The length, in pages, of the prefix that ends with this part."""
    slot: int | None
    """None for the state of a model without recurrent layers."""
    owner: object = None
    """The entry or snapshot that has the slot, for `PagePool.still_has`."""


_KEPT_REQUESTS = 8  # The prefix cache may grow to hold this many requests as long as the longest so far.


def path_moves(pages: list[int], cached: int, path: list[int]) -> list[int]:
    """Returns the (from, to) slot pairs that move a tree's accepted nodes to directly after the `cached` tokens."""
    return [
        slot_of(pages, cached + index) for depth, node in enumerate(path) if node != depth for index in (node, depth)
    ]


@dataclass(frozen=True, slots=True)
class _Entry:
    key: PageKey
    serial: int


class PagePool:
    """The page pool of a model whose layers all keep every token. `SnapshotPool` extends it for other models."""

    def __init__(self, total: int, prefix_pages: int | None = None) -> None:
        """A page takes memory from its first use on. Past `prefix_pages`, cached prefixes are evicted to avoid that."""
        self.total = total
        self._prefix_pages = total if prefix_pages is None else prefix_pages
        self.changes: list[Change] | None = None
        """The changes to the prefix cache that have not been published yet. If it is None, they are not recorded."""
        self._holders: list[int] = []  # Pages that were never used have no entry, here or in the free list.
        # The free list is a stack, so that memory which is already committed is reused first.
        self._free: list[int] = []
        # Cached pages that no sequence holds, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[PageKey, int] = {}
        self._entries: dict[int, _Entry] = {}
        self._serials = itertools.count()
        # Accepted nodes are moved into place by the next forward pass, which has their pages in the processor's cache
        # anyway.
        self._moves: list[int] = []

    @property
    def available(self) -> int:
        return self.total - len(self._holders) + len(self._free) + len(self._idle)

    @property
    def ahead_of_newest(self) -> int:
        """How many pages can be handed out before one that is released now is evicted."""
        return max(0, min(self.total, self._prefix_pages) - len(self._holders)) + len(self._free) + len(self._idle)

    def new_batch(self, pages_stride: int) -> Batch:
        """Returns an empty batch that carries the pending cache moves."""
        moves, self._moves = self._moves, []
        return Batch(pages_stride, moves)

    def take_prefix(self, sequence: Sequence) -> None:
        """Gives a sequence without pages its longest cached prefix, short of the tokens that must give logits."""
        for page in self._cached_pages(sequence):
            self._hold(page)
            sequence.pages.append(page)
            sequence.shared_pages += 1
            sequence.cached += PAGE_SIZE

    def expect_reuse(self, sequence: Sequence, tokens: int) -> None:
        """Notes that another sequence is waiting to reuse the first `tokens` of this running one."""

    def next_chunk(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens the next pass may compute."""
        return sequence.uncached

    def keep(self, sequence: Sequence, path: list[int], first_node: int) -> None:
        """Adds a tree's accepted nodes to the sequence. `first_node` counts the batch's nodes before this tree."""
        self._moves += path_moves(sequence.pages, sequence.cached, path)
        sequence.cached += len(path)
        self.resize(sequence, sequence.cached)
        self.share(sequence)

    def room(self, sequence: Sequence) -> int:
        """Returns the most tokens that the sequence could be resized to."""
        return (len(sequence.pages) + self.available) * PAGE_SIZE

    def resize(self, sequence: Sequence, tokens: int) -> None:
        pages = sequence.pages
        while len(pages) < pages_for(tokens):
            self._prefix_pages = max(self._prefix_pages, _KEPT_REQUESTS * pages_for(tokens))
            pages.append(self._free.pop() if self._free else self._unused_or_evicted())
            self._hold(pages[-1])
        # The last page is dropped first, so that a prefix is evicted later than its continuations.
        while len(pages) > pages_for(tokens):
            self._drop(pages.pop())

    def release(self, sequence: Sequence) -> None:
        self.resize(sequence, 0)
        sequence.cached = sequence.shared_pages = 0

    def share(self, sequence: Sequence) -> None:
        """Enters the sequence's newly filled pages in the prefix cache."""
        while sequence.shared_pages < sequence.cached // PAGE_SIZE:
            index = sequence.shared_pages
            if index and sequence.pages[index - 1] not in self._entries:
                return  # The sequence's prefix was flushed from the cache.
            key, own = self._next_key(sequence), sequence.pages[index]
            page = self._pages.setdefault(key, own)
            if page == own:
                self._entries[own] = entry = _Entry(key, next(self._serials))
                self._entered(entry.serial, key)
            else:  # Another request has cached the same page, so use that copy.
                self._hold(page)
                self._drop(own)
                sequence.pages[index] = page
            sequence.shared_pages += 1

    def flush(self) -> None:
        """Empties the prefix cache. Running requests keep their pages."""
        self._free = sorted([*self._free, *self._idle], reverse=True)
        self._idle.clear()
        self._pages.clear()
        self._entries.clear()
        self._note(None)

    def cached_depths(self, sequence: Sequence) -> tuple[int, int]:
        """Returns how many of the sequence's pages are cached, and how many of those `take_prefix` would give it."""
        pages = len(list(self._cached_pages(sequence)))
        return pages, pages

    def new_parts(self, sequence: Sequence, first: int, *, is_ending: bool) -> list[Part]:
        """Returns a running sequence's cached pages from index `first` on, and its new snapshots that should last."""
        pages = enumerate(sequence.pages[first : sequence.shared_pages], first + 1)
        return [Part("page", depth, page, self._entries[page]) for depth, page in pages if page in self._entries]

    def still_has(self, part: Part) -> bool:
        """Any thread may ask this. A part leaves the prefix cache before its slot is reused, and never comes back."""
        return part.slot is not None and self._entries.get(part.slot) is part.owner

    def reserve(self, holder: Sequence, spare_pages: int) -> list[Part] | None:
        """Gives a sequence that will not run the memory for all its tokens but the last, which must be whole pages.

        Returns the parts that the caller has to fill for `enter_reserved`, or None if that would not leave the spare.
        """
        depth = len(holder.tokens) // PAGE_SIZE
        PagePool.take_prefix(self, holder)
        if depth - len(holder.pages) + spare_pages > self.available:
            PagePool.resize(self, holder, 0)
            holder.cached = holder.shared_pages = 0
            return None
        PagePool.resize(self, holder, depth * PAGE_SIZE)
        return [Part("page", index + 1, holder.pages[index]) for index in range(holder.shared_pages, depth)]

    def enter_reserved(self, holder: Sequence, filled: list[Part]) -> None:
        """Enters the first parts of `reserve` in the prefix cache, and frees the others."""
        self._share_filled(holder, filled)
        PagePool.resize(self, holder, 0)

    def _share_filled(self, holder: Sequence, filled: list[Part]) -> None:
        holder.cached += PAGE_SIZE * sum(part.kind == "page" for part in filled)
        PagePool.share(self, holder)

    def _cached_pages(self, sequence: Sequence) -> Iterator[int]:
        before: int | str = sequence.request.scope
        for start in range(0, sequence.skippable - PAGE_SIZE + 1, PAGE_SIZE):
            if (page := self._pages.get((before, sequence.tokens[start : start + PAGE_SIZE].tobytes()))) is None:
                return
            yield page
            before = self._entries[page].serial

    def _entered(self, serial: int, key: PageKey) -> None:
        self._note((serial, key))

    def _evicted(self, serial: int) -> None:
        self._note(serial)

    def _note(self, change: Change) -> None:
        if self.changes is not None:
            self.changes.append(change)

    def _next_key(self, sequence: Sequence) -> PageKey:
        index = sequence.shared_pages
        before = self._entries[sequence.pages[index - 1]].serial if index else sequence.request.scope
        return before, sequence.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE].tobytes()

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._entries:
            self._idle[page] = None
        else:
            self._free.append(page)

    def _unused_or_evicted(self) -> int:
        used = len(self._holders)
        if used == self.total or (used >= self._prefix_pages and self._idle):
            return self._evict()
        self._holders.append(0)
        return used

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        entry = self._entries.pop(page)
        del self._pages[entry.key]
        self._evicted(entry.serial)
        return page
