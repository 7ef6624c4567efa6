"""The disk cache as the engine sees it: which requests are kept, and when their parts may be written."""

import threading
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import structlog

from draftmesh.services.worker.engine.disk.files import MAX_SCOPE_CHARS, Chain
from draftmesh.services.worker.engine.disk.restorer import Restorer
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.disk.warming import warm_until
from draftmesh.services.worker.engine.disk.writer import Job, Trail, Writer
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.scheduler import Scheduler
from draftmesh.services.worker.engine.snapshot_pool import SnapshotPool
from draftmesh.services.worker.metrics import DiskCounts
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.sequence import Sequence

LEAST_PROMPT_TOKENS = 256
_CLOSING_S = 8.0  # `up` kills a worker 10 s after its requests have ended.
_MOST_READERS = 8
_PATIENCE_S = 60.0  # A worker that is killed loses at most this much of a request's work.
_SPARE_FACTOR = 3  # The next request would have to be this many times as long to evict pages that are not written yet.

log = structlog.get_logger()


@dataclass
class _Followed:
    trail: Trail
    stops: list[int]
    chained_tokens: int
    noted_pages: int = 0


class DiskCache:
    """Only `look_up` may be called from another thread than the engine's."""

    def __init__(
        self,
        shelf: Shelf,
        pool: PagePool,
        scheduler: Scheduler,
        budget: PrefillBudget | None,
        counts: DiskCounts,
        threads: int,
    ) -> None:
        self.shelf = shelf
        self.writer = Writer(shelf, pool.still_has, counts)
        # Half of the readers wait for the disk while the others check and copy.
        self.restorer = Restorer(shelf, pool, scheduler, budget, counts, min(_MOST_READERS, 2 * threads))
        self._pool, self._scheduler = pool, scheduler
        self._followed: WeakKeyDictionary[Sequence, _Followed] = WeakKeyDictionary()
        self._unsettled: list[Job] = []
        self._was_asked = threading.Event()
        warm_until(self._was_asked, shelf)

    @property
    def is_busy(self) -> bool:
        return bool(self._unsettled) or self.restorer.is_busy

    def look_up(self, sequence: Sequence) -> None:
        """Finds what the disk has of a new request.

        A request with a `cache_salt` is never stored, here as in a corpus or for a head. Background work
        only reads, since a night's batch would evict every prompt that a person is waiting for.
        """
        self._was_asked.set()
        request = sequence.request
        if (
            request.may_learn
            and len(request.prompt_ids) >= LEAST_PROMPT_TOKENS
            and len(request.scope) <= MAX_SCOPE_CHARS
        ):
            trail = Trail(Chain(request.scope), time.time_ns(), is_closed=sequence.is_background)
            trail.chain.extend(sequence.tokens.tobytes())
            self._followed[sequence] = _Followed(trail, self.shelf.stops(trail.chain), len(sequence.tokens))

    def take(self, sequence: Sequence) -> bool:
        """Returns whether the disk cache will hand this new sequence to the scheduler."""
        if followed := self._followed.get(sequence):
            self.restorer.add(sequence, followed.trail.chain, followed.stops)
        return followed is not None

    def note(self, sequence: Sequence, *, is_ending: bool = False) -> None:
        """Notes what the sequence has added to the prefix cache. It is written after the next `settled`."""
        if not sequence.pages or not (followed := self._followed.get(sequence)) or followed.trail.is_closed:
            return
        if not is_ending and self._can_wait(sequence):
            return
        if parts := self._pool.new_parts(sequence, followed.noted_pages, is_ending=is_ending):
            followed.noted_pages = max(followed.noted_pages, sequence.shared_pages)
            tokens = sequence.tokens[followed.chained_tokens : followed.noted_pages * PAGE_SIZE]
            followed.chained_tokens += len(tokens)
            self._unsettled.append(Job(followed.trail, tokens.tobytes(), parts))

    def _can_wait(self, sequence: Sequence) -> bool:
        """Whether the sequence's pages may be written after its answer, when the writer takes no core from it.

        They cannot be evicted while it runs, but a snapshot can.
        """
        return (
            not isinstance(self._pool, SnapshotPool)
            and not self._scheduler.waiting
            and self._pool.ahead_of_newest >= _SPARE_FACTOR * len(sequence.pages)
            and time.monotonic() - sequence.arrived_s < _PATIENCE_S
        )

    def end(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.note(sequence, is_ending=True)
        elif sequence.admission and sequence in self._followed and not isinstance(self._pool, SnapshotPool):
            # It was preempted, and the pages that waited to be written may still be in the prefix cache.
            self._pool.take_prefix(sequence)
            self.note(sequence, is_ending=True)
            self._pool.release(sequence)
        self.restorer.remove(sequence)
        self._followed.pop(sequence, None)

    def settled(self) -> None:
        """Says that the pool's pending moves have run. Until then, a new page or snapshot may lack its content."""
        for job in self._unsettled:
            self.writer.submit(job)
        self._unsettled.clear()

    def close(self) -> None:
        self.restorer.flush()
        if not self.writer.wait(_CLOSING_S):
            log.warning("stopping before all prompts were written to --cache-dir")
        self.writer.close()
