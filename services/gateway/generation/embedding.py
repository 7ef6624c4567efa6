"""Requests for vectors and for relevance scores, in no dialect."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_INPUTS = 2048
"""The most inputs or documents in one request. OpenAI has the same limit."""
MAX_TOKENS = 1 << 21
"""The most tokens in one request, over all its inputs."""


@dataclass(frozen=True, kw_only=True)
class Embedding:
    inputs: Sequence[str] | Sequence[list[int]]
    tenant: str
    priority: int = 0
    truncate: bool = False
    """Whether an input that is too long is cut at its end. Otherwise it is refused."""
    max_tokens: int | None = None
    """A limit on each input's tokens, special ones included, in place of the model's own."""
    add_special_tokens: bool = True
    prompt_name: str | None = None
    """Which of the model's prompts goes in front of each text. None means the model's default, if it has one."""
    dimensions: int | None = None
    normalize: bool | None = None
    """None leaves it to the model's files."""
    param: str = "input"
    """The request field to name in an error about an input."""


@dataclass(frozen=True, kw_only=True)
class Reranking:
    query: str
    documents: Sequence[str]
    tenant: str
    priority: int = 0
    instruction: str | None = None
    """What counts as relevant. None means the model's default."""
    truncate: bool = False
    """Whether a pair that is too long is cut, its longer text first. Otherwise it is refused."""
    max_tokens: int | None = None
    """A limit on each pair's tokens, special ones included, in place of the model's own."""
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    raw_scores: bool = False
    """Whether to leave out the activation that the model's files name."""
