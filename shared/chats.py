"""Recorded messages and answers, in the forms of OpenAI, Anthropic and ShareGPT."""

import json
from contextlib import suppress
from typing import Any

import msgspec

_ASSISTANTS = ("assistant", "gpt", "chatgpt", "model")


class Part(msgspec.Struct):
    """A piece of content, an item of a response's output, or a called function."""

    text: str | None = None
    thinking: str | None = None
    content: "str | list[Part] | dict[str, Any] | None" = None
    name: str | None = None
    arguments: Any = None
    input: Any = None

    @property
    def is_call(self) -> bool:
        return self.name is not None and (self.arguments, self.input) != (None, None)

    @property
    def written(self) -> str:
        """The part as text. A tool call is always written as the same JSON, whatever form the log gave it."""
        if not self.is_call:
            return self.text or self.thinking or ("" if isinstance(self.content, dict) else joined(self.content))
        arguments = self.input if self.arguments is None else self.arguments
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        return json.dumps({"name": self.name, "arguments": arguments}, ensure_ascii=False, default=str)


class RecordedCall(msgspec.Struct):
    function: Part | None = None


class RecordedMessage(msgspec.Struct):
    role: str | None = None
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[RecordedCall] | None = None
    function_call: Part | None = None
    speaker: str | None = msgspec.field(name="from", default=None)
    value: str | list[Part] | None = None

    def __post_init__(self) -> None:
        if self.role is None and self.speaker is None:
            raise ValueError("Object missing required field `role`")

    @property
    def is_answer(self) -> bool:
        return (self.role or self.speaker) in _ASSISTANTS

    @property
    def text(self) -> str:
        calls = filter(None, [self.function_call, *(call.function for call in self.tool_calls or ())])
        pieces = [self.reasoning_content, joined(self.content or self.value), *(call.written for call in calls)]
        return "\n".join(filter(None, pieces))


def joined(content: str | list[Part] | None) -> str:
    """Joins the parts of a message. Text parts are concatenated; reasoning and tool calls get lines of their own."""
    if not isinstance(content, list):
        return content or ""
    text, was_apart = "", False
    for part in content:
        if written := part.written:
            is_apart = part.text is None
            text += "\n" * (bool(text) and (is_apart or was_apart)) + written
            was_apart = is_apart
    return text
