"""What a `Generation` yields: one `Admitted`, and an `Output` for each step of each choice."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec import Struct

from draftmesh.shared.wire import FinishReason, Logprobs

Finish = Literal[FinishReason, "tool_calls"]


class Admitted:
    """Backends have accepted every choice, so no refusal can follow. Outputs of early choices may precede it."""


class ScoredToken(NamedTuple):
    token: int
    offset: int
    """The number of characters of the choice's text before this token."""
    logprobs: Logprobs | None
    """The token's logprobs. The first token of a prompt has none."""


class SourcedText(Struct):
    """A token's text, and the source that drafted it; null if none did."""

    text: str
    source: str | None


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    arguments: str
    """The next part of the arguments' JSON."""
    name: str = ""
    id: str = ""
    """Only a call's first delta has the name and the id."""


Part = Text | Reasoning | ToolCallDelta


@dataclass(slots=True)
class Output:
    """What one step adds to a choice."""

    choice: int
    is_first: bool
    parts: list[Part] = field(default_factory=list)
    """The new reasoning, text and calls, in the order in which the model wrote them."""
    scored: list[ScoredToken] = field(default_factory=list)
    """An entry for each new token, if logprobs were asked for. The token's text may come in a later output."""
    sources: list[SourcedText] | None = None
    """All that the model wrote, markup included, cut into tokens, if sources were asked for."""
    finish_reason: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def tool_calls(self) -> list[ToolCallDelta]:
        """Returns the calls' deltas, joined so that each call has at most one."""
        deltas = (part for part in self.parts if isinstance(part, ToolCallDelta))
        calls = [list(own) for _, own in groupby(deltas, lambda delta: delta.index)]
        return [replace(own[0], arguments="".join(delta.arguments for delta in own)) for own in calls]

    def extend(self, later: "Output") -> None:
        self.parts += later.parts
        self.scored += later.scored
        self.finish_reason = later.finish_reason


Event = Admitted | Output
