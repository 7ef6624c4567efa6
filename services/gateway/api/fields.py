"""The request fields that all dialects share. One that changes the output is honoured or refused, never dropped."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.foreign_fields import Refusals
from draftmesh.services.gateway.api.reasoning import EnableThinking, ReasoningOptions, Think, Thinking
from draftmesh.services.gateway.generation.messages import ChatOptions, Effort, TextPart, read_object
from draftmesh.services.gateway.generation.request import Chat, Generation, Infill, RawPrompts
from draftmesh.shared.model_task import Task
from draftmesh.shared.priority import LOWEST_PRIORITY, Priority, is_background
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
AskedTier = Literal["auto", "default", "standard_only", "scale", "flex", "priority", "fast", "ultrafast"]
"""OpenAI's values, and Anthropic's "standard_only"."""
ServedTier = Literal["priority", "default", "flex"]

_PRIORITY_OF_TIER = {"flex": LOWEST_PRIORITY, "priority": -1, "fast": -1, "ultrafast": -1}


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
    """Refuses a processor's argument that msgpack could not carry to the worker, since it limits depth and integers."""
    if isinstance(value, int) and value not in _INT64:
        raise ValueError("An integer in `args` must fit in 64 bits")
    if isinstance(value, dict | list):
        if not depth_left:
            raise ValueError(f"`args` may nest at most {MAX_PROCESSOR_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_argument(item, depth_left - 1)


AddGenerationPrompt = Annotated[bool | None, Meta(description="Open the assistant's turn, unless one is continued.")]
ContinueFinalMessage = Annotated[bool, Meta(description="Leave the last message open, and answer with its rest.")]
TemplateKwargs = Annotated[Raw, Meta(description="An object of further variables for the chat template.")]


def chat_options(
    add_generation_prompt: bool | None, continue_final_message: bool, kwargs: Raw, effort: Effort | None = None
) -> ChatOptions:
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
        add_generation_prompt is not False and not continue_final_message, continue_final_message, variables, effort
    )


class ModelRequest(msgspec.Struct, frozen=True, kw_only=True):
    refused: ClassVar[Refusals] = {}
    """Fields that would change this route's output, beyond those that `foreign_fields` knows."""
    any_content_type: ClassVar[bool] = False
    """Whether a client that is no foreign web page may leave out the JSON's Content-Type."""
    task: ClassVar[Task | None] = "generate"
    """What the route's model must be for. None takes any model."""

    model: Annotated[str | None, Meta(description="A served model. It may be left out if only one fits.")] = None

    @property
    def keep_alive_s(self) -> float | None:
        """How long the model is to stay loaded after this request, in a dialect that can say so."""
        return None


class PrioritizedRequest(ModelRequest, frozen=True, kw_only=True):
    """The fields of every route that runs a model."""

    priority: Annotated[
        Priority, Meta(description="Lower is sooner among the tenant's requests. Above 0 yields to other tenants too.")
    ] = 0
    service_tier: Annotated[
        AskedTier | None, Meta(description="Without `priority`, flex is the lowest, and priority and fast are -1.")
    ] = None

    @property
    def served_priority(self) -> int:
        return self.priority or _PRIORITY_OF_TIER.get(self.service_tier or "", 0)

    @property
    def served_tier(self) -> ServedTier | UnsetType:
        """As at OpenAI, an answer names its tier if the request named one."""
        if self.service_tier is None:
            return UNSET
        return "flex" if is_background(self.served_priority) else "priority" if self.served_priority else "default"


class GenerationRequest(PrioritizedRequest, frozen=True, kw_only=True):
    """The fields that every dialect has."""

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
    speculation: Annotated[bool, Meta(description="False drafts nothing; the output is the same.")] = True
    prediction: Prediction | None = None
    corpora: Annotated[list[Name], Meta(max_length=MAX_CORPORA, description="Draft from these alone.")] | None = None
    stream: Annotated[bool, Meta(description="Send server-sent events.")] = False
    cache_salt: Annotated[
        Annotated[str, Meta(min_length=1, max_length=MAX_SALT_CHARS)] | None,
        Meta(description="Subdivides the tenant's prefix cache and draft history."),
    ] = None

    def generation(self, input: Chat | RawPrompts | Infill, tenant: str, **fields: Any) -> Generation:
        """Builds the `Generation`. `fields` holds those of its fields that the dialect has its own names for."""
        sampling = {name: value for name in Sampling.__struct_fields__ if (value := getattr(self, name)) is not None}
        sampling["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        sampling["logits_processors"] = [ProcessorCall(call.name, call.args or {}) for call in self.logits_processors]
        return Generation(
            input=input,
            sampling=sampling,
            seed=None if self.seed == RANDOM_SEED else self.seed,
            speculation=self.speculation,
            prediction=self.prediction.text if self.prediction else "",
            corpora=self.corpora,
            tenant=tenant,
            priority=self.served_priority,
            cache_salt=self.cache_salt,
            **fields,
        )


class ConversationRequest(GenerationRequest, frozen=True, kw_only=True):
    """The fields that Responses and Messages share with a chat completion."""

    chat_template_kwargs: TemplateKwargs = msgspec.field(default_factory=Raw)
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Thinking | bool | None = None
    enable_thinking: EnableThinking = None
    think: Think = None
