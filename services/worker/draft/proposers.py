"""Models that propose tokens: a draft model, or the served model's own MTP head.

Both read only the end of a request's text, because the text sources draft from all of it. So each request has a slot
of a fixed size in their KV cache, and they read nothing until they are asked for a guess.
"""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, Floats
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.sequence import Sequence

MAX_PATH = 16
"""The deepest node at which a proposer is run."""
_SLOTS = 32
_CONTEXT = 1024  # A slot holds this many tokens. When it is full, the proposer restarts from the end of the text.
_OPENING = 256  # A slot starts, or restarts, with this many tokens of the text.
_SINKS = 4  # The first tokens of a text are attention sinks, so a draft model always keeps them.


@dataclass
class _Slot:
    number: int
    settled: int = 0
    """How many rows of the slot's KV cache hold the request's real text, and not guesses."""


@dataclass
class _DraftModelSlot(_Slot):
    first: int = _SINKS
    """The index of the request's token that follows the attention sinks in the draft model's context."""
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    """The token ids in the draft model's KV cache."""


@dataclass
class _HeadSlot(_Slot):
    hidden: deque[Floats] = field(default_factory=deque)
    """The served model's most recent hidden states, up to the request's token number `end`."""
    end: int = 0
    unread: int = 0
    """How many states at the end of `hidden` the head has not read into its KV cache yet."""
    drafted: list[Floats] = field(default_factory=list)
    """The head's own hidden state after its last guess, which is the input of the next guess."""


Slot = TypeVar("Slot", bound=_Slot)


class Proposer(ABC):
    source: int
    can_skip = False
    """Whether the proposer can run at any node.

    If not, it starts at the root in each step, and goes from a node to its child.
    """

    hidden_layers: tuple[int, ...] = ()
    """The layers of the served model whose hidden states `note` reads."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    @abstractmethod
    def rows(self, sequence: Sequence, path: list[int]) -> int:
        """Returns how many rows `logits` would run for this path, or 0 if the proposer cannot guess there."""

    @abstractmethod
    def logits(self, paths: dict[Sequence, list[int]]) -> list[Floats]:
        """Returns the logits that follow each sequence's text and path. They are valid until the next call."""

    def note(self, sequence: Sequence, position: int, output: StepOutput, rows: list[int]) -> None:  # noqa: B027
        """Notes that `rows` of the served model's `output` hold the sequence's tokens from `position` on."""

    @abstractmethod
    def close(self, sequence: Sequence) -> None:
        """Frees whatever the proposer holds for a finished sequence."""


