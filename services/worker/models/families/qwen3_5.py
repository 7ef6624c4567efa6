"""Qwen3.5 and 3.6, dense and MoE: three gated-delta layers for each layer of gated attention."""

from typing import ClassVar

from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.specs import (
    ExpertsSpec,
    GatedDeltaSpec,
    MixerSpec,
)
from draftmesh.shared.settings import Positive


class Qwen35Config(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}
    norm_offset: ClassVar[float] = 1.0
    allows_partial_rope: ClassVar[bool] = True
    may_have_mtp_head: ClassVar[bool] = True

    attention_bias: bool = False
    full_attention_interval: Positive = 4
    linear_conv_kernel_dim: Positive = 4
    linear_key_head_dim: Positive = 128
    linear_value_head_dim: Positive = 128
    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32

    def other_layer_type(self) -> str:
        return "linear_attention"

    def mixer(self, layer: int) -> MixerSpec:
        if self.is_full(layer, self.full_attention_interval):
            bias = self.attention_bias
            return self.attention(has_gate=True, has_head_norms=True, has_qkv_bias=bias, has_output_bias=bias)
        return GatedDeltaSpec(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    intermediate_size: int = 0
    num_experts: Positive = 256
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 512
    shared_expert_intermediate_size: Positive = 512

    def experts(self, layer: int) -> ExpertsSpec:
        return ExpertsSpec(
            count=self.num_experts,
            active=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            shared_size=self.shared_expert_intermediate_size,
        )
