"""The tools that a request offers, and the conventions by which models write calls of them."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw

from draftmesh.services.gateway.asking.messages import Json, read_object
from draftmesh.shared.errors import DraftmeshError

MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 256 << 10
"""Of all the schemas in one request field."""


@dataclass(frozen=True)
class Convention:
    """A call is `{"name": …, <arguments_key>: {…}}`, between two tags if the convention has them."""

    arguments_key: str
    tags: tuple[str, str] | None = None
    parallel: bool = True


HERMES = Convention("arguments", ("<tool_call>", "</tool_call>"))
LLAMA = Convention("parameters", parallel=False)
TAUGHT = Convention("arguments")
"""What a model is told to write if its template has none of the others."""


class Function(msgspec.Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"^[\x21\x23-\x5b\x5d-\x7e]+$(?!\n)", max_length=128)]
    """Printable ASCII that JSON writes without escapes."""
    description: str | None = None
    parameters: Raw = msgspec.field(default_factory=Raw)
    strict: bool | None = None

    @property
    def schema(self) -> Json:
        schema = read_schema(self.parameters, "tools")
        if schema is None:
            return {"type": "object", "properties": {}, "additionalProperties": False}
        if schema.get("type", "object") != "object":
            raise DraftmeshError(f"The parameters of `{self.name}` must have the type object.", param="tools")
        return schema | {"type": "object"}

    @property
    def chars(self) -> int:
        return len(self.name) + len(self.description or "") + len(self.parameters)

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description or "", "parameters": self.schema}
        return {"type": "function", "function": function}


class Tool(msgspec.Struct, frozen=True):
    type: Literal["function"]
    function: Function


class _Name(msgspec.Struct, frozen=True):
    name: Annotated[str, Meta(max_length=128)]


class NamedChoice(msgspec.Struct, frozen=True):
    type: Literal["function"]
    function: _Name


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice


@dataclass(frozen=True)
class ToolUse:
    """What the model may do with tools in one answer."""

    shown: list[Function]
    callable: list[Function]
    convention: Convention
    required: bool
    parallel: bool
    starts_in_reasoning: bool = False


def plan_tool_use(tools: list[Tool], choice: ToolChoice, parallel: bool, convention: Convention) -> ToolUse | None:
    """None if the answer is to be text. The model is then not told of the tools."""
    functions = [tool.function for tool in tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise DraftmeshError("`tool_choice` asks for a call, but there are no `tools`.", param="tool_choice")
    [(name, count)] = Counter(function.name for function in functions).most_common(1)
    if count > 1:
        raise DraftmeshError(f"{count} tools have the name `{name}`.", param="tools")
    _check_size(sum(len(function.parameters) for function in functions), "tools")
    if isinstance(choice, NamedChoice):
        named = [function for function in functions if function.name == choice.function.name]
        if not named:
            raise DraftmeshError(f"No tool has the name `{choice.function.name}`.", param="tool_choice")
        return ToolUse(functions, named, convention, required=True, parallel=False)
    return ToolUse(functions, functions, convention, required=choice == "required", parallel=parallel)


def read_schema(raw: Raw, param: str) -> Json | None:
    """Schemas stay raw until their size is known, since untyped decoding can take a hundred times as much memory."""
    _check_size(len(raw), param)
    return None if raw in (Raw(), Raw(b"null")) else read_object(raw, f"A schema in `{param}`", param)


def _check_size(size_bytes: int, param: str) -> None:
    if size_bytes > MAX_SCHEMA_BYTES:
        message = f"`{param}` has {size_bytes} bytes of schema, and the limit is {MAX_SCHEMA_BYTES}."
        raise DraftmeshError(message, param=param)


def taught(messages: list[Json], tools: list[Json], *, system_role: bool) -> list[Json]:
    """The chat for a template without tools: they, their calls and the results all become text."""
    chat: list[Json] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        role, lines = message["role"], [message["content"]] if message["content"] else []
        lines += [_line(call["function"]) for call in message.get("tool_calls", ())]
        text = "\n".join(lines)
        if role == "tool":
            role, text = "user", f"The function returned:\n{text}"
        if previous and "tool" in (previous["role"], message["role"]) and chat[-1]["role"] == role:
            chat[-1]["content"] += f"\n\n{text}"  # Many templates insist that roles alternate.
        else:
            chat.append({key: message[key] for key in message.keys() & {"name"}} | {"role": role, "content": text})
    if not tools:
        return chat
    lesson = "\n".join(
        [
            "You can call these functions:",
            *(_line(tool["function"]) for tool in tools),
            'Write each call on a line of its own, as {"name": <function name>, "arguments": <JSON object>}.',
        ]
    )
    if chat[0]["role"] == "system":
        chat[0]["content"] += f"\n\n{lesson}"
    elif system_role:
        chat.insert(0, {"role": "system", "content": lesson})
    else:
        chat[0]["content"] = f"{lesson}\n\n{chat[0]['content']}"
    return chat


def _line(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
