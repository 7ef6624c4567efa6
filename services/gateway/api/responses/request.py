"""The body of /v1/responses."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.client_chat import ClientChat, Turn
from draftmesh.services.gateway.api.fields import MAX_MESSAGES, ConversationRequest, chat_options
from draftmesh.services.gateway.api.foreign_fields import completion_fields
from draftmesh.services.gateway.api.reasoning import effort_of
from draftmesh.services.gateway.api.responses.items import InputItem, TextOptions, turns_of
from draftmesh.services.gateway.api.responses.tools import ResponsesChoice, ResponsesToolbox, ResponsesTools
from draftmesh.services.gateway.generation.messages import Json, Label, Message


class PromptCacheOptions(msgspec.Struct, frozen=True):
    prewarm: Annotated[bool | None, Meta(description="Only cache the prompt, and generate nothing.")] = None


class ResponsesRequest(ConversationRequest, frozen=True, kw_only=True):
    """Answers a conversation, which may continue a recent response."""

    refused: ClassVar = completion_fields("`max_output_tokens`", schema="`text.format`") | {
        "conversation": ("`previous_response_id`",),
        "background": ("`stream`", False),
        "prompt": ("`instructions`, since this server keeps no prompts",),
        "context_management": ("", []),
        "top_logprobs": ("/v1/chat/completions", 0),
        "messages": ("`input`",),
        "reasoning_effort": ("`reasoning.effort`",),
    }

    input: str | Annotated[list[InputItem], Meta(max_length=MAX_MESSAGES)] = []
    previous_response_id: Annotated[Label | None, Meta(description="Its input and output come before `input`.")] = None
    store: Annotated[bool, Meta(description="Keep the response in memory, for later requests to refer to.")] = True
    truncation: Annotated[
        Literal["auto", "disabled"], Meta(description="With auto, the oldest turns give way if the context is full.")
    ] = "disabled"
    instructions: str = ""
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1, description="A ceiling.")] | None = None
    tools: ResponsesTools = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: Annotated[list[Label], Meta(max_length=16)] = []
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()

    def __post_init__(self) -> None:
        if "message.output_text.logprobs" in self.include:
            raise DraftmeshError("Logprobs are not supported here; use /v1/chat/completions.", param="include")
        if self.input == [] and self.previous_response_id is None:
            raise DraftmeshError("The request needs `input`, or a `previous_response_id`.", param="input")

    @property
    def items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def token_limit(self) -> int | None:
        return 0 if self.prompt_cache_options.prewarm else self.max_output_tokens

    def chat(self, items: Sequence[InputItem], toolbox: ResponsesToolbox) -> ClientChat:
        """`items` are the whole conversation, without references."""
        turns = [Turn(Message("system", ""), [self.instructions])] if self.instructions else []
        turns += turns_of(items, toolbox)
        efforts = [item.reasoning.effort for item in items if item.reasoning and item.reasoning.effort]
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_choice()
        return ClientChat(
            turns=turns,
            options=chat_options(
                None, False, self.chat_template_kwargs, effort_of(self, efforts[-1] if efforts else None)
            ),
            tools=toolbox.functions.offered(choice),
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            cache_salt=self.cache_salt,
            may_truncate=self.truncation == "auto",
            param="input",
        )

    def schema(self, items: Sequence[InputItem]) -> Json | None:
        """The last configuration_update that sets a format wins over the request's own."""
        return next((item.text for item in reversed(items) if item.text), self.text).schema()
