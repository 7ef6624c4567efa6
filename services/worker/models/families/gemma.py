"""Gemma 3 and 4: sliding layers between the full ones, each kind with its own RoPE."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.rope import Rope, rope_parameters
from draftmesh.services.worker.models.specs import (
    GELU,
    Activation,
    AttentionSpec,
    ExpertsSpec,
    Multipliers,
    SandwichSpec,
)
from draftmesh.shared.settings import Positive

_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}


class _GemmaConfig(DecoderConfig, kw_only=True):
    local_rope: Rope
    sliding_window: Positive
    sliding_window_pattern: Positive = 6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = cls.defaults | fields
        ropes = fields.get("rope_parameters") or cls.defaults.get("rope_parameters", {})
        full = (ropes.get("full_attention") or {}) | (fields.get("rope_scaling") or {})
        local = {"rope_theta": fields.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
        own = {
            "rope_parameters": full,
            "rope_scaling": None,
            "local_rope": rope_parameters(local),
            "hidden_act": "silu",
        }
        return super().normalize(fields | own)

    def activation(self) -> Activation:
        return GELU

    def multipliers(self) -> Multipliers:
        return Multipliers(embedding=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping or 0.0)

    def gemma_attention(self, layer: int, **features: Any) -> AttentionSpec:
        if not self.is_full(layer, self.sliding_window_pattern):
            features |= {"window": self.sliding_window, "rope": self.local_rope}
        bias = self.attention_bias
        return self.attention(has_head_norms=True, has_qkv_bias=bias, has_output_bias=bias, **features)


class Gemma3Config(_GemmaConfig, kw_only=True):
    defaults: ClassVar = _SIZES | {"vocab_size": 262208, "sliding_window": 4096, "rope_theta": 1e6}
    norm_offset: ClassVar[float] = 1.0

    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        self.is_causal &= not self.use_bidirectional_attention
        super().__post_init__()

    def mixer(self, layer: int) -> AttentionSpec:
        return self.gemma_attention(layer, scale=self.query_pre_attn_scalar**-0.5)

    def sandwich(self) -> SandwichSpec:
        return SandwichSpec()


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class Gemma4Config(_GemmaConfig, kw_only=True):
    defaults: ClassVar = _SIZES | {
        "sliding_window": 512,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    }
    renamed: ClassVar = {"mlp.gate.": "router.proj.", "mlp.experts.": "experts."}

    per_layer_config: dict[str, _Heads] | None = None
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0, multiple_of=32)] | None = 256
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Positive | None = None
    top_k_experts: Positive | None = None
    moe_intermediate_size: Positive | None = None

    def is_full(self, layer: int, interval: int) -> bool:
        return layer == self.num_hidden_layers - 1 or super().is_full(layer, interval)

    def mixer(self, layer: int) -> AttentionSpec:
        is_full, heads = self.is_full(layer, self.sliding_window_pattern), _Heads()
        if self.per_layer_config is not None:
            heads = next((own for index, own in self.per_layer_config.items() if int(index) == layer), heads)
        elif is_full:
            heads = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        source = None
        if self._shares_kv(layer):  # It reads the last layer of its own kind that has keys.
            own = range(self.num_hidden_layers - self.num_kv_shared_layers)
            if not (alike := [index for index in own if self.is_full(index, self.sliding_window_pattern) == is_full]):
                raise ValueError("num_kv_shared_layers leaves a layer without keys")
            source = alike[-1]
        return self.gemma_attention(
            layer,
            kv_heads=heads.num_key_value_heads or self.num_key_value_heads,
            head_dim=heads.head_dim or self.head_dim,
            scale=1.0,
            has_value_norm=True,
            values_are_keys=is_full and self.attention_k_eq_v,
            reads_layer=source,
        )

    def mlp_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self._shares_kv(layer) else 1)

    def experts(self, layer: int) -> ExpertsSpec | None:
        if not self.enable_moe_block:
            return None
        return ExpertsSpec(
            count=self.num_experts or 0,
            active=self.top_k_experts or 0,
            intermediate_size=self.moe_intermediate_size or 0,
        )

    def sandwich(self) -> SandwichSpec:
        return SandwichSpec(has_layer_scalars=True, per_layer_size=self.hidden_size_per_layer_input or 0)

    def _shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    defaults: ClassVar = Gemma4Config.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
