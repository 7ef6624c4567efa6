"""The bodies of completion requests. A field that changes the output is honoured or refused, never dropped."""

from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import ChatOptions, Json, Message, TextPart, read_object
from draftmesh.services.gateway.generation.request import Chat, Generation, RawPrompts
from draftmesh.services.gateway.generation.tools import ToolChoice, Tools, read_schema
from draftmesh.shared.wire import MAX_TOP_LOGPROBS, ProcessorCall, Sampling

MAX_STOPS = 32
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 256
MAX_CORPORA = 256
MAX_SAMPLES = 128
MAX_CHOICES = 256
MAX_BIASES = 16384
MAX_MESSAGES = 4096
MAX_PREDICTION_PARTS = 4096
MAX_NAME_CHARS = 128
MAX_SALT_CHARS = 1024
MAX_PROCESSORS = 8
MAX_PROCESSOR_BYTES = 64 << 10
MAX_PROCESSOR_DEPTH = 16
MAX_TEMPLATE_KWARGS_BYTES = 256 << 10
NO_LIMIT = RANDOM_SEED = -1
_INT64 = range(-(2**63), 2**63)

Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
ChatStop = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
Count = Annotated[int, Meta(ge=0, le=_INT64[-1])]
TokenLimit = Annotated[int, Meta(ge=NO_LIMIT, le=_INT64[-1])]
TokenIdKey = Annotated[str, Meta(pattern="^(0|[1-9][0-9]{0,9})$")]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
PromptText = Annotated[str, Meta(min_length=1)]
PromptIds = Annotated[list[Count], Meta(min_length=1)]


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
        """The schema to enforce."""
        misplaced = read_schema(self.schema, "response_format") is not None
        if misplaced or (self.type == "json_schema") != (self.json_schema is not None):
            raise DraftmeshError(
                "A schema goes in `response_format.json_schema.schema`, with the type `json_schema`.",
                param="response_format",
            )
        schema = read_schema(self.json_schema.schema, "response_format") if self.json_schema else None
        return {"type": "object"} if schema is None and self.type != "text" else schema


