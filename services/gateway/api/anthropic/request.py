"""The body of /v1/messages, as a `Chat`."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.fields import (
    MAX_MESSAGES,
    MAX_STOPS,
    Count,
    GenerationRequest,
    Stop,
    TemplateKwargs,
    Thinking,
    chat_options,
    effort_of,
)
from draftmesh.services.gateway.api.foreign_fields import completion_fields
from draftmesh.services.gateway.generation.messages import (
    MAX_PARTS,
    CalledFunction,
    Effort,
    Json,
    Label,
    Message,
    ToolCall,
)
from draftmesh.services.gateway.generation.request import Chat
from draftmesh.services.gateway.generation.tools import (
    MAX_TOOLS,
    Function,
    NamedChoice,
    Tool,
    ToolChoice,
    ToolName,
    read_schema,
)


class TextBlock(msgspec.Struct, frozen=True):
    type: Label
    text: str = ""


Texts = str | Annotated[list[TextBlock], Meta(max_length=MAX_PARTS)]


class InputBlock(TextBlock, frozen=True):
    """Of the type text, thinking, tool_use or tool_result."""

    thinking: str = ""
    id: Label = ""
    name: Label = ""
    input: Raw = msgspec.field(default_factory=Raw)
    tool_use_id: Label = ""
    content: Texts | None = None
    is_error: bool | None = None


class InputMessage(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[InputBlock], Meta(max_length=MAX_PARTS)]

    def as_messages(self) -> Iterator[Message]:
        blocks = [InputBlock("text", self.content)] if isinstance(self.content, str) else self.content
        kinds = ("thinking", "redacted_thinking", "tool_use") if self.role == "assistant" else ("tool_result",)
        text = _text([block for block in blocks if block.type not in kinds], "messages")
        if self.role == "assistant":
            calls = [
                ToolCall(CalledFunction(block.name, bytes(block.input).decode()), block.id)
                for block in blocks
                if block.type == "tool_use"
            ]
            yield Message("assistant", text, calls, reasoning_content="".join(block.thinking for block in blocks))
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = "Error: " * bool(result.is_error) + _text(result.content or "", "messages")
            yield Message("tool", content, tool_call_id=result.tool_use_id)
        if text or not results:
            yield Message(self.role, text)


class OfferedTool(msgspec.Struct, frozen=True):
    """One with a `type` other than custom is hosted."""

    name: ToolName
    type: Label | None = None
    description: str | None = None
    input_schema: Raw = msgspec.field(default_factory=Raw)
    strict: bool | None = None


class ChosenTool(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Label = ""
    disable_parallel_tool_use: bool | None = None

    def as_choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedChoice.of(self.name)
        return "required" if self.type == "any" else self.type


class OutputFormat(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: Raw


class OutputConfig(msgspec.Struct, frozen=True):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(GenerationRequest, frozen=True, kw_only=True):
    """A conversation in Anthropic's form."""

    refused: ClassVar = completion_fields("`max_tokens`", "`stop_sequences`", "`output_config.format`") | {
        "mcp_servers": ("`tools`", []),
        "container": ("",),
        "output_format": ("`output_config.format`",),
        "reasoning_effort": ("`output_config.effort`",),
        "parallel_tool_calls": ("`tool_choice.disable_parallel_tool_use`", True),
    }

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None
    system: Texts = ""
    tools: Annotated[list[OfferedTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ChosenTool = ChosenTool()
    thinking: Annotated[Thinking, Meta(description="Off if absent.")] = Thinking("disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: TemplateKwargs = msgspec.field(default_factory=Raw)

    def chat(self) -> Chat:
        messages = [Message("system", _text(self.system, "system"))] if self.system else []
        messages += [message for each in self.messages for message in each.as_messages()]
        functions = [
            Function(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if tool.type in (None, "custom")
        ]
        if self.tools and not functions:
            raise DraftmeshError(
                f"The tool `{self.tools[0].type}` is a hosted one, and this server hosts none.", param="tools"
            )
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        return Chat(
            messages=messages,
            options=chat_options(
                None, is_prefilled, self.chat_template_kwargs, effort_of(self.output_config.effort, self.thinking)
            ),
            tools=[Tool("function", function) for function in functions],
            tool_choice=self.tool_choice.as_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )

    def schema(self) -> Json | None:
        return read_schema(own.schema, "output_config") if (own := self.output_config.format) else None


class MessagesRequest(CountTokensRequest, frozen=True, kw_only=True):
    """Answers a conversation in Anthropic's form. A last message of the assistant's is continued."""

    max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1, description="A ceiling.")]
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []


def _text(content: str | list[TextBlock] | list[InputBlock], param: str) -> str:
    if isinstance(content, str):
        return content
    if other := next((block.type for block in content if block.type != "text"), None):
        raise DraftmeshError(f"A block of the type `{other}` is not supported here; send text.", param=param)
    return "\n".join(block.text for block in content)
