"""The input items of /v1/responses, as turns."""

import builtins
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.client_chat import Turn
from draftmesh.services.gateway.api.files.attachments import (
    AUDIO,
    IMAGE,
    VIDEO,
    EncodedFile,
    Piece,
    remote_file,
    unknown_part,
)
from draftmesh.services.gateway.api.reasoning import ReasoningOptions
from draftmesh.services.gateway.api.responses.tools import NULL, ResponsesToolbox, ResponsesTools, ToolUpdate, flat_name
from draftmesh.services.gateway.generation.messages import MAX_PARTS, CalledFunction, Json, Label, Message, ToolCall
from draftmesh.services.gateway.generation.tools import read_schema

Decoded = TypeVar("Decoded")

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "logs")
_MEDIA = {
    "input_image": IMAGE,
    "computer_screenshot": IMAGE,
    "image": IMAGE,
    "input_audio": AUDIO,
    "input_video_reference": VIDEO,
}
# The server ran these calls, so one item holds both the call and its result.
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
# These items steer the server, and the model has nothing to read in them.
_WITHOUT_TEXT = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline")


class TextFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Raw = msgspec.field(default_factory=lambda: NULL)


class TextOptions(msgspec.Struct, frozen=True):
    format: TextFormat | None = None

    def schema(self) -> Json | None:
        if not self.format or self.format.type == "text":
            return None
        schema = read_schema(self.format.schema, "text")
        return {"type": "object"} if schema is None else schema


class ItemPart(msgspec.Struct, frozen=True, omit_defaults=True):
    """Text, a file, or the output of a shell command, which has no type."""

    type: Label = ""
    text: str = ""
    refusal: str = ""
    logs: str = ""
    stdout: str | None = None
    stderr: str = ""
    filename: Annotated[str, Meta(max_length=4096)] | None = None
    file_data: str | None = None

    def as_piece(self) -> Piece:
        if self.type in _TEXT_TYPES:
            return self.text or self.refusal or self.logs
        if self.type == "input_file":
            name = self.filename or ""
            return EncodedFile.of(name, self.file_data) if self.file_data else remote_file(name)
        if self.stdout is not None:
            return self.stdout + self.stderr
        return _MEDIA.get(self.type) or unknown_part(self.type)


Parts = str | Annotated[list[ItemPart], Meta(max_length=MAX_PARTS)] | ItemPart | None


