"""Continuous batching: which requests run in the next step, and on how many of their tokens."""

import time
from collections import deque
from dataclasses import dataclass

from draftmesh.cython_ext.cpu_kernels import PAGE_SIZE
from draftmesh.services.worker.page_pool import PagePool
from draftmesh.services.worker.sequence import Admission, Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next `size` uncached tokens of a sequence. If it is `final`, it ends with the last one and yields output."""

    sequence: Sequence
    size: int
    final: bool
    outputs: int
    """How many of its last tokens must give logits."""


class Scheduler:
    """First come, first served. When pages run out, the newest request gives its pages up and is recomputed later."""

    def __init__(self, pool: PagePool, *, max_batch_tokens: int, max_running: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._pool = pool
        self._max_batch_tokens = max_batch_tokens
        self._max_running = min(max_running, max_batch_tokens)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._pool.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """Every sequence that it returns has pages for all its tokens."""
        self._make_room()
        chunks: list[Chunk] = []
        rows = self._max_batch_tokens
        # Only the newest can be in the middle of its prompt, so those that are decoding are never starved.
        while rows and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            size = min(sequence.uncached, rows)
            outputs = min(size, max(0, sequence.cached + size - sequence.skippable))
            chunks.append(Chunk(sequence, size, size == sequence.uncached, outputs))
            rows -= size
        return chunks

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) <= self._pool.room(sequence):
                self._pool.resize(sequence, len(sequence.tokens))
                index += 1
            else:
                self.waiting.appendleft(self.running.pop())
                self._pool.release(self.waiting[0])
                self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        sequence = self.waiting[0]
        self._pool.take_prefix(sequence)
        # A spare page for each running request keeps the newcomer from being preempted at once.
        needed = len(sequence.tokens) + PAGE_SIZE * len(self.running)
        if needed > self._pool.room(sequence) or self._next_page_is_coming(sequence):
            self._pool.release(sequence)
            return False
        self._pool.resize(sequence, len(sequence.tokens))
        if not sequence.admission:
            cached_tokens = min(sequence.cached, len(sequence.request.prompt_ids))
            sequence.admission = Admission(cached_tokens, time.monotonic() - sequence.arrived_s)
        self.running.append(self.waiting.popleft())
        return True

    def _next_page_is_coming(self, sequence: Sequence) -> bool:
        """Whether this step prefills the same prompt or much of it, so that waiting a step saves computing it twice."""
        skippable = sequence.skippable // PAGE_SIZE * PAGE_SIZE
        end = min(sequence.cached + 2 * PAGE_SIZE, skippable)
        # One page is worth the wait only for the samples of one prompt, of which there may be many.
        compared = end if end == sequence.cached + 2 * PAGE_SIZE else len(sequence.tokens)
        return end > sequence.cached and any(
            other.cached < end
            and other.request.scope == sequence.request.scope
            and other.tokens[:compared] == sequence.tokens[:compared]
            for other in self.running
        )
