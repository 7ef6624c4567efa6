"""LFM2: short convolutions between the attention layers."""

from typing import Any, ClassVar

import msgspec

from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.specs import ConvolutionSpec, MixerSpec
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.settings import Positive

_ALIASES = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Lfm2Config(DecoderConfig, kw_only=True):
    defaults: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    convention: ClassVar = Convention(
        renamed={
            "model.norm.": "model.embedding_norm.",
            "input_layernorm": "operator_norm",
            "post_attention_layernorm": "ffn_norm",
            "q_norm": "q_layernorm",
            "k_norm": "k_layernorm",
            "o_proj": "out_proj",
            "mlp.gate_proj": "feed_forward.w1",
            "mlp.up_proj": "feed_forward.w3",
            "mlp.down_proj": "feed_forward.w2",
        }
    )

    full_attn_idxs: list[int] | None = None
    conv_bias: bool = False
    taps: Positive = msgspec.field(default=3, name="conv_L_cache")
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Positive = 256

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().normalize(fields | {ours: fields[name] for name, ours in _ALIASES.items() if name in fields})

    def other_layer_type(self) -> str:
        return "conv"

    def mixer(self, layer: int) -> MixerSpec:
        is_listed = self.full_attn_idxs is None or layer in self.full_attn_idxs
        if self.layer_types[layer] == "full_attention" if self.layer_types else is_listed:
            return self.attention(has_head_norms=True)
        return ConvolutionSpec(channels=self.hidden_size, taps=self.taps, has_bias=self.conv_bias)

    def mlp_size(self, layer: int) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        return -(-int(self.block_ffn_dim_multiplier * size) // self.block_multiple_of) * self.block_multiple_of


def _gguf_keys(keys: ArchitectureKeys, config: Config) -> Config:
    if keys.raw("attention.sliding_window"):
        keys.refuse("sliding windows", "attention.sliding_window")
    kv_heads = keys.sizes("attention.head_count_kv", config["num_hidden_layers"])
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


FAMILY = Family(
    configs={"lfm2": Lfm2Config},
    gguf={"lfm2": GgufArchitecture(model_type="lfm2", own_keys=_gguf_keys, has_unequal_layers=True)},
)
