"""The messages and tools of /api/chat, as turns."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Raw

from draftmesh.services.gateway.api.client_chat import Turn
from draftmesh.services.gateway.api.files.attachments import IMAGE, Piece
from draftmesh.services.gateway.generation.messages import (
    MAX_CALLS,
    MAX_PARTS,
    CalledFunction,
    Label,
    Message,
    ToolCall,
)
from draftmesh.services.gateway.generation.tools import Function, Tool, read_schema

Images = Annotated[list[str], Meta(max_length=MAX_PARTS, description="No model here can be shown one.")]
_ROLES = ("system", "user", "assistant", "tool", "developer", "thinking")


class OllamaTool(msgspec.Struct, frozen=True):
    function: Function
    type: Literal["function", ""] | None = None

    def as_tool(self) -> Tool:
        """Ollama's Go client sends what a schema leaves out as null, and a missing type as an empty string."""
        schema = read_schema(self.function.parameters, "tools") or {}
        given = {key: value for key, value in schema.items() if value is not None and (key, value) != ("type", "")}
        if len(given) == len(schema):
            return Tool("function", self.function)
        parameters = Raw(msgspec.json.encode(given or None))
        return Tool("function", msgspec.structs.replace(self.function, parameters=parameters))


class OllamaFunctionCall(msgspec.Struct, frozen=True):
    name: Label
    arguments: Annotated[Raw, Meta(description="An object.")] = msgspec.field(default_factory=Raw)
    index: int | None = None

    @property
    def arguments_json(self) -> str:
        """Clients that convert a history from OpenAI's form may leave the object inside a string."""
        text = bytes(self.arguments).decode(errors="replace")
        return msgspec.json.decode(text, type=str) if text.startswith('"') else "" if text == "null" else text


class OllamaToolCall(msgspec.Struct, frozen=True):
    function: OllamaFunctionCall
    id: Label | None = None

    def as_call(self, default_id: str) -> ToolCall:
        return ToolCall(CalledFunction(self.function.name, self.function.arguments_json), self.id or default_id)


class OllamaMessage(msgspec.Struct, frozen=True):
    role: Annotated[Label, Meta(description="system, user, assistant or tool, in any case.")]
    content: str | None = None
    thinking: str | None = None
    images: Images | None = None
    tool_calls: Annotated[list[OllamaToolCall], Meta(max_length=MAX_CALLS)] | None = None
    tool_name: Label | None = None
    tool_call_id: Label | None = None

    def __post_init__(self) -> None:
        if self.role.lower() not in _ROLES:
            raise ValueError(f"The role must be system, user, assistant or tool, not {self.role!r:.40}")
        if self.tool_calls and self.role.lower() != "assistant":
            raise ValueError("Only an assistant's message can have `tool_calls`")


def pieces_of(text: str | None, images: Sequence[str] | None) -> list[Piece]:
    return [text or "", *[IMAGE] * len(images or ())]


def turns_of(messages: Sequence[OllamaMessage]) -> list[Turn]:
    """Most of Ollama's clients drop a call's id, which templates need, so a call gets one from its place."""
    turns: list[Turn] = []
    unanswered: list[ToolCall] = []
    thought = ""
    for given in messages:
        role = given.role.lower()
        if role == "thinking":  # Continue sends an answer's reasoning as a message of its own.
            thought += given.content or ""
            continue
        if role == "assistant":
            calls = [call.as_call(f"call_{len(turns)}_{i}") for i, call in enumerate(given.tool_calls or ())]
            message = Message("assistant", "", calls, reasoning_content=given.thinking or thought)
            unanswered = list(calls)
        elif role == "tool":
            message = _result(given, unanswered)
        else:
            message = Message(cast("Any", role), "")
        turns.append(Turn(message, pieces_of(given.content, given.images)))
        thought = ""
    return turns


def _result(given: OllamaMessage, unanswered: list[ToolCall]) -> Message:
    """Takes the result's call out of `unanswered`: the one with its id, or else the first that its name allows."""
    by_id = [call for call in unanswered if call.id == given.tool_call_id]
    by_name = [call for call in unanswered if (given.tool_name or call.function.name) == call.function.name]
    if not (call := next(iter(by_id + by_name), None)):
        return Message("tool", "", tool_call_id=given.tool_call_id, name=given.tool_name)
    unanswered.remove(call)
    return Message("tool", "", tool_call_id=call.id, name=call.function.name)
