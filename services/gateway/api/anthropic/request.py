"""The body of /v1/messages."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Raw

from draftmesh.services.gateway.api.anthropic.content import InputMessage, OfferedTool
from draftmesh.services.gateway.api.client_chat import ClientChat, Turn
from draftmesh.services.gateway.api.fields import (
    MAX_MESSAGES,
    MAX_STOPS,
    ConversationRequest,
    Count,
    Stop,
    chat_options,
)
from draftmesh.services.gateway.api.foreign_fields import completion_fields
from draftmesh.services.gateway.api.reasoning import effort_of
from draftmesh.services.gateway.api.toolbox import Toolbox
from draftmesh.services.gateway.generation.messages import MAX_PARTS, Effort, Json, Label, Message
from draftmesh.services.gateway.generation.tools import MAX_TOOLS, NamedChoice, ToolChoice, read_schema


class TextBlock(msgspec.Struct, frozen=True):
    type: Literal["text"]
    text: str = ""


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


class CountTokensRequest(ConversationRequest, frozen=True, kw_only=True):
    """A conversation in Anthropic's form."""

    refused: ClassVar = completion_fields("`max_tokens`", "`stop_sequences`", "`output_config.format`") | {
        "mcp_servers": ("`tools`", []),
        "container": ("",),
        "compaction": ("a message that asks for a summary",),
        "thread": ("`messages` with the whole conversation",),
        "resumption": ("`messages` with the whole conversation", {"type": "disabled"}, {"type": "enabled"}),
        "output_format": ("`output_config.format`",),
        "reasoning_effort": ("`output_config.effort`",),
        "parallel_tool_calls": ("`tool_choice.disable_parallel_tool_use`", True),
    }

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None
    system: str | Annotated[list[TextBlock], Meta(max_length=MAX_PARTS)] = ""
    tools: Annotated[list[OfferedTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ChosenTool = ChosenTool()
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> ClientChat:
        toolbox, choice = self._toolbox(), self.tool_choice.as_choice()
        system = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        turns = [Turn(Message("system", ""), system)] if self.system else []
        last_question = max((i for i, message in enumerate(self.messages) if message.role == "user"), default=0)
        stated_effort = self.output_config.effort
        for index, message in enumerate(self.messages):
            own = message.turns(toolbox)
            is_cleared = message.role == "system" and message.clear_at == "next_user_message" and index < last_question
            turns += [] if is_cleared else own
            stated_effort = (message.output_config.effort if message.output_config else None) or stated_effort
        is_prefilled = bool(turns) and turns[-1].message.role == "assistant" and not turns[-1].message.tool_calls
        effort = effort_of(self, stated_effort, off_by_default=True)
        return ClientChat(
            turns=turns,
            options=chat_options(None, is_prefilled, self.chat_template_kwargs, effort),
            tools=toolbox.offered(choice),
            tool_choice=choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            cache_salt=self.cache_salt,
        )

    def _toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        # A hosted search is left out, so nothing would ever load the tools that it was meant to find.
        may_defer = not any((tool.type or "").startswith("tool_search_tool") for tool in self.tools)
        for tool in self.tools:
            if function := tool.as_function():
                toolbox.declare(function, is_deferred=may_defer and bool(tool.defer_loading))
            else:
                toolbox.declare_hosted(tool.type or "")
        return toolbox

    def schema(self) -> Json | None:
        return read_schema(own.schema, "output_config") if (own := self.output_config.format) else None


class MessagesRequest(CountTokensRequest, frozen=True, kw_only=True):
    """Answers a conversation in Anthropic's form. A last message of the assistant's is continued."""

    max_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1, description="A ceiling; 0 only caches the prompt.")]
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