class InputItem(msgspec.Struct, frozen=True, omit_defaults=True):
    """Any of OpenAI's input items. Each type uses only some of the fields."""

    type: Label | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = None
    summary: Parts = None
    call_id: Label | None = None
    name: Label | None = None
    namespace: Label | None = None
    arguments: Raw = msgspec.field(default_factory=lambda: NULL)
    input: str = ""
    output: Parts = None
    status: Label | None = None
    tools: Raw = msgspec.field(default_factory=lambda: NULL)
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    # The other fields hold the arguments and results of OpenAI's built-in tools.
    action: Raw = msgspec.field(default_factory=lambda: NULL)
    actions: Raw = msgspec.field(default_factory=lambda: NULL)
    operation: Raw = msgspec.field(default_factory=lambda: NULL)
    queries: Raw = msgspec.field(default_factory=lambda: NULL)
    code: Raw = msgspec.field(default_factory=lambda: NULL)
    results: Raw = msgspec.field(default_factory=lambda: NULL)
    outputs: Parts = None
    result: str | None = None
    current_time: str = ""

    @property
    def kind(self) -> str:
        """A message and a reference may both leave out their `type`."""
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def turns(self, toolbox: ResponsesToolbox) -> Iterator[Turn]:
        """Also applies the item's changes of the tools to `toolbox`."""
        kind = self.kind
        if kind == "message":
            if not self.role:
                raise DraftmeshError("An item of the type `message` needs a `role`.", param="input")
            yield Turn(Message(self.role, ""), _pieces(self.content))
        elif kind == "reasoning":
            texts = [piece for piece in _pieces(self.content or self.summary) if isinstance(piece, str)]
            yield Turn(Message("assistant", reasoning_content="\n".join(texts)), [])
        elif kind == "additional_tools":
            toolbox.add(self._tools(ResponsesTools) or [], may_defer=True)
        elif kind == "configuration_update":
            toolbox.update(self._tools(ToolUpdate) or ToolUpdate())
        elif kind == "tool_search_output":
            names = toolbox.add(self._tools(ResponsesTools) or [], may_defer=False)
            yield self._result(
                [f"These tools are now available: {', '.join(names)}" if names else "No tool was found."]
            )
        elif kind == "current_time_reminder":
            yield Turn(Message("system", ""), [f"The time is {self.current_time}."])
        elif kind.endswith("_call") or kind == "program":
            yield Turn(Message("assistant", tool_calls=[ToolCall(self._called(), self.call_id or self.id)]), [])
            if kind in _HOSTED_CALLS:
                yield self._result([IMAGE] if kind == "image_generation_call" else self._output())
        elif kind.endswith("_call_output") or kind == "program_output":
            yield self._result(self._output())
        elif kind not in _WITHOUT_TEXT:
            raise DraftmeshError(f"An item of the type `{kind}` is not supported; leave it out.", param="input")

    def _tools(self, kind: builtins.type[Decoded]) -> Decoded | None:
        try:
            return None if self.tools == NULL else msgspec.json.decode(self.tools, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DraftmeshError(f"The `tools` of a `{self.kind}` item are invalid: {error}.", param="input") from None

    def _called(self) -> CalledFunction:
        """The call of a built-in tool becomes the call of a function with that tool's name."""
        name = flat_name(self.namespace, self.name or self.kind.removesuffix("_call"))
        if self.kind == "custom_tool_call":
            return CalledFunction(name, json.dumps({"input": self.input}))
        if self.arguments != NULL:
            text = _json_text(self.arguments)
            return CalledFunction(name, json.loads(text) if text.startswith('"') else text)
        fields = {field: getattr(self, field) for field in ("action", "actions", "operation", "queries", "code")}
        given = {field: value for field, value in fields.items() if value != NULL}
        return CalledFunction(name, _json_text(Raw(msgspec.json.encode(given))))

    def _output(self) -> list[Piece]:
        if self.output is not None or self.outputs:
            return _pieces(self.output or self.outputs)
        return [_json_text(self.results) if self.results != NULL else self.result or self.status or ""]

    def _result(self, pieces: Sequence[Piece]) -> Turn:
        return Turn(Message("tool", "", tool_call_id=self.call_id or self.id), pieces)


def turns_of(items: Sequence[InputItem], toolbox: ResponsesToolbox) -> list[Turn]:
    """The assistant's consecutive items make one turn."""
    turns: list[Turn] = []
    for role, run in groupby((turn for item in items for turn in item.turns(toolbox)), lambda turn: turn.message.role):
        own = list(run)
        turns += [_one_answer(own)] if role == "assistant" else own
    return turns


def _one_answer(turns: list[Turn]) -> Turn:
    message = Message(
        "assistant",
        tool_calls=[call for turn in turns for call in turn.message.tool_calls or ()],
        reasoning_content="".join(turn.message.reasoning_content or "" for turn in turns),
    )
    # The model wrote its message items as one text, which only its calls or its reasoning interrupted.
    text = "".join("\n".join(piece for piece in turn.pieces if isinstance(piece, str)) for turn in turns)
    return Turn(message, [text, *(piece for turn in turns for piece in turn.pieces if not isinstance(piece, str))])


def _pieces(parts: Parts) -> list[Piece]:
    if parts is None or isinstance(parts, str):
        return [parts or ""]
    return [part.as_piece() for part in (parts if isinstance(parts, list) else [parts])]


def _json_text(raw: Raw) -> str:
    return bytes(raw).decode(errors="replace")
