"""Continuous batching: which requests run in the next step, and on how many of their tokens."""

import time
from collections import deque
from collections.abc import Mapping, Sized
from itertools import chain

import numpy as np

from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.slots import Slots, first_to_lose_pages
from draftmesh.services.worker.engine.step_planner import Chunk, StepPlanner
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.sequence import Admission, Sequence

__all__ = ["Chunk", "Scheduler"]

# Once in this many seconds of steps, the oldest waiting sequence gets a free slot whatever its priority. It keeps the
# slot for at least this many tokens.
_PATIENCE_S, _PROTECTED_TOKENS = 10.0, 64


class Scheduler:
    """Admits and preempts sequences as `Slots` says, and has a `StepPlanner` make steps of those that run.

    A preempted sequence leaves its pages in the prefix cache, so it recomputes only what is evicted meanwhile.
    """

    def __init__(
        self, pool: PagePool, *, max_batch_tokens: int, max_running: int, budget: PrefillBudget | None = None
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._pool = pool
        self._planner = StepPlanner(pool, max_batch_tokens, budget, self._rows_until_progress)
        self._max_running = min(max_running, max_batch_tokens)
        self._oldest: Sequence | None = None
        self._oldest_waited_s = 0.0

    @property
    def planned_prefill_s(self) -> float:
        """The time that the prefill budget predicted for the last step's prompt rows."""
        return self._planner.prefill_s

    @property
    def spare_rows(self) -> int:
        """How many draft nodes may be added to the last step."""
        return self._planner.spare_rows

    @property
    def has_only_background(self) -> bool:
        return all(sequence.is_background for sequence in chain(self.running, self.waiting))

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._pool.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Chooses the next step's chunks. Each chosen sequence has pages for all its tokens."""
        self._make_room()
        self._admit_all()
        return self._planner.plan(self.running)

    def charge(self, drafts: Mapping[Sequence, Sized]) -> None:
        """Books the time of the step that `schedule` chose, once its drafts are known and before it is committed."""
        self._oldest_waited_s += self._planner.charge(drafts)

    def preempt_for(self, newcomer: Sequence) -> bool:
        """Preempts one sequence that must give way to `newcomer`, and returns whether there was one."""
        if victim := Slots(self.running).victim_for(newcomer):
            self._preempt(victim)
        return victim is not None

    def _rows_until_progress(self, sequence: Sequence) -> int:
        """Counts the rows left to prefill until the sequence decodes, or until a waiting one can reuse its pages."""
        ends = [each.follows[1] for each in self.waiting if each.follows and each.follows[0] is sequence]
        return min([len(sequence.tokens), *ends]) - sequence.cached

    def _make_room(self) -> None:
        for sequence in self.running.copy():  # A sequence that has been preempted meanwhile has no pages.
            while sequence.pages and len(sequence.tokens) > self._pool.room(sequence):
                self._preempt(first_to_lose_pages(self.running))
            if sequence.pages:
                self._pool.resize(sequence, len(sequence.tokens))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit_all(self) -> None:
        candidates = [sequence for sequence in self.waiting if not _is_following(sequence)]
        self._admit_overdue(candidates)
        while candidates:
            slots = Slots(self.running)
            candidates.remove(sequence := slots.next_of(candidates))
            if len(self.running) >= self._max_running and not slots.victim_for(sequence):
                return
            self._pool.take_prefix(sequence)
            if self._follow(sequence):
                self._pool.release(sequence)
                continue
            while not self._fits(sequence):
                if not self.preempt_for(sequence):
                    self._pool.release(sequence)
                    return  # Admitting smaller requests ahead of this sequence could starve it.
            self._admit(sequence)
            candidates.sort(key=lambda each: each.group == sequence.group)

    def _admit_overdue(self, candidates: list[Sequence]) -> None:
        """Keeps a low priority from starving while better ones keep coming."""
        if self._oldest not in candidates:
            self._oldest, self._oldest_waited_s = min(candidates, key=lambda each: each.arrived_s, default=None), 0.0
        if (
            not (oldest := self._oldest)
            or self._oldest_waited_s < _PATIENCE_S
            or len(self.running) >= self._max_running
        ):
            return
        if oldest.priority > Slots(self.running).next_of(candidates).priority:
            self._pool.take_prefix(oldest)
            if self._has_pages(oldest):
                candidates.remove(oldest)
                oldest.protected_until, self._oldest = len(oldest.tokens) + _PROTECTED_TOKENS, None
                self._admit(oldest)
            else:
                self._pool.release(oldest)

    def _fits(self, sequence: Sequence) -> bool:
        return len(self.running) < self._max_running and self._has_pages(sequence)

    def _has_pages(self, sequence: Sequence) -> bool:
        # A spare page for each running request keeps the newcomer from being preempted at once.
        return len(sequence.tokens) + PAGE_SIZE * len(self.running) <= self._pool.room(sequence)

    def _admit(self, sequence: Sequence) -> None:
        self._pool.resize(sequence, len(sequence.tokens))
        if not sequence.admission:
            cached_tokens = min(sequence.cached, len(sequence.request.prompt_ids))
            sequence.admission = Admission(cached_tokens, time.monotonic() - sequence.arrived_s)
        self.running.append(sequence)
        self.waiting.remove(sequence)
        # Requests take turns, so this request's other choices go to the back of the queue.
        self.waiting = deque(sorted(self.waiting, key=lambda each: each.group == sequence.group))

    def _follow(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to prefill much of the same prompt, so that waiting saves work."""
        for other in self.running:
            if other.is_decoding or other.request.scope != sequence.request.scope:
                continue
            if other.priority > sequence.priority:  # Its prefill yields, and so would the sequence that waits for it.
                continue
            common = _common_prefix(sequence, other)
            end = min(common, sequence.skippable) // PAGE_SIZE * PAGE_SIZE
            # Waiting to share a single page pays only for the choices of one prompt, because there may be many of them.
            least = PAGE_SIZE if common == len(sequence.tokens) else 2 * PAGE_SIZE
            if other.cached < end and end - sequence.cached >= least:
                sequence.follows = other, end
                self._pool.expect_reuse(other, end)
                return True
        return False


def _is_following(sequence: Sequence) -> bool:
    if sequence.follows and not (sequence.follows[0].pages and sequence.follows[0].cached < sequence.follows[1]):
        sequence.follows = None
    return sequence.follows is not None


def _common_prefix(first: Sequence, second: Sequence) -> int:
    length = min(len(first.tokens), len(second.tokens))
    differs = np.asarray(first.tokens[:length]) != np.asarray(second.tokens[:length])
    return int(differs.argmax()) if differs.any() else length
