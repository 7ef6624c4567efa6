"""Which of the running sequences a step computes, and how many tokens of each."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass

from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.prefill_budget import PrefillBudget
from draftmesh.services.worker.engine.slots import best_priorities
from draftmesh.services.worker.engine.time_shares import Lane, TimeShares
from draftmesh.services.worker.sequence import Sequence

# A lane is light while it has at most this many sequences, each with at most this many tokens to prefill.
_LIGHT_SEQUENCES, _LIGHT_TOKENS = 8, 512
_PREFILL_TURNS = 16  # One in this many steps that prefill ignores priorities, so that no prompt starves.
_NOMINAL_CURVE = {1: 0.02, 4: 0.02, 64: 0.25}  # An engine that has measured no costs shares its time by these.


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


class StepPlanner:
    """Sizes a step by what it costs those who wait for it.

    `TimeShares` says which lanes take part. The light lanes of the best level go first, as if they were alone. All the
    others share a turn, whose time is a multiple of what the first take to decode. Background work keeps its steps
    short even when it is alone, since whoever comes next must wait for the step that is running.
    """

    def __init__(
        self,
        pool: PagePool,
        max_rows: int,
        budget: PrefillBudget | None,
        rows_until_progress: Callable[[Sequence], int],
    ) -> None:
        self.prefill_s = 0.0
        """The time that the prefill budget predicted for the last step's prompt rows."""
        self.spare_rows = 0
        """How many draft nodes the last step has room and time for."""
        self._pool, self._max_rows = pool, max_rows
        self._is_measured = budget is not None
        self._budget = budget or PrefillBudget(StepCost(_NOMINAL_CURVE, 0))
        self._rows_until_progress = rows_until_progress
        self._shares = TimeShares()
        self._chunks: list[Chunk] = []
        self._lanes: dict[Sequence, Lane] = {}
        self._chunk_s: dict[Sequence, float] = {}
        """The predicted time of each chunk of the last step that prefills."""
        self._steps = self._prefill_turn = 0

    def plan(self, running: list[Sequence]) -> list[Chunk]:
        self._chunks, self._chunk_s, self.prefill_s = [], {}, 0.0
        self._steps += 1
        first, others = self._divide(running)
        is_brief = self._is_measured and all(sequence.is_background for sequence in first)
        limit_s = self._budget.background_s() if is_brief else math.inf
        reserved = min(self._max_rows // 2, sum(sequence.uncached for sequence in others))
        left_s = self._add(first, self._max_rows - reserved, limit_s)
        if others:
            contexts = [len(chunk.sequence.tokens) for chunk in self._chunks if chunk.sequence.is_decoding]
            left_s = self._add(others, self._max_rows, min(self._budget.turn_s(contexts), limit_s))
        self._prefill_turn = self._prefill_turn + 1 if self._chunk_s else 0
        self.spare_rows = self._max_rows - sum(chunk.size for chunk in self._chunks)
        if left_s < math.inf:
            self.spare_rows = max(0, min(self.spare_rows, int(left_s / self._budget.row_s(0))))
        return self._chunks

    def charge(self, drafts: Mapping[Sequence, Sized]) -> float:
        """Books the last step with its draft nodes, before it is committed. Returns its predicted seconds.

        A lane pays what its chunks would take alone. One that yields pays only what they add to the better lanes'.
        """
        levels, step_s = self._shares.levels, self._seconds(self._chunks, drafts)
        parts: dict[Lane, float] = {}
        if len(levels) > 1:
            by_lane, best = defaultdict[Lane, list[Chunk]](list), min(levels.values())
            for chunk in self._chunks:
                by_lane[self._lanes[chunk.sequence]].append(chunk)
            parts = {lane: self._seconds(chunks, drafts) for lane, chunks in by_lane.items()}
            if yielding := [lane for lane in parts if levels[lane] > best]:
                better = (chunk for lane, chunks in by_lane.items() if levels[lane] == best for chunk in chunks)
                scale = max(0, step_s - self._seconds(better, drafts)) / sum(parts[lane] for lane in yielding)
                parts |= {lane: scale * parts[lane] for lane in yielding}
        self._shares.charge(step_s, parts, max(step_s, self._budget.horizon_s()))
        return step_s

    def _seconds(self, chunks: Iterable[Chunk], drafts: Mapping[Sequence, Sized]) -> float:
        contexts, nodes, prefill_s = [], [], 0.0
        for chunk in chunks:
            prefill_s += self._chunk_s.get(chunk.sequence, 0)
            if chunk.final:
                contexts.append(len(chunk.sequence.tokens))
                nodes.append(len(drafts.get(chunk.sequence, ())))
        return self._budget.step_s(contexts, nodes, prefill_s)

    def _divide(self, running: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that go first and those that share a turn. The rest sit this step out."""
        self._lanes = {each: self._lanes.get(each) or Lane.of(each.request.tenant, each.priority) for each in running}
        lanes = defaultdict[Lane, list[Sequence]](list)
        for sequence, lane in self._lanes.items():
            lanes[lane].append(sequence)
        light = {lane for lane, own in lanes.items() if len(lanes) > 1 and _is_light(own)}
        resting = self._shares.resting(lanes, light)
        if len(lanes) < 2:
            return running, []
        best = min(self._shares.levels.values())
        leading = {lane for lane in lanes if self._shares.levels[lane] == best} - resting
        leading = leading & light or leading
        return (
            [sequence for sequence, lane in self._lanes.items() if lane in leading],
            [sequence for sequence, lane in self._lanes.items() if lane not in leading and lane not in resting],
        )

    def _add(self, sequences: list[Sequence], max_rows: int, limit_s: float) -> float:
        """Adds chunks until the step has `max_rows`, or they take `limit_s`. Returns the seconds that are left."""
        budget = self._budget
        decoding = [sequence for sequence in sequences if sequence.is_decoding]
        prefilling = self._in_order([sequence for sequence in sequences if not sequence.is_decoding])
        if limit_s < math.inf:
            wanted_s = sum(sequence.uncached * budget.row_s(sequence.cached) for sequence in prefilling)
            decoding = self._longest_waiting(decoding, limit_s - min(wanted_s, limit_s / 2))
        for sequence in decoding:
            self._chunks.append(_chunk(sequence, 1))
            sequence.last_step = self._steps
        contexts = [len(sequence.tokens) for sequence in decoding]
        left_s = limit_s - budget.decoding_s(contexts) if limit_s < math.inf else limit_s
        if not prefilling:
            return left_s
        rows = max_rows - sum(chunk.size for chunk in self._chunks)
        # Work that yields fills its limit. The gaps of its own streams matter less than its rate.
        allowed_s, used_s = budget.seconds(contexts) if self._is_measured and left_s == math.inf else left_s, 0.0
        for sequence in prefilling:
            size, row_s = min(self._pool.next_chunk(sequence), rows), budget.row_s(sequence.cached)
            if (size := int(min(size, max((allowed_s - used_s) / row_s, sequence is prefilling[0])))) <= 0:
                break
            self._chunks.append(_chunk(sequence, size))
            self._chunk_s[sequence] = size * row_s
            rows, used_s = rows - size, used_s + size * row_s
        self.prefill_s += used_s
        return left_s - used_s

    def _longest_waiting(self, decoding: list[Sequence], limit_s: float) -> list[Sequence]:
        """Returns as many as can decode within `limit_s` and the step's free rows, and at least one."""
        rows = self._max_rows - sum(chunk.size for chunk in self._chunks)
        if len(decoding) <= rows and self._budget.decoding_s([len(each.tokens) for each in decoding]) <= limit_s:
            return decoding
        decoding = sorted(decoding, key=lambda sequence: sequence.last_step)[:rows]
        contexts = [len(sequence.tokens) for sequence in decoding]
        count = bisect.bisect(range(len(contexts)), limit_s, key=lambda n: self._budget.decoding_s(contexts[: n + 1]))
        return decoding[: max(1, count)]

    def _in_order(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Alternates between oldest-first and shortest-first, so that neither long nor short prompts starve.

        A prompt goes behind the others if its tenant has one of a better priority.
        """
        if len(prefilling) < 2:
            return prefilling
        if self._prefill_turn % 2:
            prefilling.sort(key=self._rows_until_progress)
        if self._prefill_turn % _PREFILL_TURNS != _PREFILL_TURNS - 2:
            best = best_priorities(prefilling)
            prefilling.sort(key=lambda sequence: sequence.priority - best[sequence.request.tenant])
        return prefilling


def _is_light(sequences: list[Sequence]) -> bool:
    return len(sequences) <= _LIGHT_SEQUENCES and all(sequence.uncached <= _LIGHT_TOKENS for sequence in sequences)


def _chunk(sequence: Sequence, size: int) -> Chunk:
    outputs = min(size, max(0, sequence.cached + size - sequence.skippable))
    return Chunk(sequence, size, size == sequence.uncached, outputs)
