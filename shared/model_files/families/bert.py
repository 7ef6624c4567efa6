"""BERT, XLM-RoBERTa and nomic-bert: the encoders of embedding and reranking models."""

from typing import Any, ClassVar, Literal

from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.architecture.family import Config, Family, GgufArchitecture
from draftmesh.shared.model_files.architecture.rope import rope_parameters
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys

# Nomic's own code has GPT-2's names for the keys that transformers has under BERT's.
_NOMIC_NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
# Nomic's code has these switches too. Each maps to the one value that is implemented.
_NOMIC_SWITCHES = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved", "causal"], False),
    **dict.fromkeys(["prenorm", "parallel_block", "use_rms_norm", "scale_attn_by_inverse_layer_idx"], False),
    **dict.fromkeys(["moe_every_n_layers", "rotary_emb_scale_base"], 0),
}


class BertConfig(EncoderConfig, kw_only=True):
    pass


class RobertaConfig(EncoderConfig, kw_only=True):
    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Positions start after the id of the padding token."""
        return super().normalize(fields) | {"position_offset": fields.get("pad_token_id", 1) + 1}


class NomicBertConfig(EncoderConfig, kw_only=True):
    defaults: ClassVar = {"max_position_embeddings": 2048, "rope_theta": 1000.0}
    is_gated: ClassVar = True
    has_bias: ClassVar = False

    hidden_act: Literal["silu"] = "silu"

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, implemented in _NOMIC_SWITCHES.items():
            if fields.get(name) not in (None, implemented):
                raise ValueError(f"{name}={fields[name]!r} is not implemented")
        renamed = {ours: fields[theirs] for theirs, ours in _NOMIC_NAMES.items() if fields.get(theirs)}
        fields = super().normalize(renamed | fields)
        # Past its trained length, Nomic's code rescales RoPE by the batch's longest input, so vectors would vary.
        if trained := fields.get("max_trained_positions"):
            fields["max_position_embeddings"] = min(trained, fields["max_position_embeddings"])
        if fields.get("head_dim") not in (None, fields.get("hidden_size", 0) // fields.get("num_attention_heads", 1)):
            raise ValueError("a head_dim other than hidden_size / num_attention_heads is not implemented")
        rope = rope_parameters(fields)
        # Dynamic scaling starts only past max_position_embeddings.
        if rope["rope_type"] not in ("default", "dynamic") or rope.get("partial_rotary_factor", 1) != 1:
            raise ValueError("scaled or partial RoPE is not implemented in this family")
        return fields | {"rope": {"rope_theta": rope["rope_theta"]}}


def _nomic_keys(keys: ArchitectureKeys, config: Config) -> Config:
    return {"rope_theta": keys.number("rope.freq_base", 10000.0), "hidden_act": "silu"}


FAMILY = Family(
    configs={},
    encoders={
        "bert": BertConfig,
        **dict.fromkeys(["xlm-roberta", "roberta", "camembert"], RobertaConfig),
        "nomic_bert": NomicBertConfig,
    },
    gguf={
        # The converter makes XLM-RoBERTa a BERT, by cutting the unused rows off its position embeddings.
        "bert": GgufArchitecture(model_type="bert", is_encoder=True),
        "nomic-bert": GgufArchitecture(model_type="nomic_bert", own_keys=_nomic_keys, is_encoder=True),
    },
)
