"""What a model is for, and how an embedding or reranking model turns its hidden states into a result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

Task = Literal["generate", "embed", "rerank"]

Pooling = Literal["mean", "cls", "last"]
"""The mean of all tokens' final hidden states, special tokens included, or the first token's, or the last token's."""


@dataclass(frozen=True, kw_only=True)
class DenseSpec:
    """A Dense module of sentence-transformers: `activation(linear.weight @ vector + linear.bias)`."""

    path: Path
    """The safetensors file that holds `linear.weight`, and `linear.bias` if `has_bias`."""
    in_features: int
    out_features: int
    has_bias: bool
    activation: Literal["identity", "tanh"]


@dataclass(frozen=True, kw_only=True)
class ClassifierHead:
    """Scores the pooled vector with the model's own classification tensors."""

    has_pooler: bool
    """A square layer with tanh comes first. BERT calls it `pooler.dense`, XLM-R `classifier.dense` and a GGUF `cls`."""
    labels: Literal[1, 2] = 1
    """The rows of the output layer: BERT's `classifier`, XLM-R's `classifier.out_proj`, Qwen3's `score` or a GGUF's
    `cls.output`. Two rows stand for "yes" and "no", and the score is the first logit less the second."""


@dataclass(frozen=True, kw_only=True)
class LogitHead:
    """Scores the last token by the language model's logit for `true_token_id`, less that for `false_token_id`."""

    true_token_id: int
    false_token_id: int | None


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """The worker applies `pooling`, and then `dense` or `head`. The gateway applies all the rest."""

    pooling: Pooling
    max_length: int
    """The most tokens in one input, special tokens included."""
    width: int
    """The number of values that the worker returns for each input. A reranker's is 1."""
    dense: tuple[DenseSpec, ...] = ()
    head: ClassifierHead | LogitHead | None = None
    """Only a reranker has a head."""

    normalize: bool = False
    """Whether vectors are scaled to a length of 1."""
    default_dimensions: int | None = None
    """How many of a vector's leading values are served if a request does not say. None means all."""
    score_activation: Literal["identity", "sigmoid"] = "sigmoid"
    lower_case: bool = False
    """Whether texts are lower-cased before the tokenizer's own normalizer sees them."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """The texts that the model expects in front of an input, by names such as "query"."""
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    """Whether pooling covers a prompt's tokens too."""
    pair_template: str | None = None
    """A decoder's Jinja template for messages with the roles "system" (the instruction), "query" and "document"."""

    @property
    def dimensions(self) -> int:
        return min(self.default_dimensions or self.width, self.width)

    def identity(self) -> dict[str, object]:
        """Returns all that shapes the results, in a form that is equal for all copies of a model."""
        return asdict(self) | {"dense": [asdict(layer) | {"path": None} for layer in self.dense]}
