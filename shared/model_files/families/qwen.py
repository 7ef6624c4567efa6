"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import ClassVar

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.family import Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import AttentionSpec, ExpertsSpec
from draftmesh.shared.settings import Positive


class Qwen2Config(DecoderConfig, kw_only=True):
    sliding_window: Positive | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def mixer(self, layer: int) -> AttentionSpec:
        return self.attention(window=self.window(layer), has_qkv_bias=True)

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3Config(Qwen2Config, kw_only=True):
    defaults: ClassVar = {"head_dim": 128}

    attention_bias: bool = False

    def mixer(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return self.attention(window=self.window(layer), has_qkv_bias=bias, has_output_bias=bias, has_head_norms=True)


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    defaults: ClassVar = {}

    num_experts: Positive = 128
    num_local_experts: Positive | None = None
    """transformers 5 saves `num_experts` under this name."""
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def experts(self, layer: int) -> ExpertsSpec | None:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return None
        return ExpertsSpec(
            count=self.num_local_experts or self.num_experts,
            active=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
        )


FAMILY = Family(
    configs={"qwen2": Qwen2Config, "qwen3": Qwen3Config, "qwen3_moe": Qwen3MoeConfig},
    gguf={
        "qwen2": GgufArchitecture(model_type="qwen2"),
        "qwen3": GgufArchitecture(model_type="qwen3"),
        "qwen3moe": GgufArchitecture(model_type="qwen3_moe", has_experts=True),
    },
)
