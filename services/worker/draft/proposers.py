"""Models that propose tokens: a draft model, or the served model's own MTP head.

Both read only the end of a request's text, because the text sources draft from all of it. So each request has a slot
of a fixed size in their KV cache, and they read nothing until they are asked for a guess.
"""

from abc import ABC, abstractmethod
from array import array
from collections import deque
from dataclasses import dataclass, field

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.runners.base import Floats, Model, MtpHead
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch
from draftmesh.services.worker.sequence import Sequence

MAX_PATH = 16
"""The deepest node at which a proposer is run."""
_SLOTS = 32
_CONTEXT = 1024  # When a slot is full, it starts again.
_OPENING = 256  # The tokens that it starts with.
_SINKS = 4  # Attention needs a text's first tokens, whatever they say.


@dataclass
class _Slot:
    number: int
    settled: int = 0
    """How many rows of its cache hold the request's real text, and not guesses."""
    first: int = _SINKS
    """A draft model's: the token of the request at which it went on after the sinks."""
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    """A draft model's: what its cache holds."""
    hidden: deque[Floats] = field(default_factory=deque)
    """A head's: the served model's last hidden states, up to token number `end`."""
    end: int = 0
    unread: int = 0
    """A head's: how many of `hidden` are not in its cache."""
    drafted: Floats | None = None
    """A head's: its own hidden state after the last guess."""


class Proposer(ABC):
    source: int
    can_skip = False
    """It can be run at any node. Otherwise it starts at the root in each step, and goes from a node to its child."""

    def __init__(self, model: Model) -> None:
        self.model = model
        capacity = model.capacity
        pages = min(capacity.pages, capacity.window_pages or capacity.pages)
        self._pages = min(_CONTEXT // PAGE_SIZE, capacity.max_model_len // PAGE_SIZE, pages)
        self._context = self._pages * PAGE_SIZE - MAX_PATH
        self._opening = min(_OPENING, self._context // 2)
        count = min(_SLOTS, pages // self._pages, capacity.states // 2 or _SLOTS) if self._opening > _SINKS else 0
        self._free = list(reversed(range(count)))
        self._slots: dict[Sequence, _Slot] = {}

    @abstractmethod
    def rows(self, sequence: Sequence, path: list[int]) -> int:
        """How many rows `logits` would take, or 0 if it cannot be asked."""

    @abstractmethod
    def logits(self, paths: dict[Sequence, list[int]]) -> Floats:
        """[sequence, token], after each sequence's text and path."""

    def note(self, sequence: Sequence, position: int, rows: list[int]) -> None:  # noqa: B027
        """These `rows` of the served model's last pass are the sequence's tokens from `position` on."""

    def close(self, sequence: Sequence) -> None:
        if slot := self._slots.pop(sequence, None):
            self._free.append(slot.number)

    def _slot(self, sequence: Sequence) -> _Slot | None:
        if sequence not in self._slots and self._free:
            self._slots[sequence] = _Slot(self._free.pop())
        return self._slots.get(sequence)

    def _add(self, batch: Batch, slot: _Slot, cached: int, tokens: "array[int] | list[int]", state: int = 0) -> None:
        pages = range(slot.number * self._pages, (slot.number + 1) * self._pages)
        batch.add(pages, cached, tokens, outputs=1, state=state)


class DraftModel(Proposer):
    """Recurrent layers cannot take a guess back, so guesses run on a copy of their state."""

    source = SOURCES.index("draft_model")

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.can_skip = not model.capacity.states

    def rows(self, sequence: Sequence, path: list[int]) -> int:
        if not (slot := self._slot(sequence)):
            return 0
        text, cached = self._plan(slot, sequence, path)
        return len(text) - cached

    def logits(self, paths: dict[Sequence, list[int]]) -> Floats:
        batch, last_id = Batch(self._pages), self.model.vocab_size - 1
        for sequence, path in paths.items():
            slot = self._slots[sequence]
            text, cached = self._plan(slot, sequence, path)
            slot.tokens, slot.settled = text, len(text) - len(path)
            state = 0 if self.can_skip else 2 * slot.number + bool(path)
            if len(path) == 1 and not self.can_skip:
                batch.state_moves.extend([state - 1, state, -1])
            # The served model may have more rows for padding or for added tokens.
            self._add(batch, slot, cached, [min(token, last_id) for token in text[cached:]], state)
        return self.model.forward(batch)

    def _plan(self, slot: _Slot, sequence: Sequence, path: list[int]) -> tuple["array[int]", int]:
        """The text that the slot must hold, and how much of it is there."""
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


class MtpProposer(Proposer):
    """A row of the head is a token and the hidden state before it: the served model's, or in a guess its own."""

    source = SOURCES.index("mtp")

    def __init__(self, head: MtpHead) -> None:
        super().__init__(head.model)
        self._head = head

    def note(self, sequence: Sequence, position: int, rows: list[int]) -> None:
        if not sequence.request.speculation or not (slot := self._slot(sequence)):
            return
        if position != slot.end:  # The prefix cache holds no hidden states.
            slot.hidden.clear()
            slot.settled = slot.unread = 0
        slot.hidden.extend(self._head.served_hidden[row].copy() for row in rows[-self._opening :])
        while len(slot.hidden) > self._opening:
            slot.hidden.popleft()
        slot.end, slot.unread = position + len(rows), slot.unread + len(rows)
        if slot.unread > self._opening or slot.settled + slot.unread > self._context:
            slot.settled, slot.unread = 0, len(slot.hidden)

    def rows(self, sequence: Sequence, path: list[int]) -> int:
        slot = self._slots.get(sequence)
        if not slot or slot.end != len(sequence.tokens) - 1 or max(path, default=0) >= self._head.embedded_tokens:
            return 0
        return 1 if path else slot.unread

    def logits(self, paths: dict[Sequence, list[int]]) -> Floats:
        batch, head = Batch(self._pages), self._head
        for sequence, path in paths.items():
            slot, row = self._slots[sequence], len(batch.tokens)
            if path:
                head.inputs[row] = slot.drafted
                self._add(batch, slot, slot.settled + len(path) - 1, path[-1:])
            else:
                head.inputs[row : row + slot.unread] = list(slot.hidden)[-slot.unread :]
                self._add(batch, slot, slot.settled, sequence.tokens[-slot.unread :])
                slot.settled, slot.unread = slot.settled + slot.unread, 0
        logits = self.model.forward(batch)
        for sequence, hidden in zip(paths, head.outputs, strict=False):
            self._slots[sequence].drafted = hidden.copy()
        return logits
