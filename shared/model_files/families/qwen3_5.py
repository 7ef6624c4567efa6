"""Qwen3.5 and 3.6, dense and MoE: three gated-delta layers for each layer of gated attention."""

from functools import partial
from typing import ClassVar

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture, Metadata, OllamaQuirks
from draftmesh.shared.model_files.architecture.specs import ExpertsSpec, GatedDeltaSpec, MixerSpec
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.settings import Positive


class Qwen35Config(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}
    convention: ClassVar = Convention(norm_offset=1.0)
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


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    value_heads, layers = keys.size("ssm.time_step_rank"), range(config["num_hidden_layers"])
    return {
        "layer_types": ["linear_attention" if f"blk.{i}.ssm_a" in keys.tensors else "full_attention" for i in layers],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length", int),
    }


def _repair_ollama(metadata: Metadata, header: GgufHeader) -> None:
    """Ollama lists the KV heads of each layer, with 0 for the recurrent ones, and gives a MoE an MLP of size 0."""
    architecture = metadata["general.architecture"]
    key = f"{architecture}.attention.head_count_kv"
    if not isinstance(metadata.get(key, 0), int) and len(counts := {*header.require(key, list[int])} - {0}) == 1:
        metadata[key] = counts.pop()
    if metadata.get(key := f"{architecture}.feed_forward_length") == 0:
        del metadata[key]


_architecture = partial(
    GgufArchitecture,
    own_keys=_gguf_keys,
    convention=Convention(logarithmic_decay=False, tiled_value_heads=True),
    ollama=OllamaQuirks(renamed_tensors={"ssm_dt": "ssm_dt.bias"}, repair=_repair_ollama),
)
FAMILY = Family(
    configs={"qwen3_5_text": Qwen35Config, "qwen3_5_moe_text": Qwen35MoeConfig},
    multimodal={"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"},
    gguf={
        "qwen35": _architecture(model_type="qwen3_5_text"),
        "qwen35moe": _architecture(model_type="qwen3_5_moe_text", has_experts=True),
    },
)
