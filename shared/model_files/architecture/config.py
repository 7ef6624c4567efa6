"""What all families' configurations share."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.rope import Rope, rope_parameters
from draftmesh.shared.model_files.architecture.specs import (
    SILU,
    Activation,
    AttentionSpec,
    ExpertsSpec,
    MixerSpec,
    Multipliers,
    SandwichSpec,
)
from draftmesh.shared.settings import Positive

_MOST_LAYERS = 4096


class DecoderConfig(msgspec.Struct, kw_only=True):
    """The configuration of a decoder, which each family subclasses with its own keys of config.json.

    A field's type must reject any value that the kernels do not implement.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    """The family's defaults for keys that config.json may leave out, `rope_theta` and `partial_rotary_factor` included.
    """
    convention: ClassVar[Convention] = Convention()
    """How the family's safetensors store its tensors. A GGUF has the convention of its `GgufArchitecture`."""
    allows_partial_rope: ClassVar[bool] = False
    may_have_mtp_head: ClassVar[bool] = False

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=_MOST_LAYERS)]
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive
    max_position_embeddings: Positive
    rope: Rope
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    quantization_config: None = None
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None
    transformers_weights: None = None
    is_causal: bool = True
    mlp_bias: bool = False
    layer_types: list[str] | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Turns config.json, in any of its spellings, into this class's fields."""
        fields = cls.defaults | fields
        heads = fields.get("num_attention_heads") or 1
        return fields | {
            "head_dim": fields.get("head_dim") or fields.get("hidden_size", 0) // heads,
            "num_key_value_heads": fields.get("num_key_value_heads") or heads,
            "rope": rope_parameters(fields),
        }

    def __post_init__(self) -> None:
        rotated = self.rope.rotated(self.head_dim)
        if self.mlp_bias or not self.is_causal:
            raise ValueError("MLP biases and bidirectional attention are not implemented")
        if rotated != self.head_dim and not (
            self.allows_partial_rope and 0 < rotated < self.head_dim and rotated % 2 == 0
        ):
            raise ValueError("this partial_rotary_factor is not implemented")
        if any(factors and len(factors) != rotated // 2 for factors in (self.rope.short_factor, self.rope.long_factor)):
            raise ValueError(f"longrope needs {rotated // 2} factors")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must name every layer")
        if unknown := set(self.layer_types or ()) - {"full_attention", self.other_layer_type()}:
            raise ValueError(f"layers of the type {min(unknown)} are not implemented")
        if any(self.num_attention_heads % spec.kv_heads for spec in self.mixers() if isinstance(spec, AttentionSpec)):
            raise ValueError("the heads must come in equal groups")

    def mixer(self, layer: int) -> MixerSpec:
        return self.attention()

    def mlp_size(self, layer: int) -> int:
        return self.intermediate_size

    def experts(self, layer: int) -> ExpertsSpec | None:
        return None

    def activation(self) -> Activation:
        return SILU

    def multipliers(self) -> Multipliers:
        return Multipliers()

    def sandwich(self) -> SandwichSpec | None:
        return None

    def other_layer_type(self) -> str:
        """Returns the type that `layer_types` may hold beside "full_attention"."""
        return "sliding_attention"

    def is_full(self, layer: int, interval: int) -> bool:
        """Whether a layer has full attention. Without `layer_types`, the last of every `interval` layers has it."""
        return self.layer_types[layer] == "full_attention" if self.layer_types else (layer + 1) % interval == 0

    def attention(self, **features: Any) -> AttentionSpec:
        """Returns Llama's attention, with the fields in `features` changed."""
        plain = AttentionSpec(kv_heads=self.num_key_value_heads, head_dim=self.head_dim, rope=self.rope)
        return replace(plain, **features)

    def mixers(self) -> list[MixerSpec]:
        return [self.mixer(layer) for layer in range(self.num_hidden_layers)]

    def length_limit(self, max_model_len: int | None) -> int:
        """Returns the longest context to serve.

        A longrope model goes past its original length only if --max-model-len asks, because that changes every output.
        """
        if self.rope.rope_type == "longrope" and not max_model_len:
            return min(self.max_position_embeddings, self.rope.original_max_position_embeddings)
        return self.max_position_embeddings
