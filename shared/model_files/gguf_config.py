"""A GGUF's architecture, translated into the terms of config.json as llama.cpp interprets it."""

from fnmatch import fnmatchcase

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.architecture.family import Config, GgufArchitecture
from draftmesh.shared.model_files.base import GgufTensor
from draftmesh.shared.model_files.families import GGUF_ARCHITECTURES
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys

_MOST_LAYERS = 4096
# These keys change the computation in a way that is not implemented. Each maps to its neutral value and its meaning.
_UNSUPPORTED = {
    "rope.scaling.yarn_attn_factor": (None, "a YaRN attention factor"),
    "rope.scaling.yarn_ext_factor": (None, "a YaRN extrapolation factor"),
    "deepstack_mapping": (None, "image features in its layers"),
}
# A file is refused for any key that the translation does not read, unless the key is in one of the next two tables.
_HARMLESS = (
    # These describe images and sound, which are not served.
    *("vision.*", "audio.*", "mm.*", "clip.*", "image_token_i*", "vision_*_token_id", "spatial_merge_size"),
    # Multimodal RoPE divides the frequencies among axes, but text has the same position on all of them.
    *("rope.dimension_sections", "rope.section_order", "rope.mrope_*", "mrope_sections"),
    # The tensors carry the same information, and a file with an unused tensor is refused.
    *("vocab_size", "full_attention_interval", "attention.recurrent_layers", "tensor_data_layout"),
    *("expert_used_count", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    # A Granite 4 without Mamba layers still states their sizes. A file that has such layers is refused for its tensors.
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
    # These are read whenever the file's kind of RoPE scaling has a use for them.
    *("rope.scaling.factor", "rope.scale_linear", "rope.scaling.original_context_length", "rope.scaling.finetuned"),
    *("rope.scaling.yarn_beta_*", "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_truncate"),
    # Decoders have RMS norms and encoders have LayerNorms. Each reads the epsilon of its own kind.
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    # These say what becomes of the final hidden states, and `gguf_encoder` reads them.
    *("pooling_type", "classifier.output_labels", "normalize_embeddings"),
    # This is read in the architectures that have sliding layers. In the others, llama.cpp ignores it too.
    "attention.sliding_window",
)
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_gating_func": (1,),  # 1 stands for softmax.
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "norm_top_k_prob": (True,),
    "rope.scaling.mscale": (1,),
    "ssm.v_head_reordered": (True,),
    "use_parallel_residual": (False,),
}


def translate_config(header: GgufHeader, tensors: dict[str, GgufTensor]) -> Config:
    keys = ArchitectureKeys(header, tensors)
    if keys.architecture not in GGUF_ARCHITECTURES:
        known = sorted(name for name, each in GGUF_ARCHITECTURES.items() if not each.is_head)
        raise DraftmeshError(
            f"{header.path} has the architecture {keys.architecture!r}, and a GGUF must have one of "
            f"{', '.join(known)}; try the model's safetensors."
        )
    for name, (neutral, meaning) in _UNSUPPORTED.items():
        if keys.raw(name, neutral) != neutral:
            keys.refuse(meaning, name)
    if (key := "prism.hadamard.version") in header.metadata:
        raise DraftmeshError(f"{header.path} uses Hadamard-rotated weights ({key}), which is not supported in a GGUF.")
    architecture = GGUF_ARCHITECTURES[keys.architecture]
    if keys.raw("attention.causal", not architecture.is_encoder) == architecture.is_encoder:
        keys.refuse("causal attention" if architecture.is_encoder else "bidirectional attention", "attention.causal")
    common = _encoder_keys(keys) if architecture.is_encoder else _common_keys(keys, architecture)
    config = {"model_type": architecture.model_type} | common
    config |= architecture.own_keys(keys, config)
    _refuse_unread_keys(keys, config)
    return config


def _refuse_unread_keys(keys: ArchitectureKeys, config: Config) -> None:
    """Refuses a file with an unknown key, which could change the computation and silently make answers wrong."""
    harmless_values = _HARMLESS_VALUES | {
        "attention.head_dim": (config["head_dim"],),
        "rope.freq_base_swa": (config.get("rope_theta"),),
    }
    for name in keys.unread():
        if not (any(fnmatchcase(name, each) for each in _HARMLESS) or keys.raw(name) in harmless_values.get(name, ())):
            keys.refuse("a setting that could change its answers", name[:80])


