"""The bodies of completion responses and stream events."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from draftmesh.services.gateway.api.fields import ServedTier
from draftmesh.services.gateway.generation.events import Finish, SourcedText
from draftmesh.services.gateway.generation.messages import ToolCall
from draftmesh.services.gateway.output.draft_stats import Outcome
from draftmesh.shared.wire import FinishReason


class PromptDetails(Struct):
    """`cached_tokens` came from the prefix cache."""

    cached_tokens: int


class CompletionDetails(Struct):
    """Prediction tokens are verified nodes that `prediction` proposed; rejected ones are no output."""

    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    reasoning_tokens: int


class Usage(Struct):
    """Each prompt counts once, whatever `n` is."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class SpeculativeDecoding(Struct):
    """Entry j of the histogram counts the drafts of which j tokens were kept."""

    num_spec_steps: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    acceptance_histogram: list[int]
    mean_acceptance_length: float
    draft_acceptance_rate: float


class RequestMetrics(Struct):
    """Totals over the choices. `speculative_decoding` is null if there are several."""

    num_steps: int
    draft_sources: dict[str, Outcome]
    speculative_decoding: SpeculativeDecoding | None


class TopLogprob(Struct):
    """`bytes` is exact where `token` has U+FFFD for part of a character."""

    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenLogprob(TopLogprob):
    """An output token, and the likeliest ones at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class CompletionLogprobs(Struct):
    """Parallel lists. The first token of an echoed prompt has no logprob and no map."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    sources: list[SourcedText] | UnsetType = UNSET


class AssistantMessage(Struct, kw_only=True):
    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class FunctionPiece(Struct, omit_defaults=True):
    arguments: str
    name: str = ""


class CallPiece(Struct, omit_defaults=True):
    """Only a call's first piece has `id`, `type` and the function's name."""

    index: int
    function: FunctionPiece
    id: str = ""
    type: Literal["function"] | UnsetType = UNSET


class Delta(Struct, kw_only=True):
    """`role` comes in a choice's first chunk."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | None
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[CallPiece] | UnsetType = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    sources: list[SourcedText] | UnsetType = UNSET


class Envelope(Struct, kw_only=True, tag_field="object"):
    id: str
    created: int
    model: str
    service_tier: ServedTier | UnsetType = UNSET
    usage: Usage | UnsetType | None = UNSET
    metrics: RequestMetrics | UnsetType = UNSET


class Completion(Envelope, kw_only=True, tag="text_completion"):
    """The answer of /v1/completions, or one event of its stream."""

    choices: list[CompletionChoice]


class ChatCompletion(Envelope, kw_only=True, tag="chat.completion"):
    """The answer of /v1/chat/completions."""

    choices: list[ChatChoice]


class ChatCompletionChunk(Envelope, kw_only=True, tag="chat.completion.chunk"):
    """One event of a stream from /v1/chat/completions."""

    choices: list[ChatChunkChoice]
