"""Continuous batching: which requests run in the next step, and on how many of their tokens."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.sequence import Admission, Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next `size` uncached tokens of a sequence.

    A `final` chunk ends with the sequence's last token, and so yields output.
    """

    sequence: Sequence
    size: int
    final: bool
    outputs: int
    """How many of the chunk's last tokens need logits."""


class Scheduler:
    """Tenants share the slots evenly, and within a tenant so do requests. Otherwise it is first come, first served.

    When pages run out, the newest sequence gives its pages up and is recomputed later.
    """

    def __init__(
        self, pool: PagePool, *, max_batch_tokens: int, max_running: int, budget: PrefillBudget | None = None
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.planned_prefill_s = 0.0
        """The time that the prefill budget predicted for the last step's prompt rows."""
        self._pool = pool
        self._budget = budget
        self._max_batch_tokens = max_batch_tokens
        self._max_running = min(max_running, max_batch_tokens)
        self._shortest_first = False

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
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
        # Alternate between shortest-first and oldest-first, so that neither short nor long prompts starve.
        if self._shortest_first:
            prefilling.sort(key=self._rows_until_progress)
        self._shortest_first = len(prefilling) > 0 and not self._shortest_first

        chunks = [_chunk(sequence, 1) for sequence in decoding]
        rows = self._max_batch_tokens - len(chunks)
        allowed_s = self._budget.seconds([len(sequence.tokens) for sequence in decoding]) if self._budget else math.inf
        self.planned_prefill_s = 0.0
        for sequence in prefilling:
            size = min(self._pool.next_chunk(sequence), rows)
            if self._budget:
                row_s = self._budget.row_s(sequence.cached)
                size = min(size, max(int((allowed_s - self.planned_prefill_s) / row_s), sequence is prefilling[0]))
                self.planned_prefill_s += size * row_s
            if size <= 0:
                break
            chunks.append(_chunk(sequence, size))
            rows -= size
        return chunks

    def _rows_until_progress(self, sequence: Sequence) -> int:
        """Counts the rows left to prefill until the sequence decodes, or until a waiting one can reuse its pages."""
        ends = [each.follows[1] for each in self.waiting if each.follows and each.follows[0] is sequence]
        return min([len(sequence.tokens), *ends]) - sequence.cached

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) <= self._pool.room(sequence):
                self._pool.resize(sequence, len(sequence.tokens))
                index += 1
            else:
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit_all(self) -> None:
        candidates = [sequence for sequence in self.waiting if not _is_following(sequence)]
        while candidates:
            tenants = Counter(sequence.request.tenant for sequence in self.running)
            groups = Counter(sequence.group for sequence in self.running)
            sequence = min(candidates, key=lambda each: (tenants[each.request.tenant], groups[each.group]))
            candidates.remove(sequence)
            victim = self._over_its_share(sequence, tenants, groups)
            if len(self.running) >= self._max_running and not victim:
                return
            self._pool.take_prefix(sequence)
            if self._follow(sequence):
                self._pool.release(sequence)
                continue
            if victim and (len(self.running) >= self._max_running or not self._has_pages(sequence)):
                self._preempt(victim)
            if not self._has_pages(sequence):
                self._pool.release(sequence)
                return  # Admitting smaller requests ahead of this sequence could starve it.
            self._admit(sequence)
            candidates.sort(key=lambda each: each.group == sequence.group)

    def _over_its_share(self, newcomer: Sequence, tenants: Counter[str], groups: Counter[object]) -> Sequence | None:
        """Returns the sequence to preempt for `newcomer`, if any.

        It is the newest one of a tenant, or else of a request, that holds at least two slots more than the newcomer's.
        """
        own = newcomer.request.tenant
        tenant = next((name for name, count in tenants.most_common(1) if count >= tenants[own] + 2), own)
        theirs = (sequence for sequence in reversed(self.running) if sequence.request.tenant == tenant)
        victim = max(theirs, key=lambda sequence: groups[sequence.group], default=None)
        return victim if victim and (tenant != own or groups[victim.group] >= groups[newcomer.group] + 2) else None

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
            common = _common_prefix(sequence, other)
            end = min(common, sequence.skippable) // PAGE_SIZE * PAGE_SIZE
            # Waiting to share a single page pays only for the choices of one prompt, because there may be many of them.
            least = PAGE_SIZE if common == len(sequence.tokens) else 2 * PAGE_SIZE
            if other.cached < end and end - sequence.cached >= least:
                sequence.follows = other, end
                self._pool.expect_reuse(other, end)
                return True
        return False


def _chunk(sequence: Sequence, size: int) -> Chunk:
    outputs = min(size, max(0, sequence.cached + size - sequence.skippable))
    return Chunk(sequence, size, size == sequence.uncached, outputs)


def _is_following(sequence: Sequence) -> bool:
    if sequence.follows and not (sequence.follows[0].pages and sequence.follows[0].cached < sequence.follows[1]):
        sequence.follows = None
    return sequence.follows is not None


def _common_prefix(first: Sequence, second: Sequence) -> int:
    length = min(len(first.tokens), len(second.tokens))
    differs = np.asarray(first.tokens[:length]) != np.asarray(second.tokens[:length])
    return int(differs.argmax()) if differs.any() else length
