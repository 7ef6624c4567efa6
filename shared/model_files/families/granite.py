"""Granite 3, dense and MoE: a Llama with four multipliers."""

from typing import Annotated, ClassVar

import msgspec

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import AttentionSpec, ExpertsSpec, Multipliers
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.settings import Positive

_GGUF_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class GraniteConfig(DecoderConfig, kw_only=True):
    attention_bias: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    logits_scaling: Annotated[float, msgspec.Meta(gt=0)] = 1.0

    def mixer(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return self.attention(scale=self.attention_multiplier, has_qkv_bias=bias, has_output_bias=bias)

    def multipliers(self) -> Multipliers:
        return Multipliers(
            embedding=self.embedding_multiplier, residual=self.residual_multiplier, logits=1 / self.logits_scaling
        )


class GraniteMoeConfig(GraniteConfig, kw_only=True):
    convention: ClassVar = Convention(
        renamed={
            "mlp.gate.": "block_sparse_moe.router.layer.",
            "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
            "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
        }
    )

    num_local_experts: Positive = 8
    num_experts_per_tok: Positive = 2

    def experts(self, layer: int) -> ExpertsSpec:
        return ExpertsSpec(
            count=self.num_local_experts, active=self.num_experts_per_tok, intermediate_size=self.intermediate_size
        )


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    if keys.raw("rope.scaling.finetuned") is False:
        keys.refuse("attention without RoPE", "rope.scaling.finetuned")
    multipliers = {ours: keys.number(name, 1.0) for ours, name in _GGUF_MULTIPLIERS.items()}
    return multipliers | {"attention_multiplier": keys.number("attention.scale", config["head_dim"] ** -0.5)}


FAMILY = Family(
    configs={"granite": GraniteConfig, "granitemoe": GraniteMoeConfig},
    gguf={
        "granite": GgufArchitecture(model_type="granite", own_keys=_gguf_keys, has_paired_rows=True),
        "granitemoe": GgufArchitecture(
            model_type="granitemoe", own_keys=_gguf_keys, has_paired_rows=True, has_experts=True
        ),
    },
)
