"""Holding requests back from the scheduler while their prefixes come from disk, if that is faster than computing.

One prefix is read at a time, into pages that no request can see. They then enter the prefix cache, where the scheduler
finds them like any others.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from draftmesh.services.worker.engine.disk.files import Chain
from draftmesh.services.worker.engine.disk.reading import Reading
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.scheduler import Scheduler
from draftmesh.services.worker.engine.slots import best_priorities
from draftmesh.services.worker.metrics import DiskCounts
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.sequence import Sequence

_LEAST_PATIENCE_S = 5.0
_UNTIMED_PATIENCE_S = 60.0
_GRACE_S = 2.0  # A cancelled read ends with its current file, unless the disk hangs.
_SPEED_LIFETIME_S = 300.0  # A disk that was found too slow is tried again after this long.
_SPEED_DECAY = 0.7
_SPARE_PAGES = 4  # Each running request must be able to grow by this many pages while a prefix is read.
_POLL_S = 0.002


@dataclass(eq=False)
class _Wish:
    sequence: Sequence
    chain: Chain
    stops: list[int]
    deadline_s: float = math.inf
    """A request waits for the disk no longer than it would take to compute the prefix."""


@dataclass
class _Restore:
    wish: _Wish
    holder: Sequence
    """It has the reserved memory, which must outlast a request that is cancelled."""
    reading: Reading
    resumable: int
    is_flushed: bool = False


class Restorer:
    """Use it from the engine's thread only."""

    def __init__(
        self,
        shelf: Shelf,
        pool: PagePool,
        scheduler: Scheduler,
        budget: PrefillBudget | None,
        counts: DiskCounts,
        threads: int,
    ) -> None:
        """Without a `budget`, nothing says what computing costs, and a prefix is always read."""
        self._shelf, self._pool, self._scheduler, self._budget, self._counts = shelf, pool, scheduler, budget, counts
        self._threads = threads
        self.wishes: dict[Sequence, _Wish] = {}
        """The requests that are held back."""
        self._current: _Restore | None = None
        self._unadmitted: list[Sequence] = []
        self._timed_bytes = self._timed_s = 0.0
        self._timed_at_s = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self.wishes or self._current)

    def add(self, sequence: Sequence, chain: Chain, stops: list[int]) -> None:
        """Hands the sequence to the scheduler, now or once its prefix is in memory."""
        wish = self.wishes[sequence] = _Wish(sequence, chain, [s for s in stops if s * PAGE_SIZE <= sequence.skippable])
        if gain := self._gain(wish):
            compute_s = self._compute_s(*gain) if self._budget else _UNTIMED_PATIENCE_S
            wish.deadline_s = time.monotonic() + max(_LEAST_PATIENCE_S, compute_s)
        else:
            self._let_go(wish)

    def remove(self, sequence: Sequence) -> None:
        """A read that has begun goes on, since a client that has timed out is likely to send its prompt again."""
        self.wishes.pop(sequence, None)

    def flush(self) -> None:
        if self._current:
            self._current.is_flushed = True
            self._current.reading.cancel()
        for wish in list(self.wishes.values()):
            self._let_go(wish)

    def wait(self) -> None:
        """Passes a moment in which the engine has nothing to compute."""
        if self._current:
            self._current.reading.done.wait(_POLL_S)
        elif self.wishes:
            time.sleep(_POLL_S)

    def advance(self, settle: Callable[[], None]) -> None:
        """`settle` runs the pool's pending moves, which may still read or write memory that is free."""
        now_s = time.monotonic()
        if self._current and self._current.reading.done.is_set():
            self._finish(self._current)
        elif self._current and now_s > self._current.wish.deadline_s:
            self._current.reading.cancel()
        for wish in list(self.wishes.values()):
            if now_s > wish.deadline_s + _GRACE_S:
                self._counts.declined_reads += 1
                self._let_go(wish)
        if self._current:
            return
        # While a tenant's last prefix waits for a slot, reading its next one might evict it.
        self._unadmitted = [each for each in self._unadmitted if not each.admission and each in self._scheduler.waiting]
        blocked = {(each.request.tenant, each.priority) for each in self._unadmitted}
        for sequence in self._in_order() if self.wishes else ():
            wish = self.wishes[sequence]
            if (queue := (sequence.request.tenant, sequence.priority)) in blocked:
                continue
            if not (gain := self._gain(wish)):
                self._let_go(wish)
            elif self._start(wish, *gain, settle):
                return
            else:
                blocked.add(queue)

    def _in_order(self) -> list[Sequence]:
        """As for a slot, background work goes last, a priority counts only within its tenant, and tenants share."""
        best, served = best_priorities(self.wishes), self._scheduler.running + self._unadmitted
        held = Counter(each.request.tenant for each in served if not each.is_background)
        return sorted(
            self.wishes,
            key=lambda each: (each.is_background, each.priority - best[each.request.tenant], held[each.request.tenant]),
        )

    def _gain(self, wish: _Wish) -> tuple[int, int] | None:
        """Returns the depths at which the request could resume now and after reading, if reading pays."""
        if not wish.stops:
            return None
        depth = wish.stops[-1]
        matched, resumable = self._pool.cached_depths(wish.sequence)
        if depth <= resumable:
            return None
        is_timed = self._timed_bytes and time.monotonic() - self._timed_at_s < _SPEED_LIFETIME_S
        read_s = self._shelf.size_bytes(matched, depth) * self._timed_s / self._timed_bytes if is_timed else 0
        if read_s >= self._compute_s(resumable, depth):
            self._counts.declined_reads += 1
            return None
        return resumable, depth

    def _compute_s(self, first: int, depth: int) -> float:
        if not self._budget:
            return math.inf
        return (depth - first) * PAGE_SIZE * self._budget.row_s((first + depth) * PAGE_SIZE // 2)

    def _start(self, wish: _Wish, resumable: int, depth: int, settle: Callable[[], None]) -> bool:
        sequence, running, has_preempted = wish.sequence, self._scheduler.running, False
        holder = Sequence(sequence.request, sequence.sampler, sequence.emit)
        del holder.tokens[depth * PAGE_SIZE + 1 :]
        while (parts := self._pool.reserve(holder, _SPARE_PAGES * len(running))) is None:
            if not self._scheduler.preempt_for(sequence):
                # Waiting is useless if no request will end, or if the preempted ones would take their room back.
                if has_preempted or not running:
                    self._let_go(wish)
                return False
            has_preempted = True
        threads = 1 if running else self._threads  # More would take the cores from the running streams.
        try:
            settle()
            self._current = _Restore(wish, holder, Reading(self._shelf, wish.chain, parts, threads), resumable)
        except Exception:
            self._pool.enter_reserved(holder, [])
            self._let_go(wish)
            raise
        return True

    def _finish(self, restore: _Restore) -> None:
        wish, reading, counts, self._current = restore.wish, restore.reading, self._counts, None
        parts = [] if restore.is_flushed else reading.read_parts
        self._pool.enter_reserved(restore.holder, parts)
        matched, resumable = self._pool.cached_depths(wish.sequence)
        size = sum(len(self._shelf.memory_of(part)) for part in parts)
        counts.restored_tokens += max(0, resumable - restore.resumable) * PAGE_SIZE
        counts.read_bytes += size
        counts.read_s += reading.seconds
        if reading.failure:
            counts.failures[reading.failure] += 1
        elif size:
            kept = _SPEED_DECAY if time.monotonic() - self._timed_at_s < _SPEED_LIFETIME_S else 0
            self._timed_bytes, self._timed_s = kept * self._timed_bytes + size, kept * self._timed_s + reading.seconds
            self._timed_at_s = time.monotonic()
        wish.stops = [
            stop for stop in wish.stops[:-1] if resumable < stop <= matched
        ]  # Earlier snapshots may be whole.
        if wish.sequence in self.wishes and not wish.stops:
            self._let_go(wish)
            self._unadmitted.append(wish.sequence)

    def _let_go(self, wish: _Wish) -> None:
        del self.wishes[wish.sequence]
        self._scheduler.waiting.append(wish.sequence)
