"""The messages of /v1/messages and their blocks, as turns."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.client_chat import Turn
from draftmesh.services.gateway.api.files.attachments import (
    IMAGE,
    EncodedFile,
    Piece,
    TextFile,
    remote_file,
    unknown_part,
)
from draftmesh.services.gateway.api.toolbox import Toolbox
from draftmesh.services.gateway.generation.messages import MAX_PARTS, CalledFunction, Effort, Label, Message, ToolCall
from draftmesh.services.gateway.generation.tools import MAX_TOOLS, Function, ToolName

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
# These blocks steer the server or hold only ciphertext, so the model has nothing to read in them.
_WITHOUT_TEXT = ("redacted_thinking", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal")
_MAX_NESTING = 8


class OfferedTool(msgspec.Struct, frozen=True):
    """An entry of `tools`. If it has a `type` other than custom, it is a hosted tool."""

    name: ToolName | None = None
    type: Label | None = None
    description: str | None = None
    input_schema: Raw = msgspec.field(default_factory=Raw)
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_function(self) -> Function | None:
        """Returns None for a hosted tool."""
        if self.type not in (None, "custom"):
            return None
        if not self.name:
            raise DraftmeshError("A tool needs a `name`.", param="tools")
        return Function(self.name, self.description, self.input_schema, self.strict)


class ChangedTool(msgspec.Struct, frozen=True):
    """The tool that a block adds or removes, by its name or by its definition."""

    type: Label
    name: Label = ""
    definition: OfferedTool | None = None


class Source(msgspec.Struct, frozen=True):
    """Where a document's content is. A URL is never fetched."""

    type: Label
    media_type: Label = ""
    data: str = ""
    content: "Content" = ""


class InputBlock(msgspec.Struct, frozen=True):
    """Any of Anthropic's content blocks. Each type uses only some of the fields."""

    type: Label
    text: str = ""
    thinking: str = ""
    id: Label = ""
    name: Label = ""
    input: Raw = msgspec.field(default_factory=Raw)
    tool_use_id: Label = ""
    content: "Content | InputBlock | None" = None
    is_error: bool | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    url: str | None = None
    stdout: str = ""
    stderr: str = ""
    error_code: str = ""
    tool_name: Label = ""
    tool: ChangedTool | None = None
    tool_references: Annotated[list["InputBlock"], Meta(max_length=MAX_TOOLS)] = []
    tool_changes: Annotated[list["InputBlock"], Meta(max_length=MAX_PARTS)] | None = None

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")

    def pieces(self, toolbox: Toolbox, depth: int) -> Iterator[Piece]:
        """Yields what the model is to read, and applies the block's changes of the tools to `toolbox`."""
        self._change_tools(toolbox)
        inner = _pieces_of(self.content, toolbox, depth + 1)
        if self.type == "text":
            yield self.text
        elif self.type == "image":
            yield IMAGE
        elif self.type == "document":
            yield from self._document(toolbox, depth)
        elif self.type == "container_upload":
            yield remote_file("")
        elif self.type == "tool_reference":
            yield f"The tool `{self.tool_name}` is now available."
        elif self.type == "compaction" or self.type.endswith(("_result", "_error")):
            source = self.source if isinstance(self.source, str) else ""
            yield from filter(
                None, [self.title, source, self.url, self.text, self.stdout, self.stderr, self.error_code]
            )
            yield from inner
            yield from _pieces_of(self.tool_references, toolbox, depth + 1)
        elif self.type not in _WITHOUT_TEXT:
            yield unknown_part(self.type)

    def _document(self, toolbox: Toolbox, depth: int) -> Iterator[Piece]:
        source, title = self.source if isinstance(self.source, Source) else Source("url"), self.title or ""
        if self.context:
            yield self.context
        if source.type == "text":
            yield TextFile(title, source.data)
        elif source.type == "base64":
            yield EncodedFile(title, source.media_type, source.data)
        elif source.type == "content":
            pieces = list(_pieces_of(source.content, toolbox, depth + 1))
            yield TextFile(title, "\n".join(piece for piece in pieces if isinstance(piece, str)))
            yield from (piece for piece in pieces if not isinstance(piece, str))
        else:
            yield remote_file(title)

    def _change_tools(self, toolbox: Toolbox) -> None:
        if self.type == "tool_reference":
            toolbox.load(self.tool_name)
        for change in [self, *(self.tool_changes or ())]:
            if not (tool := change.tool):
                continue
            if tool.definition and (function := tool.definition.as_function()):
                toolbox.add(function)
            elif tool.type == "tool_reference" and change.type == "tool_removal":
                toolbox.unload([tool.name])
            elif tool.type == "tool_reference":
                toolbox.load(tool.name)


Content = str | Annotated[list[InputBlock], Meta(max_length=MAX_PARTS)]


def _pieces_of(
    content: str | Sequence[InputBlock] | InputBlock | None, toolbox: Toolbox, depth: int = 0
) -> Iterator[Piece]:
    if depth > _MAX_NESTING:
        raise DraftmeshError(f"Blocks may nest at most {_MAX_NESTING} deep.", param="messages")
    if isinstance(content, str):
        yield content
    elif content:
        for block in [content] if isinstance(content, InputBlock) else content:
            yield from block.pieces(toolbox, depth)


class TurnConfig(msgspec.Struct, frozen=True):
    effort: Effort | None = None


class InputMessage(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Annotated[
        Literal["next_user_message", "never"] | None, Meta(description="When a system message stops being shown.")
    ] = None
    output_config: TurnConfig | None = None

    def __post_init__(self) -> None:
        if self.content is None and not (self.role == "system" and self.output_config):
            raise ValueError("A message needs `content`")

    def turns(self, toolbox: Toolbox) -> list[Turn]:
        blocks = [InputBlock("text", self.content)] if isinstance(self.content, str) else self.content or []
        if self.role == "assistant":
            # The result of a hosted tool stands inside the assistant's message, and becomes a turn of its own.
            turns = []
            for are_results, run in groupby(blocks, lambda block: block.is_result):
                own = list(run)
                turns += [_result(block, toolbox) for block in own] if are_results else [_answer(own, toolbox)]
            return turns or [_answer([], toolbox)]
        results = [_result(block, toolbox) for block in blocks if block.is_result]
        pieces = list(_pieces_of([block for block in blocks if not block.is_result], toolbox))
        if not any(pieces) and (results or self.role == "system"):
            return results
        return [*results, Turn(Message(self.role, ""), pieces)]


def _answer(blocks: list[InputBlock], toolbox: Toolbox) -> Turn:
    calls = [
        ToolCall(CalledFunction(block.name, bytes(block.input).decode(errors="replace")), block.id)
        for block in blocks
        if block.type in _CALLS
    ]
    message = Message("assistant", "", calls, reasoning_content="".join(block.thinking for block in blocks))
    others = [block for block in blocks if block.type not in (*_CALLS, "thinking")]
    return Turn(message, list(_pieces_of(others, toolbox)))


def _result(block: InputBlock, toolbox: Toolbox) -> Turn:
    pieces = list(_pieces_of(block.content, toolbox))
    if block.is_error:
        pieces[:1] = [f"Error: {pieces[0]}"] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces[:1]]
    return Turn(Message("tool", "", tool_call_id=block.tool_use_id), pieces)
