"""The bodies of OpenAI's two completion routes."""

from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.chat_messages import Conversation, turns_of
from draftmesh.services.gateway.api.client_chat import ClientChat
from draftmesh.services.gateway.api.fields import (
    MAX_CHOICES,
    MAX_SAMPLES,
    MAX_STOP_TOKENS,
    MAX_STOPS,
    NO_LIMIT,
    AddGenerationPrompt,
    ChatStop,
    ContinueFinalMessage,
    Count,
    GenerationRequest,
    PromptIds,
    PromptText,
    Stop,
    TemplateKwargs,
    TokenLimit,
    TopCount,
    chat_options,
)
from draftmesh.services.gateway.api.reasoning import EnableThinking, ReasoningOptions, Think, Thinking, effort_of
from draftmesh.services.gateway.generation.messages import Effort, Json
from draftmesh.services.gateway.generation.request import Chat, Generation, Infill, RawPrompts
from draftmesh.services.gateway.generation.tools import ToolChoice, Tools, read_schema


class StreamOptions(msgspec.Struct, frozen=True):
    """`include_usage` adds a last chunk of totals; `continuous_usage_stats` then puts running ones on every chunk."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_sources: Annotated[bool | None, Meta(description="Say which source drafted each token's text.")] = None


class JsonSchema(msgspec.Struct, frozen=True):
    schema: Raw = msgspec.field(default_factory=Raw)


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Raw = msgspec.field(default_factory=Raw)
    """Some servers take the schema here. It is declared so that it can be refused instead of ignored."""

    def read(self) -> Json | None:
        """Returns the JSON schema to enforce, or None for plain text."""
        misplaced = read_schema(self.schema, "response_format") is not None
        if misplaced or (self.type == "json_schema") != (self.json_schema is not None):
            raise DraftmeshError(
                "A schema goes in `response_format.json_schema.schema`, with the type `json_schema`.",
                param="response_format",
            )
        schema = read_schema(self.json_schema.schema, "response_format") if self.json_schema else None
        return {"type": "object"} if schema is None and self.type != "text" else schema


class BaseRequest(GenerationRequest, frozen=True, kw_only=True):
    max_tokens: Annotated[Count | None, Meta(description="The most output tokens of each choice.")] = None
    max_completion_tokens: Annotated[Count | None, Meta(description="Wins over `max_tokens`.")] = None
    min_tokens: Annotated[Count, Meta(description="None of this many first tokens ends the output.")] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES, description="Independent samples of each prompt.")] = 1
    best_of: Annotated[int | None, Meta(description="Must equal `n`.")] = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)], Meta(description="Text that ends the output.")
    ] = []
    stop_token_ids: Annotated[
        list[Count], Meta(max_length=MAX_STOP_TOKENS, description="End the output as the end token does.")
    ] = []
    ignore_eos: Annotated[bool, Meta(description="Go on past the end token.")] = False
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    def __post_init__(self) -> None:
        if self.best_of not in (None, self.n):
            raise DraftmeshError(f"`best_of` must equal `n`, which is {self.n}.", param="best_of")

    @property
    def token_limit(self) -> int | None:
        """Returns the most output tokens, or None for the rest of the context."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return None if limit == NO_LIMIT else limit

    @property
    def wants_sources(self) -> bool:
        return bool(self.stream and self.stream_options and self.stream_options.include_sources)

    def to_generation(self, input: Chat | RawPrompts | Infill, logprobs: int | None, tenant: str) -> Generation:
        return self.generation(
            input,
            tenant,
            n=self.n,
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            stops=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            json_schema=self.response_format.read() if self.response_format else None,
            logprobs=logprobs,
            with_sources=self.wants_sources,
        )


class CompletionRequest(BaseRequest, frozen=True, kw_only=True):
    """Continues one prompt or several."""

    prompt: Annotated[
        PromptText | Annotated[list[Count | PromptText | PromptIds], Meta(min_length=1)],
        Meta(description="A string, strings, token ids, or lists of token ids."),
    ]
    max_tokens: Annotated[Count, Meta(description="The most output tokens of each choice; 0 needs `echo`.")] = 16
    logprobs: Annotated[TopCount | None, Meta(description="Report logprobs, with this many alternatives.")] = None
    echo: Annotated[bool, Meta(description="Put the prompt before the text and the logprobs.")] = False
    suffix: Annotated[str, Meta(description="The text after the gap that the model is to fill.")] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.suffix and (self.echo or not isinstance(self.prompt, str)):
            raise DraftmeshError("`suffix` needs one `prompt` as a string, and no `echo`.", param="suffix")
        if self.token_limit == 0 and not self.echo:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise DraftmeshError(f"`{name}` may be 0 only with `echo`.", param=name)
        if self.wants_sources and self.echo:
            raise DraftmeshError("`include_sources` cannot go with `echo`.", param="stream_options")
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise DraftmeshError("A `prompt` list must hold only strings, only ids, or only lists.", param="prompt")
        if (count := len(self.prompts)) * self.n > MAX_CHOICES:
            message = (
                f"The {count} entries of `prompt` times `n` make {count * self.n} choices; the limit is {MAX_CHOICES}."
            )
            raise DraftmeshError(message, param="prompt")

    @property
    def prompts(self) -> list[str | list[int]]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return cast("list[str | list[int]]", [self.prompt] if single else self.prompt)


class ChatRequest(BaseRequest, frozen=True, kw_only=True):
    """Answers a conversation."""

    messages: Conversation
    max_tokens: Annotated[
        TokenLimit | None, Meta(description="A ceiling; -1, the default, is the rest of the context.")
    ] = None
    stop: Annotated[
        ChatStop | Annotated[list[ChatStop], Meta(max_length=MAX_STOPS)],
        Meta(description="Text that ends the output. Empty strings are left out."),
    ] = []
    max_completion_tokens: Annotated[TokenLimit | None, Meta(description="Wins over `max_tokens`.")] = None
    logprobs: Annotated[bool, Meta(description="Report each output token's logprob.")] = False
    top_logprobs: Annotated[TopCount, Meta(description="Alternatives at each position; needs `logprobs`.")] = 0
    tools: Annotated[Tools, Meta(description="Functions that the model may call.")] = []
    tool_choice: Annotated[ToolChoice, Meta(description="Whether it may or must call, or which function.")] = "auto"
    parallel_tool_calls: Annotated[bool, Meta(description="False allows at most one call.")] = True
    add_special_tokens: Annotated[bool, Meta(description="Must be false: the template supplies them.")] = False
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = False
    chat_template_kwargs: TemplateKwargs = msgspec.field(default_factory=Raw)
    reasoning_effort: Annotated[
        Effort | None, Meta(description="Sets the template's switch; none turns reasoning off.")
    ] = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Thinking | bool | None = None
    enable_thinking: EnableThinking = None
    think: Think = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_limit == 0:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise DraftmeshError(f"`{name}` must be at least 1, or -1 for no limit.", param=name)
        if self.add_special_tokens:
            message = "`add_special_tokens` is not supported in a chat, whose template supplies them."
            raise DraftmeshError(message, param="add_special_tokens", code="unsupported_parameter")
        if self.top_logprobs and not self.logprobs:
            raise DraftmeshError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")

    def chat(self) -> ClientChat:
        effort = effort_of(self, self.reasoning_effort)
        return ClientChat(
            turns=turns_of(self.messages),
            options=chat_options(
                self.add_generation_prompt, self.continue_final_message, self.chat_template_kwargs, effort
            ),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            cache_salt=self.cache_salt,
        )