def _common_keys(keys: ArchitectureKeys, architecture: GgufArchitecture) -> Config:
    hidden_size, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden_size // heads)
    if keys.size("attention.value_length", hidden_size // heads) != head_dim:
        keys.refuse("keys and values of different sizes", "attention.value_length")
    embedding = keys.tensors.get("token_embd.weight")
    if not embedding and not architecture.is_head:
        raise DraftmeshError(f"{keys.header.path} lacks the tensor token_embd.weight, so it is not a whole model.")
    mtp_layers = keys.get("nextn_predict_layers", int) or 0
    if architecture.is_head:
        mtp_layers = 0
    if not 0 < (layers := keys.size("block_count") - mtp_layers) <= _MOST_LAYERS:
        keys.refuse(f"{layers} layers", "block_count")

    def size(name: str, default: int | None = None) -> int:
        """Reads a size.

        If layers may differ, this is the first nonzero one, and the family's own keys give the others.
        """
        if not architecture.has_unequal_layers:
            return keys.size(name, default)
        return keys.only(name, [each for each in keys.sizes(name, layers) if each][:1])

    experts = _experts(keys, architecture)
    return experts | {
        "vocab_size": embedding.shape[0] if embedding else keys.size("vocab_size"),
        "hidden_size": hidden_size,
        "intermediate_size": size("feed_forward_length", experts.get("moe_intermediate_size")),
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": mtp_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys),
        "partial_rotary_factor": keys.size("rope.dimension_count", head_dim) / head_dim,
        "attention_bias": any(name.endswith(".attn_q.bias") for name in keys.tensors),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "sliding_window": None,
    }


def _encoder_keys(keys: ArchitectureKeys) -> Config:
    hidden_size, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = hidden_size // heads
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        if keys.size(name, head_dim) != head_dim:
            keys.refuse("heads of a size of their own", name)
    if keys.size("attention.head_count_kv", heads) != heads:
        keys.refuse("grouped queries in an encoder", "attention.head_count_kv")
    if _rope_scaling(keys):
        keys.refuse("RoPE scaling in an encoder", "rope.scaling.type")
    if not (embedding := keys.tensors.get("token_embd.weight")):
        raise DraftmeshError(f"{keys.header.path} lacks the tensor token_embd.weight, so it is not a whole model.")
    types = keys.tensors.get("token_types.weight")
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        # The converter stores a table of one row as a vector.
        "type_vocab_size": types.shape[0] if types and len(types.shape) > 1 else 1,
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "hidden_act": "gelu",
    }


def _experts(keys: ArchitectureKeys, architecture: GgufArchitecture) -> Config:
    if not keys.raw("expert_count"):
        return {}
    if not architecture.has_experts:
        keys.refuse("a mixture of experts", "expert_count")
    size_key = "expert_feed_forward_length" if keys.raw("expert_feed_forward_length") else "feed_forward_length"
    return dict.fromkeys(["num_experts", "num_local_experts"], keys.size("expert_count")) | {
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size(size_key),
        "norm_topk_prob": True,
    }


def _rope_scaling(keys: ArchitectureKeys) -> Config | None:
    """The converter turns Llama 3's scaling into the tensor rope_freqs, and longrope's factors into two others."""
    kind = keys.get("rope.scaling.type", str) or "linear"
    if "rope_factors_long.weight" in keys.tensors:
        return {
            "rope_type": "longrope",
            "original_max_position_embeddings": keys.size("rope.scaling.original_context_length"),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
        }
    if keys.raw("rope.scaling.attn_factor", 1) != 1:
        keys.refuse("a RoPE attention factor", "rope.scaling.attn_factor")
    if kind == "yarn":
        return {
            "rope_type": "yarn",
            "factor": keys.number("rope.scaling.factor"),
            "original_max_position_embeddings": keys.size("rope.scaling.original_context_length"),
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool),
            "mscale": 1.0,
            "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier", float),
            "llama_4_scaling_beta": keys.get("attention.temperature_scale", float),
        }
    if keys.raw("attention.temperature_scale"):
        keys.refuse("scaling of queries without YaRN", "attention.temperature_scale")
    if kind in ("none", "default"):
        return None
    if kind != "linear":
        keys.refuse(f"the RoPE scaling {kind!r}", "rope.scaling.type")
    for name in ("rope.scaling.factor", "rope.scale_linear"):
        if keys.get(name, float) not in (None, 0, 1):  # 0 stands for no scaling too.
            return {"rope_type": "linear", "factor": keys.number(name)}
    return None
