"""What a `Generation` yields: one `Admitted`, and an `Output` for each step of each choice."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from draftmesh.shared.wire import FinishReason, Logprobs

Finish = Literal[FinishReason, "tool_calls"]


class Admitted:
    """Back ends have accepted every choice, so no refusal can follow. Outputs of early choices may precede it."""


class ScoredToken(NamedTuple):
    token: int
    offset: int
    """Characters of the choice's text before it."""
    logprobs: Logprobs | None
    """None for the first token of a prompt."""


class SourcedText(Struct):
    """A token's text, and the source that drafted it; null if none did."""

    text: str
    source: str | None


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    arguments: str
    """The next part of their JSON."""
    name: str = ""
    id: str = ""
    """Only a call's first delta has the name and the id."""


@dataclass(slots=True)
class Output:
    """What one step adds to a choice."""

    choice: int
    is_first: bool
    text: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    """One for each new token, if logprobs were asked for. Its text may come in a later output."""
    sources: list[SourcedText] | None = None
    """`text` again, cut into tokens, if sources were asked for."""
    finish_reason: Finish | None = None

    def extend(self, later: "Output") -> None:
        self.text += later.text
        self.scored += later.scored
        self.finish_reason = later.finish_reason
        for delta in later.tool_calls:
            if delta.index < len(self.tool_calls):
                self.tool_calls[delta.index].arguments += delta.arguments
            else:
                self.tool_calls.append(delta)


Event = Admitted | Output
