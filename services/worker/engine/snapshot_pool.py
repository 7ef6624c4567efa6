"""The page pool of a model with recurrent or sliding layers.

Those layers do not keep every token, so cached pages can be reused only up to a snapshot: a copy of the recurrent
state, and the sliding layers' pages of one window. Snapshots are taken where a later prompt is likely to branch off.
"""

from dataclasses import dataclass, field

from draftmesh.services.worker.engine.page_pool import PageKey, PagePool, Part, path_moves
from draftmesh.services.worker.engine.snapshots import StateSnapshot, StateSnapshots
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, pages_for
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.sequence import Sequence

# Snapshots are taken this many tokens before a prompt's end. The nearest serves the chat's next turn, in which the
# template may render the last few tokens differently.
_DISTANCES = (8, 256, 1024, 4096, 16384, 65536)
_LEAST_GAIN = 32  # A new snapshot must lie this many tokens past the one from which its sequence started.
# During output, a recurrent state is copied every this many tokens. Sliding pages need no copy, so they get a snapshot
# at every page.
_OUTPUT_INTERVAL = 64
# During prefill, a snapshot is taken every this many tokens, in case the client times out and sends the prompt again.
_PROMPT_INTERVAL = 512
_NO_NODE = -1


@dataclass
class _Progress:
    stops: set[int]
    """The lengths at which the sequence takes a snapshot."""
    restores: int | None
    """The slot of the recurrent state from which the sequence starts."""
    window_start: int
    """The index of the first sliding page that the sequence still holds."""
    latest: int | None = None
    """The serial number of the sequence's last periodic snapshot, which the next one replaces."""
    lasting: list[int] = field(default_factory=list)
    """The serial numbers of its other snapshots, which `new_parts` has not returned yet."""