class _SlottedProposer(Proposer, Generic[Slot]):
    """Gives each request a slot of a fixed size in the proposer's KV cache."""

    def __init__(self, runner: Runner, slot_type: type[Slot]) -> None:
        super().__init__(runner)
        self._slot_type = slot_type
        capacity = runner.capacity
        pages = min(capacity.pages, capacity.window_pages or capacity.pages)
        self._pages = min(_CONTEXT // PAGE_SIZE, capacity.max_model_len // PAGE_SIZE, pages)
        self._context = self._pages * PAGE_SIZE - MAX_PATH
        self._opening = min(_OPENING, self._context // 2)
        count = min(_SLOTS, pages // self._pages, capacity.states // 2 or _SLOTS) if self._opening > _SINKS else 0
        self._free = list(reversed(range(count)))
        self._slots: dict[Sequence, Slot] = {}

    def close(self, sequence: Sequence) -> None:
        if slot := self._slots.pop(sequence, None):
            self._free.append(slot.number)

    def _slot(self, sequence: Sequence) -> Slot | None:
        if sequence not in self._slots and self._free:
            self._slots[sequence] = self._slot_type(self._free.pop())
        return self._slots.get(sequence)

    def _add(self, batch: Batch, slot: _Slot, cached: int, tokens: "array[int] | list[int]", state: int = 0) -> None:
        pages = range(slot.number * self._pages, (slot.number + 1) * self._pages)
        batch.add(pages, cached, tokens, outputs=1, state=state)


class DraftModel(_SlottedProposer[_DraftModelSlot]):
    """A smaller model as a proposer. Recurrent layers cannot undo a guess, so guesses run on a copy of their state."""

    source = SOURCES.index("draft_model")

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, _DraftModelSlot)
        self.can_skip = not runner.capacity.states

    def rows(self, sequence: Sequence, path: list[int]) -> int:
        if not (slot := self._slot(sequence)):
            return 0
        text, cached = self._plan(slot, sequence, path)
        return len(text) - cached

    def logits(self, paths: dict[Sequence, list[int]]) -> list[Floats]:
        batch, last_id = Batch(self._pages), self.runner.vocab_size - 1
        for sequence, path in paths.items():
            slot = self._slots[sequence]
            text, cached = self._plan(slot, sequence, path)
            slot.tokens, slot.settled = text, len(text) - len(path)
            state = 0 if self.can_skip else 2 * slot.number + bool(path)
            if len(path) == 1 and not self.can_skip:
                batch.state_moves.extend([state - 1, state, -1])
            # The served model may have more rows for padding or for added tokens.
            self._add(batch, slot, cached, [min(token, last_id) for token in text[cached:]], state)
        return [each.logits[0] for each in self.runner.run(batch).sequences]

    def _plan(self, slot: _DraftModelSlot, sequence: Sequence, path: list[int]) -> tuple["array[int]", int]:
        """Returns the tokens that the slot must hold for this path, and how many of them are cached already."""
        length = len(sequence.tokens) - slot.first + _SINKS
        if length > self._context or length - slot.settled > self._opening:
            slot.first, slot.settled, slot.tokens = len(sequence.tokens) - self._opening + _SINKS, 0, array("i")
        text = sequence.tokens[:_SINKS] + sequence.tokens[slot.first :] + array("i", path)
        if not self.can_skip:
            return text, len(text) - 1 if path else slot.settled
        cached = slot.settled
        while cached < min(len(slot.tokens), len(text)) and slot.tokens[cached] == text[cached]:
            cached += 1
        return text, min(cached, len(text) - 1)


class MtpProposer(_SlottedProposer[_HeadSlot]):
    """The served model's MTP head as a proposer.

    Each input row is a token and the hidden state before it. That state is the served model's for real text, and the
    head's own after a guess.
    """

    source = SOURCES.index("mtp")
    hidden_layers = (LAST_LAYER,)

    def __init__(self, head: Runner, embedded_tokens: int) -> None:
        """The head can read `embedded_tokens` different tokens, though it scores only the first `head.vocab_size`."""
        super().__init__(head, _HeadSlot)
        self._embedded_tokens = embedded_tokens

    def note(self, sequence: Sequence, position: int, output: StepOutput, rows: list[int]) -> None:
        if not rows or not sequence.request.speculation or not (slot := self._slot(sequence)):
            return
        if position != slot.end:  # The prefix cache holds no hidden states.
            slot.hidden.clear()
            slot.settled = slot.unread = 0
        slot.hidden.extend(output.hidden(rows[-self._opening :]))
        while len(slot.hidden) > self._opening:
            slot.hidden.popleft()
        slot.end, slot.unread = position + len(rows), slot.unread + len(rows)
        if slot.unread > self._opening or slot.settled + slot.unread > self._context:
            slot.settled, slot.unread = 0, len(slot.hidden)

    def rows(self, sequence: Sequence, path: list[int]) -> int:
        slot = self._slots.get(sequence)
        if not slot or slot.end != len(sequence.tokens) - 1 or max(path, default=0) >= self._embedded_tokens:
            return 0
        return 1 if path else slot.unread

    def logits(self, paths: dict[Sequence, list[int]]) -> list[Floats]:
        batch, inputs = Batch(self._pages), list[Floats]()
        for sequence, path in paths.items():
            slot = self._slots[sequence]
            if path:
                inputs += slot.drafted
                self._add(batch, slot, slot.settled + len(path) - 1, path[-1:])
            else:
                inputs += list(slot.hidden)[-slot.unread :]
                self._add(batch, slot, slot.settled, sequence.tokens[-slot.unread :])
                slot.settled, slot.unread = slot.settled + slot.unread, 0
        batch.input_hidden = np.array(inputs)
        output = self.runner.run(batch)
        for sequence, hidden in zip(paths, output.hidden(batch.output_rows), strict=True):
            self._slots[sequence].drafted = [hidden]
        return [each.logits[0] for each in output.sequences]
