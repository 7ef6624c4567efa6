"""The terms in which a family describes its layers."""

from dataclasses import dataclass
from typing import Literal

from draftmesh.shared.model_files.architecture.rope import Rope


@dataclass(frozen=True)
class Activation:
    kind: Literal["identity", "sigmoid", "silu", "gelu", "exact_gelu", "clamped_silu"]
    """gelu is the approximation with tanh. clamped_silu is gpt-oss's: gate * sigmoid(alpha * gate) * (value + 1), with
    both kept within `limit`."""
    alpha: float = 0.0
    limit: float = 0.0


IDENTITY, SIGMOID, SILU, GELU = Activation("identity"), Activation("sigmoid"), Activation("silu"), Activation("gelu")
EXACT_GELU = Activation("exact_gelu")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    """How many tokens a query attends to, its own included. None means all."""
    scale: float | None = None
    """The factor of the attention scores. None means 1 / sqrt(head_dim)."""
    temperature_beta: float = 0.0
    """Llama 4's scaling: scores grow with the log of the position, in steps of the original context."""
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_head_norms: bool = False
    has_value_norm: bool = False
    has_gate: bool = False
    has_sinks: bool = False
    values_are_keys: bool = False
    """One projection gives both the keys and the values."""
    reads_layer: int | None = None
    """The earlier layer whose keys and values this layer uses in place of its own."""


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """The width of the layer's convolution, which covers the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    channels: int
    taps: int
    has_bias: bool


MixerSpec = AttentionSpec | GatedDeltaSpec | ConvolutionSpec
"""The part of a layer that looks at earlier tokens."""


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    active: int
    intermediate_size: int
    renormalize: bool = True
    """The router's softmax covers only the chosen experts."""
    shared_size: int = 0
    """The intermediate size of a shared expert, which every token passes through behind a gate of its own."""
    has_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    logit_cap: float = 0.0
    """If not 0, logits become cap * tanh(logits / cap)."""


@dataclass(frozen=True, kw_only=True)
class SandwichSpec:
    """Gemma's layers, which have a norm after each part as well as before it."""

    has_layer_scalars: bool = False
    per_layer_size: int = 0
    """The width of the extra embedding that each layer gets."""
