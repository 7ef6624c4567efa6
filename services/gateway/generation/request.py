"""What a client asks for, in the terms of no API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftmesh.services.gateway.generation.messages import ChatOptions, Json, Message
from draftmesh.services.gateway.generation.tools import Tool, ToolChoice
from draftmesh.shared.store.base import OPERATOR


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, which the model's chat template renders."""

    messages: list[Message]
    options: ChatOptions = field(default_factory=ChatOptions)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    earlier_ids: Sequence[int] = ()
    """The tokens of earlier exchanges, which precede the rendered chat."""


@dataclass(frozen=True)
class RawPrompts:
    """Texts or token ids, each continued as it stands."""

    prompts: Sequence[str | list[int]]
    echo: bool = False
    limit_must_fit: bool = True
    """Whether to refuse a `max_tokens` for which the context has no room."""


@dataclass(frozen=True, kw_only=True)
class Infill:
    """A gap in a file, for a model with fill-in-the-middle tokens."""

    prefix: str
    suffix: str
    other_files: Sequence[tuple[str, str]] = ()
    """The name and text of each further file. Such files need `answer_room` to be set."""
    answer_room: int | None = None
    """The tokens to keep free for the answer by cutting the texts; 0 picks a default, and None never cuts."""
    param: str


@dataclass(frozen=True, kw_only=True)
class Generation:
    input: Chat | RawPrompts | Infill
    n: int = 1
    """The number of choices for each prompt."""
    max_tokens: int | None = None
    """The most output tokens; None is the rest of the context."""
    max_model_len: int | None = None
    """A limit on prompt and output together, which applies if it is below the model's."""
    min_tokens: int = 0
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `wire.Sampling` that the client set. The model's defaults fill the others."""
    seed: int | None = None
    stops: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    json_schema: Json | None = None
    logprobs: int | None = None
    """How many alternatives to report at each position; None for no logprobs at all."""
    with_sources: bool = False
    speculation: bool = True
    prediction: str = ""
    corpora: list[str] | None = None
    tenant: str = OPERATOR
    priority: int = 0
    cache_salt: str | None = None

    @property
    def limit_is_ceiling(self) -> bool:
        """Whether `max_tokens` is lowered to the room that the context has."""
        return not (isinstance(self.input, RawPrompts) and self.input.limit_must_fit)