class Prediction(msgspec.Struct, frozen=True):
    """The expected answer. It is drafted from, and never shown to the model."""

    type: Literal["content"]
    content: str | Annotated[list[TextPart], Meta(max_length=MAX_PREDICTION_PARTS)]

    @property
    def text(self) -> str:
        """Parts are pieces of one expected output, so nothing is put between them."""
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class LogitsProcessor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A processor that the operator allows, and its arguments."""

    name: Name
    args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _check_argument(self.args, MAX_PROCESSOR_DEPTH)


def _check_argument(value: object, depth_left: int) -> None:
    """msgpack, which carries it to the worker, limits depth and integers."""
    if isinstance(value, int) and value not in _INT64:
        raise ValueError("An integer in `args` must fit in 64 bits")
    if isinstance(value, dict | list):
        if not depth_left:
            raise ValueError(f"`args` may nest at most {MAX_PROCESSOR_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_argument(item, depth_left - 1)


Conversation = Annotated[
    Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | Message,
    Meta(description="One message alone counts as a list of one."),
]
AddGenerationPrompt = Annotated[bool | None, Meta(description="Open the assistant's turn, unless one is continued.")]
ContinueFinalMessage = Annotated[bool, Meta(description="Leave the last message open, and answer with its rest.")]
TemplateKwargs = Annotated[Raw, Meta(description="An object of further variables for the chat template.")]


def chat_options(add_generation_prompt: bool | None, continue_final_message: bool, kwargs: Raw) -> ChatOptions:
    if add_generation_prompt and continue_final_message:
        message = "`continue_final_message` cannot go with `add_generation_prompt`."
        raise DraftmeshError(message, param="continue_final_message")
    param = "chat_template_kwargs"
    if len(kwargs) > MAX_TEMPLATE_KWARGS_BYTES:
        raise DraftmeshError(f"`{param}` may take at most {MAX_TEMPLATE_KWARGS_BYTES} bytes.", param=param)
    variables = read_object(kwargs, f"`{param}`", param) if len(kwargs) else {}
    if taken := variables.keys() & {"messages", "tools", "add_generation_prompt", "continue_final_message"}:
        raise DraftmeshError(f"`{min(taken)}` is a field of the request, not of `{param}`.", param=param)
    return ChatOptions(
        add_generation_prompt is not False and not continue_final_message, continue_final_message, variables
    )


class ModelRequest(msgspec.Struct, frozen=True, kw_only=True):
    model: Annotated[str | None, Meta(description="The served model, if given.")] = None


class BaseRequest(ModelRequest, frozen=True, kw_only=True):
    max_tokens: Annotated[Count | None, Meta(description="The most output tokens of each choice.")] = None
    max_completion_tokens: Annotated[Count | None, Meta(description="Wins over `max_tokens`.")] = None
    min_tokens: Annotated[Count, Meta(description="None of this many first tokens ends the output.")] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES, description="Independent samples of each prompt.")] = 1
    best_of: Annotated[int | None, Meta(description="Must equal `n`.")] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0)] | None, Meta(description="Below 1e-5 is greedy. By default the model's, or 1.")
    ] = None
    top_n_sigma: Annotated[
        float, Meta(description="Keeps logits within this many deviations of the largest; 0 or less is off.")
    ] = 0.0
    top_k: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        Meta(description="Keeps this many of the likeliest tokens; 0 or -1 is off. By default the model's, or off."),
    ] = None
    top_p: Annotated[
        Share | None,
        Meta(description="Keeps the likeliest tokens up to this mass; 0 is greedy. By default the model's, or 1."),
    ] = None
    min_p: Annotated[
        Share | None,
        Meta(description="Keeps tokens with this share of the top probability. By default the model's, or 0."),
    ] = None
    frequency_penalty: Annotated[Penalty, Meta(description="Subtracted for each time that a token was output.")] = 0.0
    presence_penalty: Annotated[Penalty, Meta(description="Subtracted once from a token that was output.")] = 0.0
    repetition_penalty: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Scales the tokens of prompt and output. By default the model's, or 1."),
    ] = None
    logit_bias: Annotated[
        dict[TokenIdKey, Annotated[float, Meta(ge=-100, le=100)]],
        Meta(max_length=MAX_BIASES, description="Added to the logits, by token id; -100 bans a token."),
    ] = {}
    logits_processors: Annotated[
        list[LogitsProcessor], Meta(max_length=MAX_PROCESSORS, description="Applied in order.")
    ] = []
    seed: Annotated[int, Meta(ge=_INT64[0], le=_INT64[-1], description="Random if absent or -1.")] | None = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)], Meta(description="Text that ends the output.")
    ] = []
    stop_token_ids: Annotated[
        list[Count], Meta(max_length=MAX_STOP_TOKENS, description="End the output as the end token does.")
    ] = []
    ignore_eos: Annotated[bool, Meta(description="Go on past the end token.")] = False
    speculation: Annotated[bool, Meta(description="False drafts nothing; the output is the same.")] = True
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    corpora: Annotated[list[Name], Meta(max_length=MAX_CORPORA, description="Draft from these alone.")] | None = None
    stream: Annotated[bool, Meta(description="Send server-sent events.")] = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[
        Annotated[str, Meta(min_length=1, max_length=MAX_SALT_CHARS)] | None,
        Meta(description="Subdivides the tenant's prefix cache and draft history."),
    ] = None

    def __post_init__(self) -> None:
        if self.best_of not in (None, self.n):
            raise DraftmeshError(f"`best_of` must equal `n`, which is {self.n}.", param="best_of")

    @property
    def token_limit(self) -> int | None:
        """None stands for the rest of the context."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return None if limit == NO_LIMIT else limit

    @property
    def wants_sources(self) -> bool:
        return bool(self.stream and self.stream_options and self.stream_options.include_sources)

    def to_generation(self, input: Chat | RawPrompts, logprobs: int | None, tenant: str) -> Generation:
        sampling = {name: value for name in Sampling.__struct_fields__ if (value := getattr(self, name)) is not None}
        sampling["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        sampling["logits_processors"] = [ProcessorCall(call.name, call.args or {}) for call in self.logits_processors]
        return Generation(
            input=input,
            n=self.n,
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            sampling=sampling,
            seed=None if self.seed == RANDOM_SEED else self.seed,
            stops=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            json_schema=self.response_format.read() if self.response_format else None,
            logprobs=logprobs,
            with_sources=self.wants_sources,
            speculation=self.speculation,
            prediction=self.prediction.text if self.prediction else "",
            corpora=self.corpora,
            tenant=tenant,
            cache_salt=self.cache_salt,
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

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if self.wants_sources and self.tools:
            raise DraftmeshError("`include_sources` cannot go with `tools`.", param="stream_options")

    @property
    def conversation(self) -> list[Message]:
        return self.messages if isinstance(self.messages, list) else [self.messages]
