"""The body of /v1/responses, as a `Chat`."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.fields import (
    MAX_MESSAGES,
    GenerationRequest,
    ReasoningOptions,
    TemplateKwargs,
    chat_options,
)
from draftmesh.services.gateway.api.foreign_fields import completion_fields
from draftmesh.services.gateway.api.responses.tools import ResponsesChoice, ResponsesTool, flat_name
from draftmesh.services.gateway.generation.messages import MAX_PARTS, CalledFunction, Json, Label, Message, ToolCall
from draftmesh.services.gateway.generation.request import Chat
from draftmesh.services.gateway.generation.tools import MAX_TOOLS, Tool, read_schema

_WHOLE_INPUT = "`input` with the whole conversation, since this server keeps none"
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class ItemPart(msgspec.Struct, frozen=True):
    type: Label
    text: str = ""
    refusal: str = ""


Parts = str | Annotated[list[ItemPart], Meta(max_length=MAX_PARTS)] | None


class InputItem(msgspec.Struct, frozen=True):
    """A message, reasoning, a function's or a custom tool's call, or its output."""

    type: Label = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = None
    summary: Parts = None
    call_id: Label | None = None
    name: Label = ""
    namespace: Label | None = None
    arguments: str = ""
    input: str = ""
    output: Parts = None

    def as_message(self) -> Message:
        match self.type:
            case "message" if self.role:
                return Message(self.role, _text(self.content))
            case "reasoning":
                return Message("assistant", reasoning_content=_text(self.content) or _text(self.summary))
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else json.dumps({"input": self.input})
                return Message(
                    "assistant",
                    tool_calls=[
                        ToolCall(CalledFunction(flat_name(self.namespace, self.name), arguments), self.call_id)
                    ],
                )
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", _text(self.output), tool_call_id=self.call_id)
        problem = (
            "needs a `role`"
            if self.type == "message"
            else "needs a hosted tool or stored items, and this server has neither"
        )
        raise DraftmeshError(f"An item of the type `{self.type}` {problem}.", param="input")


class TextFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Raw = msgspec.field(default_factory=Raw)


class TextOptions(msgspec.Struct, frozen=True):
    format: TextFormat | None = None


class ResponsesRequest(GenerationRequest, frozen=True, kw_only=True):
    """Answers a conversation, which `input` must hold whole."""

    refused: ClassVar = completion_fields("`max_output_tokens`", schema="`text.format`") | {
        "previous_response_id": (_WHOLE_INPUT,),
        "conversation": (_WHOLE_INPUT,),
        "store": ("false, since this server keeps no responses", False),
        "background": ("`stream`", False),
        "prompt": ("`instructions`, since this server keeps no prompts",),
        "context_management": ("", []),
        "truncation": ("", "disabled"),
        "top_logprobs": ("/v1/chat/completions", 0),
        "messages": ("`input`",),
        "reasoning_effort": ("`reasoning.effort`",),
    }

    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str = ""
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1, description="A ceiling.")] | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Annotated[list[Label], Meta(max_length=16)] = []
    chat_template_kwargs: TemplateKwargs = msgspec.field(default_factory=Raw)

    def __post_init__(self) -> None:
        if "message.output_text.logprobs" in self.include:
            raise DraftmeshError("Logprobs are not supported here; use /v1/chat/completions.", param="include")

    def chat(self, tools: Sequence[Tool]) -> Chat:
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for role, run in groupby((item.as_message() for item in items), lambda message: message.role):
            own = list(run)
            messages += [_one_answer(own)] if role == "assistant" else own
        return Chat(
            messages=messages,
            options=chat_options(None, False, self.chat_template_kwargs, self.reasoning.effort),
            tools=tools,
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def schema(self) -> Json | None:
        if not self.text.format or self.text.format.type == "text":
            return None
        schema = read_schema(self.text.format.schema, "text")
        return {"type": "object"} if schema is None else schema


def _one_answer(items: list[Message]) -> Message:
    return Message(
        "assistant",
        "".join(item.text for item in items),
        tool_calls=[call for item in items for call in item.tool_calls or ()],
        reasoning_content="".join(item.reasoning_content or "" for item in items),
    )


def _text(parts: Parts) -> str:
    if not isinstance(parts, list):
        return parts or ""
    if other := next((part.type for part in parts if part.type not in _TEXT_TYPES), None):
        raise DraftmeshError(f"A part of the type `{other}` is not supported; send text.", param="input")
    return "\n".join(part.text or part.refusal for part in parts)
