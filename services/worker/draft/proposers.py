"""Models that propose tokens: their interface, a draft model, and the served model's own MTP head.

Those two read only the end of a request's text, because the text sources draft from all of it. So each request has a
slot of a fixed size in their KV cache, and they read nothing until they are asked for a guess.
"""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.draft.questions import Shape
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.draft.step_cost import StepCost, measure_step_cost
from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, Floats
from draftmesh.services.worker.runners.cpu.draft_runner import DraftRunner
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import PROPOSER_ROWS, PROPOSER_SLOT_TOKENS, PROPOSER_SLOTS

__all__ = [
    "MAX_NODES",
    "MAX_PATH",
    "DraftModel",
    "Logits",
    "MtpProposer",
    "Path",
    "Proposer",
    "Shape",
    "Slot",
    "SlottedProposer",
]

MAX_PATH = 16
"""The deepest node at which a proposer is run."""
MAX_NODES = 6
"""The most nodes of one request in a pass."""
_ASSUMED_PASS_S = 2e-4
_OPENING = 256  # A slot starts, or restarts, with this many tokens of the text.
_COVERAGE = 0.98  # A draft model scores the tokens up to the id that covers this share of the recent text.
_SINKS = 4  # The first tokens of a text are attention sinks, so a draft model always keeps them.

Path = tuple[int, ...]
"""The tokens from the end of a request's text to a node of its draft. The root's path is empty."""


class Logits(NamedTuple):
    """A proposer's logits at one node, at temperature 1."""

    values: Floats  # [column]
    ids: NDArray[np.int32] | None = None
    """Each column's token, if the proposer scores only some tokens. Otherwise a column's number is its token."""


@dataclass
class Slot:
    number: int
    settled: int = 0
    """How many rows of the slot's KV cache hold the request's real text, and not guesses."""


@dataclass
class _DraftModelSlot(Slot):
    first: int = _SINKS
    """The index of the request's token that follows the attention sinks in the draft model's context."""
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    """The token ids in the draft model's KV cache."""
    vocabulary: int = 0
    """How many of the first token ids are scored in this step."""


@dataclass
class _HeadSlot(Slot):
    hidden: deque[Floats] = field(default_factory=deque)
    """The served model's most recent hidden states, up to the request's token number `end`."""
    end: int = 0
    unread: int = 0
    """How many states at the end of `hidden` the head has not read into its KV cache yet."""
    drafted: list[Floats] = field(default_factory=list)
    """The head's own hidden state after its last guess, which is the input of the next guess."""


OwnSlot = TypeVar("OwnSlot", bound=Slot)


class Proposer(ABC):
    """In each step, a request's first node is the root, no node comes twice, and parents come as `shape` says.

    A path may hold any token of the served model, because the text sources propose nodes too.
    """

    source: int
    """The proposer's index in `SOURCES`. A worker may have a trained head and one other proposer."""
    shape = Shape.CHAIN
    hidden_layers: tuple[int, ...] = ()
    """The layers of the served model whose hidden states `note` reads."""
    reads_prompts = True
    """Whether `note` wants every row. If not, it is called only when its last row is one that gave logits."""
    reads_served_cache = False
    """Whether `logits` reads the served model's keys and values."""
    fixed_passes = 3
    """The passes in each step, if drafts have a fixed size."""

    def measure_cost(self) -> StepCost:
        """Returns the time of a pass by its rows. Every pass corrects it, so a small model need not be timed."""
        return StepCost({1: _ASSUMED_PASS_S, MAX_NODES: 1.25 * _ASSUMED_PASS_S, 4 * MAX_NODES: 4 * _ASSUMED_PASS_S}, 0)

    def applies(self, sequence: Sequence) -> bool:
        """Whether the proposer can guess for a request in this step."""
        return True

    def rows(self, sequence: Sequence, paths: list[Path]) -> int:
        """Returns how many rows `logits` would run for these nodes, or 0 if the proposer cannot guess there."""
        return len(paths)

    @abstractmethod
    def logits(self, asked: dict[Sequence, list[Path]]) -> list[Logits]:
        """Returns the logits that follow each path, in the order of `asked`. They are valid until the next call."""

    def note(self, sequence: Sequence, position: int, output: StepOutput, rows: list[int]) -> None:  # noqa: B027
        """Notes that `rows` of the served model's `output` hold the sequence's tokens from `position` on.

        If the last of them gave logits, `sequence.tokens` ends with the token that was sampled from those.
        """

    def close(self, sequence: Sequence) -> None:  # noqa: B027
        """Frees whatever the proposer holds for a finished sequence."""


