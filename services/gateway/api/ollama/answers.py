"""The lines with which /api/chat and /api/generate answer."""

from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.answers import TokenLogprob
from draftmesh.services.gateway.api.ollama.messages import OllamaToolCall


class OllamaError(Struct):
    error: str


def error_body(error: DraftmeshError) -> OllamaError:
    return OllamaError(str(error))


def nanoseconds(seconds: float) -> int:
    """Never returns 0, because clients divide by a duration."""
    return max(1, round(seconds * 1e9))


class OllamaLine(Struct, kw_only=True, omit_defaults=True):
    """Only the last line has a `done_reason` and the counts. Durations are in nanoseconds."""

    model: str
    created_at: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    done: bool
    done_reason: str | None = None
    logprobs: list[TokenLogprob] = []
    truncated: bool = False
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


class OllamaAnswer(Struct, kw_only=True, omit_defaults=True):
    role: str
    content: str
    thinking: str = ""
    tool_calls: list[OllamaToolCall] = []


class OllamaChatLine(OllamaLine, kw_only=True, omit_defaults=True):
    """The answer of /api/chat, or one line of its stream. `truncated` says that the oldest messages were left out."""

    message: OllamaAnswer


class OllamaGenerateLine(OllamaLine, kw_only=True, omit_defaults=True):
    """The answer of /api/generate, or one line of its stream. `context` has the tokens of prompt and answer."""

    response: str
    thinking: str = ""
    context: list[int] = []