class SnapshotPool(PagePool):
    def __init__(self, capacity: Capacity, max_batch_tokens: int) -> None:
        super().__init__(capacity.pages, capacity.prefix_pages)
        self._window, self._is_recurrent = capacity.window, bool(capacity.states)
        self._first_visible = capacity.first_visible
        self._max_batch_tokens = max_batch_tokens
        self._snapshots = StateSnapshots(capacity.states, capacity.window_pages, self._note)
        self._states, self._window_pages = self._snapshots.states, self._snapshots.window_pages
        self._progress: dict[Sequence, _Progress] = {}
        self._window_moves: list[int] = []
        # State moves run in order, so a slot can be reused while a copy from or to it is still pending.
        self._state_moves: list[int] = []

    def new_batch(self, pages_stride: int) -> Batch:
        batch = Batch(pages_stride, self._moves, self._window_moves, self._state_moves)
        self._moves, self._window_moves, self._state_moves = [], [], []
        return batch

    def take_prefix(self, sequence: Sequence) -> None:
        super().take_prefix(sequence)
        matched, pages = sequence.cached, self._last_snapshot(sequence, sequence.shared_pages)
        sequence.shared_pages, sequence.cached = pages, pages * PAGE_SIZE
        super().resize(sequence, sequence.cached)
        stops = {matched, *((len(sequence.tokens) - distance) // PAGE_SIZE * PAGE_SIZE for distance in _DISTANCES)}
        stops = {stop for stop in stops if stop >= sequence.cached + _LEAST_GAIN}
        progress = self._progress[sequence] = _Progress(stops, None, self._first_visible(sequence.cached))
        if pages:
            snapshot = self._snapshots.use(self._serial(sequence, pages))
            progress.restores = snapshot.state
            progress.lasting.append(snapshot.serial)
            sequence.window_pages = [0] * progress.window_start + snapshot.window_pages
            for page in snapshot.window_pages:
                self._window_pages.use(page)

    def expect_reuse(self, sequence: Sequence, tokens: int) -> None:
        self._progress[sequence].stops.add(tokens)

    def next_chunk(self, sequence: Sequence) -> int:
        """Ends a chunk at the next snapshot, because a recurrent state can be copied only between passes."""
        if not self._is_recurrent:
            return sequence.uncached
        ahead = (stop - sequence.cached for stop in self._progress[sequence].stops if stop > sequence.cached)
        return min(sequence.uncached, _PROMPT_INTERVAL - sequence.cached % _PROMPT_INTERVAL, *ahead)

    def room(self, sequence: Sequence) -> int:
        if self._is_recurrent and sequence.state is None and not self._states.available:
            return 0
        reach = (len(sequence.window_pages) + self._window_pages.available) * PAGE_SIZE
        if self._window and reach < sequence.cached + self._max_batch_tokens:
            return min(super().room(sequence), reach)
        return super().room(sequence)

    def resize(self, sequence: Sequence, tokens: int) -> None:
        """Sliding layers get pages for one pass at a time."""
        if self._is_recurrent and tokens and sequence.state is None:
            sequence.state = self._states.take()
            if (source := self._progress[sequence].restores) is not None:
                self._state_moves += source, sequence.state, _NO_NODE
        super().resize(sequence, tokens)
        if self._window:
            pages, wanted = sequence.window_pages, pages_for(min(tokens, sequence.cached + self._max_batch_tokens))
            while len(pages) < wanted:
                pages.append(self._window_pages.take())
            while len(pages) > max(wanted, self._progress[sequence].window_start):
                self._window_pages.leave(pages.pop())

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if sequence.state is not None:
            self._states.leave(sequence.state)
        sequence.state, sequence.window_pages = None, []
        del self._progress[sequence]

    def keep(self, sequence: Sequence, path: list[int], first_node: int) -> None:
        self._moves += path_moves(sequence.pages, sequence.cached, path)
        if self._window:
            self._window_moves += path_moves(sequence.window_pages, sequence.cached, path)
        self.share(sequence)
        for node in path:
            if sequence.state is not None:
                self._state_moves += sequence.state, sequence.state, first_node + node
            sequence.cached += 1
            self.share(sequence)
        self.resize(sequence, sequence.cached)

    def share(self, sequence: Sequence) -> None:
        before, progress = sequence.shared_pages, self._progress[sequence]
        super().share(sequence)
        interval = _OUTPUT_INTERVAL if self._is_recurrent else PAGE_SIZE
        for pages in range(before + 1, sequence.shared_pages + 1):
            length = pages * PAGE_SIZE
            if self._is_recurrent and length != sequence.cached:
                continue
            if length in progress.stops:
                self._add_snapshot(sequence, pages)
                progress.lasting.append(self._serial(sequence, pages))
            elif length % (interval if length > len(sequence.request.prompt_ids) else _PROMPT_INTERVAL) == 0:
                if progress.latest is not None:
                    self._snapshots.remove(progress.latest)
                progress.latest = self._add_snapshot(sequence, pages)
        while progress.window_start < self._first_visible(sequence.cached):
            self._window_pages.leave(sequence.window_pages[progress.window_start])
            progress.window_start += 1

    def flush(self) -> None:
        self._snapshots.clear()
        super().flush()

    def cached_depths(self, sequence: Sequence) -> tuple[int, int]:
        serials = [self._entries[page].serial for page in self._cached_pages(sequence)]
        depths = (depth for depth in range(len(serials), 0, -1) if serials[depth - 1] in self._snapshots)
        return len(serials), next(depths, 0)

    def new_parts(self, sequence: Sequence, first: int, *, is_ending: bool) -> list[Part]:
        """Of the periodic snapshots, only the one that a sequence ends with should last."""
        parts, progress = super().new_parts(sequence, first, is_ending=is_ending), self._progress[sequence]
        for serial in [*progress.lasting, progress.latest if is_ending else None]:
            if snapshot := self._snapshots.get(serial):
                parts += _snapshot_parts(snapshot.depth, snapshot.window_pages, snapshot.state, snapshot)
        progress.lasting.clear()
        return parts

    def still_has(self, part: Part) -> bool:
        if isinstance(part.owner, StateSnapshot):
            return self._snapshots.get(part.owner.serial) is part.owner
        return super().still_has(part)

    def reserve(self, holder: Sequence, spare_pages: int) -> list[Part] | None:
        depth = len(holder.tokens) // PAGE_SIZE
        first = self._first_visible(depth * PAGE_SIZE) if self._window else depth
        if self._is_recurrent and not self._states.available:
            return None
        if self._window and depth - first + spare_pages > self._window_pages.available:
            return None
        if (parts := super().reserve(holder, spare_pages)) is None:
            return None
        holder.state = self._states.take() if self._is_recurrent else None
        holder.window_pages = [self._window_pages.take() for _ in range(first, depth)]
        return parts + _snapshot_parts(depth, holder.window_pages, holder.state, None)

    def enter_reserved(self, holder: Sequence, filled: list[Part]) -> None:
        self._share_filled(holder, filled)
        depth = len(holder.pages)
        is_whole = filled and filled[-1].kind == "state" and holder.shared_pages == depth
        if is_whole and self._serial(holder, depth) not in self._snapshots:
            self._enter_snapshot(holder, depth, holder.state, holder.window_pages)
        for page in holder.window_pages:
            self._window_pages.leave(page)
        if holder.state is not None:
            self._states.leave(holder.state)
        super().resize(holder, 0)

    def _entered(self, serial: int, key: PageKey) -> None:
        """A page cannot be reused without a snapshot, so single pages are not announced."""

    def _evicted(self, serial: int) -> None:
        self._snapshots.remove(serial)

    def _add_snapshot(self, sequence: Sequence, pages: int) -> int | None:
        """Takes a snapshot at the end of the sequence's first `pages`.

        Returns its serial number, or None if it exists already or no state slot is free.
        """
        if (serial := self._serial(sequence, pages)) in self._snapshots:
            self._snapshots.use(serial)
            return None
        state = None
        if sequence.state is not None:
            if not self._states.available:
                return None
            state = self._states.take()
            self._state_moves += sequence.state, state, _NO_NODE
        window_pages = sequence.window_pages[self._first_visible(pages * PAGE_SIZE) : pages]
        self._enter_snapshot(sequence, pages, state, window_pages)
        if state is not None:
            self._states.leave(state)
        return serial

    def _enter_snapshot(self, sequence: Sequence, pages: int, state: int | None, window_pages: list[int]) -> None:
        serial, start = self._serial(sequence, pages), self._last_snapshot(sequence, pages)
        before = self._serial(sequence, start) if start else sequence.request.scope
        key = before, sequence.tokens[start * PAGE_SIZE : pages * PAGE_SIZE].tobytes()
        self._snapshots.add(StateSnapshot(serial=serial, depth=pages, key=key, state=state, window_pages=window_pages))

    def _serial(self, sequence: Sequence, pages: int) -> int:
        return self._entries[sequence.pages[pages - 1]].serial

    def _last_snapshot(self, sequence: Sequence, pages: int) -> int:
        """Returns the length, in pages, of the longest prefix within the first `pages` that ends at a snapshot."""
        return next((count for count in range(pages, 0, -1) if self._serial(sequence, count) in self._snapshots), 0)


def _snapshot_parts(depth: int, window_pages: list[int], state: int | None, owner: StateSnapshot | None) -> list[Part]:
    pages = enumerate(window_pages, depth - len(window_pages) + 1)
    return [*(Part("window", own, page, owner) for own, page in pages), Part("state", depth, state, owner)]
