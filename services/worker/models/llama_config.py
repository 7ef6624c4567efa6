"""The configuration of a Llama-family model, in the terms of config.json."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.shared.settings import Positive


class _Rope(msgspec.Struct, kw_only=True):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class LlamaConfig(msgspec.Struct, kw_only=True):
    """A value that our kernels do not implement fails to decode, which sends the model down the generic path."""

    model_type: Literal["llama", "mistral", "qwen2", "qwen3"]
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive
    max_position_embeddings: Positive
    rope: _Rope
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    quantization_config: None = None
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None
    transformers_weights: None = None
    is_causal: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Positive | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.mlp_bias or self.rope.partial_rotary_factor != 1 or not self.is_causal:
            raise ValueError("MLP biases, partial rotary embeddings and bidirectional attention are not implemented")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must name every layer")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("the heads must come in equal groups")

    def window(self, layer: int) -> int | None:
        """How many tokens, its own included, a token sees in this layer; None for all."""
        if self.model_type == "llama" or (self.model_type != "mistral" and not self.use_sliding_window):
            return None
        if self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if self.model_type == "mistral" or layer >= self.max_window_layers else None

    def has_bias(self, *projections: str) -> bool:
        if self.model_type == "qwen2":
            return "o_proj" not in projections
        return self.attention_bias and self.model_type != "mistral"

    def rotations(self, length: int, divisors: NDArray[Any] | None = None) -> NDArray[np.float32]:
        """[position, (cos, sin) x head_dim / 2]. Angles are rounded to float32, as they were in training."""
        rope = self.rope
        frequencies = rope.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if divisors is not None:
            frequencies /= divisors
        if rope.rope_type == "linear":
            frequencies /= rope.factor
        elif rope.rope_type == "llama3":
            turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
            kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
            frequencies *= kept + (1 - kept) / rope.factor
        angles = np.outer(np.arange(length, dtype=np.float32), frequencies.astype(np.float32)).astype(np.float64)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


def read_llama_config(config: dict[str, Any]) -> LlamaConfig:
    fields = dict(config)
    # transformers 4 wrote the RoPE settings in three places, and left out sizes that follow from others.
    rope = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if fields.get(name)}
    rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedModelError("The fast path has one RoPE for all layers, and this model has one for each type.")
    if original := fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    rope.setdefault("rope_type", rope.get("type", "default"))
    heads = fields.get("num_attention_heads") or 1
    implied_head_dim = 128 if fields.get("model_type") == "qwen3" else fields.get("hidden_size", 0) // heads
    fields["head_dim"] = fields.get("head_dim") or implied_head_dim
    fields["num_key_value_heads"] = fields.get("num_key_value_heads") or heads
    try:
        return msgspec.convert(fields | {"rope": rope}, LlamaConfig)
    except msgspec.ValidationError as error:
        raise UnsupportedModelError(f"The fast path cannot run this model's configuration: {error}.") from None