class SlottedProposer(Proposer, Generic[OwnSlot]):
    """Gives each request a slot of a fixed size in the proposer's KV cache."""

    def __init__(self, runner: Runner, slot_type: type[OwnSlot]) -> None:
        self.runner = runner
        self._slot_type = slot_type
        capacity = runner.capacity
        pages = min(capacity.pages, capacity.window_pages or capacity.pages)
        self._pages = min(PROPOSER_SLOT_TOKENS // PAGE_SIZE, capacity.max_model_len // PAGE_SIZE, pages)
        self._context = self._pages * PAGE_SIZE - MAX_PATH
        self._opening = min(_OPENING, self._context // 2)
        most = min(PROPOSER_SLOTS, capacity.states // 2 or PROPOSER_SLOTS)
        count = min(most, pages // self._pages) if self._opening > _SINKS else 0
        self._free = list(reversed(range(count)))
        self._kept_from_background = count // 4
        self._slots: dict[Sequence, OwnSlot] = {}

    def measure_cost(self) -> StepCost:
        return measure_step_cost(self.runner, PROPOSER_ROWS)

    def close(self, sequence: Sequence) -> None:
        if slot := self._slots.pop(sequence, None):
            self._free.append(slot.number)

    def _slot(self, sequence: Sequence) -> OwnSlot | None:
        if sequence not in self._slots and len(self._free) > self._kept_from_background * sequence.is_background:
            self._slots[sequence] = self._slot_type(self._free.pop())
        return self._slots.get(sequence)

    def _add(self, batch: Batch, slot: Slot, cached: int, tokens: "array[int] | list[int]") -> None:
        batch.add(self._pages_of(slot), cached, tokens, outputs=1)

    def _pages_of(self, slot: Slot) -> range:
        return range(slot.number * self._pages, (slot.number + 1) * self._pages)


class DraftModel(SlottedProposer[_DraftModelSlot]):
    """A smaller model as a proposer. Recurrent layers cannot undo a guess, so guesses run on a copy of their state."""

    source = SOURCES.index("draft_model")

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, _DraftModelSlot)
        self._is_recurrent = bool(runner.capacity.states)
        self.shape = Shape.CHAIN if self._is_recurrent else Shape.TREE

    def rows(self, sequence: Sequence, paths: list[Path]) -> int:
        stem, nodes = _branches(paths)
        if len(stem) + len(nodes) > MAX_PATH or not (slot := self._slot(sequence)):
            return 0
        text, cached = self._plan(slot, sequence, stem)
        return len(text) - cached + len(nodes)

    def logits(self, asked: dict[Sequence, list[Path]]) -> list[Logits]:
        batch, rows = Batch(self._pages), []
        for sequence, paths in asked.items():
            row_of = self._add_tree(batch, sequence, paths)
            rows.append([row_of[path] for path in paths])
        sizes = [self._slots[sequence].vocabulary for sequence in asked]
        runner = self.runner
        outputs = (
            runner.run_for(batch, max(sizes)) if isinstance(runner, DraftRunner) else runner.run(batch)
        ).sequences
        return [
            Logits(output.logits[row, :size])
            for output, own, size in zip(outputs, rows, sizes, strict=True)
            for row in own
        ]

    def _add_tree(self, batch: Batch, sequence: Sequence, paths: list[Path]) -> dict[Path, int]:
        """Adds the rows that lead to `paths`, and returns the number of each one's output."""
        slot, (stem, nodes) = self._slots[sequence], _branches(paths)
        text, cached = self._plan(slot, sequence, stem)
        if not stem:
            slot.vocabulary = self._vocabulary_for(text)
        state = 2 * slot.number + bool(stem) if self._is_recurrent else 0
        if len(stem) == 1 and self._is_recurrent:
            batch.state_moves.extend([state - 1, state, -1])
        row_of = {path: row for row, path in enumerate([stem, *nodes])}
        parents = [row_of[path[:-1]] - 1 for path in nodes]
        last_id = self.runner.vocab_size - 1  # The served model may have more rows for padding or for added tokens.
        batch.add(
            self._pages_of(slot),
            cached,
            [min(token, last_id) for token in text[cached:]],
            [min(path[-1], last_id) for path in nodes],
            parents,
            outputs=len(row_of),
            state=state,
        )
        slot.settled = len(text) - len(stem)
        # The first nodes form a chain, so the cache holds them just as it would hold text.
        text.extend(path[-1] for node, path in enumerate(nodes) if len(path) == len(stem) + node + 1)
        slot.tokens = text
        return row_of

    def _vocabulary_for(self, text: "array[int]") -> int:
        """Returns how many of the first token ids are worth scoring after `text`. The text sources guess the others."""
        size = self.runner.vocab_size
        if not isinstance(self.runner, DraftRunner):
            return size
        recent = text[-_OPENING:]
        rank = int(_COVERAGE * (len(recent) - 1))
        return self.runner.whole_parts(max(size // 3, int(np.partition(recent, rank)[rank]) + 1))

    def _plan(self, slot: _DraftModelSlot, sequence: Sequence, path: Path) -> tuple["array[int]", int]:
        """Returns the tokens that the slot must hold for this path, and how many of them are cached already."""
        length = len(sequence.tokens) - slot.first + _SINKS
        if length > self._context or length - slot.settled > self._opening:
            slot.first, slot.settled, slot.tokens = len(sequence.tokens) - self._opening + _SINKS, 0, array("i")
        text = sequence.tokens[:_SINKS] + sequence.tokens[slot.first :] + array("i", path)
        if self._is_recurrent:
            return text, len(text) - 1 if path else slot.settled
        cached = slot.settled
        while cached < min(len(slot.tokens), len(text)) and slot.tokens[cached] == text[cached]:
            cached += 1
        return text, min(cached, len(text) - 1)


def _branches(paths: list[Path]) -> tuple[Path, list[Path]]:
    """Returns the stem that all `paths` share, and the nodes from there to each.

    The nodes start with the longest chain through the first paths, which are the likeliest.
    """
    if len(paths) == 1:
        return paths[0], []
    first, last, shared = min(paths), max(paths), 0
    while shared < len(first) and first[shared] == last[shared]:
        shared += 1
    chain = paths[0]
    for path in paths:
        if path[: len(chain)] == chain:
            chain = path
    nodes = dict.fromkeys(path[:end] for path in (chain, *paths) for end in range(shared + 1, len(path) + 1))
    return first[:shared], list(nodes)


class MtpProposer(SlottedProposer[_HeadSlot]):
    """The served model's MTP head as a proposer.

    Each input row is a token and the hidden state before it. That state is the served model's for real text, and the
    head's own after a guess.
    """

    source = SOURCES.index("mtp")
    hidden_layers: tuple[int, ...] = (LAST_LAYER,)

    def __init__(self, head: Runner, embedded_tokens: int) -> None:
        """The head can read `embedded_tokens` different tokens, though it scores only the first `head.vocab_size`."""
        super().__init__(head, _HeadSlot)
        self._embedded_tokens = embedded_tokens

    def note(self, sequence: Sequence, position: int, output: StepOutput, rows: list[int]) -> None:
        if not (slot := self._slot(sequence)):
            return
        if position != slot.end:  # The prefix cache holds no hidden states.
            slot.hidden.clear()
            slot.settled = slot.unread = 0
        slot.hidden.extend(np.hstack([output.hidden(rows[-self._opening :], layer) for layer in self.hidden_layers]))
        while len(slot.hidden) > self._opening:
            slot.hidden.popleft()
        slot.end, slot.unread = position + len(rows), slot.unread + len(rows)
        if slot.unread > self._opening or slot.settled + slot.unread > self._context:
            slot.settled, slot.unread = 0, len(slot.hidden)

    def rows(self, sequence: Sequence, paths: list[Path]) -> int:
        slot, [path] = self._slots.get(sequence), paths
        if not slot or slot.end != len(sequence.tokens) - 1 or max(path, default=0) >= self._embedded_tokens:
            return 0
        return 1 if path else slot.unread

    def logits(self, asked: dict[Sequence, list[Path]]) -> list[Logits]:
        batch, inputs = Batch(self._pages), list[Floats]()
        for sequence, [path] in asked.items():
            slot = self._slots[sequence]
            if path:
                inputs += slot.drafted
                self._add(batch, slot, slot.settled + len(path) - 1, [path[-1]])
            else:
                inputs += list(slot.hidden)[-slot.unread :]
                self._add(batch, slot, slot.settled, sequence.tokens[-slot.unread :])
                slot.settled, slot.unread = slot.settled + slot.unread, 0
        batch.input_hidden = np.array(inputs)
        output = self.runner.run(batch)
        for sequence, hidden in zip(asked, output.hidden(batch.output_rows), strict=True):
            self._slots[sequence].drafted = [hidden]
        return [Logits(each.logits[0]) for each in output.sequences]
