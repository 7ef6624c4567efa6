"""A chat's messages in the terms of no API, and as chat templates take them."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError

MAX_CALLS = 128
MAX_DEPTH = 100
MAX_PARTS = 4096
# Claude Code sends this line, which changes with each request and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Label = Annotated[str, Meta(max_length=256)]


class ChatOptions(NamedTuple):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = {}  # noqa: RUF012 - never changed
    effort: Effort | None = None
    """How much to reason; None leaves that to the template."""


class TextPart(msgspec.Struct, frozen=True):
    type: Literal["text"]
    text: str


class CalledFunction(msgspec.Struct, frozen=True):
    name: Label
    arguments: str


class ToolCall(msgspec.Struct, frozen=True):
    function: CalledFunction
    id: Label | None = None
    type: Literal["function"] | None = None

    def for_template(self) -> Json:
        """Templates take the arguments as an object, and would quote a string a second time."""
        name, text = self.function.name, self.function.arguments.strip()
        try:
            arguments = read_object(text or "{}", "`arguments`", "messages")
        except DraftmeshError:  # A call that was cut short comes back in the next turn.
            arguments = {"raw": text}
        return {"id": self.id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Meta(max_length=MAX_PARTS)] | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MAX_CALLS)] | None = None
    tool_call_id: Label | None = None
    name: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @property
    def chars(self) -> int:
        calls = (len(call.function.name) + len(call.function.arguments) for call in self.tool_calls or ())
        return len(self.role) + len(self.text) + len(self.reasoning_content or self.reasoning or "") + sum(calls)

    def for_template(self) -> Json:
        message: Json = {"role": self.role, "content": self.text}
        if self.role in ("system", "developer"):
            message = {"role": "system", "content": _BILLING_HEADER.sub("", self.text)}
        if self.role == "assistant" and (reasoning := self.reasoning_content or self.reasoning):
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.name:
            message["name"] = self.name
        return message


def read_object(source: str | Raw, what: str, param: str) -> Json:
    """Decodes JSON of any shape that is shallow enough for code that recurses, as templates do."""
    try:
        found = msgspec.json.decode(source, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DraftmeshError(f"{what} is not a JSON object: {error}.", param=param) from None
    level: list[object] = [found]
    for _ in range(MAX_DEPTH):
        if not (level := [member for value in level for member in _members(value)]):
            return found
    raise DraftmeshError(f"{what} nests more than {MAX_DEPTH} levels deep.", param=param)


def _members(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
