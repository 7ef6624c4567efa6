"""What each of llama.cpp's architectures adds to a Llama, in the terms of config.json."""

from collections.abc import Callable
from typing import Any

from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys

Config = dict[str, Any]

_GRANITE_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_GEMMA3_27B_LAYERS = 62


def _plain(keys: ArchitectureKeys, config: Config) -> Config:
    return {}


def _smollm3(keys: ArchitectureKeys, config: Config) -> Config:
    """The usual pattern is left out, because the configuration is part of the weights' identity in every release."""
    pattern = keys.get("attention.rope_pattern", list[bool]) or []
    is_usual = all(has_rope == bool((layer + 1) % 4) for layer, has_rope in enumerate(pattern))
    return {} if is_usual else {"no_rope_layers": list(map(int, pattern))}


def _phi3(keys: ArchitectureKeys, config: Config) -> Config:
    return {"sliding_window": keys.get("attention.sliding_window", int) or None}


def _granite(keys: ArchitectureKeys, config: Config) -> Config:
    if keys.raw("rope.scaling.finetuned") is False:
        keys.refuse("attention without RoPE", "rope.scaling.finetuned")
    multipliers = {ours: keys.number(name, 1.0) for ours, name in _GRANITE_MULTIPLIERS.items()}
    return multipliers | {"attention_multiplier": keys.number("attention.scale", config["head_dim"] ** -0.5)}


def _qwen3_5(keys: ArchitectureKeys, config: Config) -> Config:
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


def _windows(keys: ArchitectureKeys, config: Config, interval: int) -> Config:
    layers, name = config["num_hidden_layers"], "attention.sliding_window_pattern"
    if not isinstance(keys.raw(name, interval), int):
        slides = keys.get(name, list[bool]) or []
    else:
        slides = [(layer + 1) % keys.size(name, interval) > 0 for layer in range(layers)]
    if len(slides) < layers:
        keys.refuse("a list that is shorter than the layers", name)
    return {
        "sliding_window": keys.size("attention.sliding_window", config["max_position_embeddings"]),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides[:layers]],
    }


def _gemma(keys: ArchitectureKeys, config: Config) -> Config:
    ropes = {"sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10000.0)}}
    own = {"rope_parameters": ropes, "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None}
    if not keys.raw("attention.sliding_window"):
        keys.raw("attention.sliding_window_pattern")  # Without a window, the pattern has no effect.
        return own | {"sliding_window": 1, "layer_types": ["full_attention"] * config["num_hidden_layers"]}
    return own | _windows(keys, config, 6)


def _gemma3(keys: ArchitectureKeys, config: Config) -> Config:
    """The file does not state the scale of the queries, so it is known by the model's size, as in llama.cpp."""
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _gemma(keys, config) | {"query_pre_attn_scalar": scalar}


def _gemma4(keys: ArchitectureKeys, config: Config) -> Config:
    own, layers = _gemma(keys, config), config["num_hidden_layers"]
    full = [layer for layer, kind in enumerate(own["layer_types"]) if kind == "full_attention"]
    local_dim, kv_heads = keys.size("attention.key_length_swa"), keys.sizes("attention.head_count_kv", layers)
    if keys.size("attention.value_length_swa", local_dim) != local_dim:
        keys.refuse("keys and values of different sizes", "attention.value_length_swa")
    if keys.size("rope.dimension_count_swa", local_dim) != local_dim:
        keys.refuse("partial RoPE in its sliding layers", "rope.dimension_count_swa")
    return own | {
        "per_layer_config": {
            str(layer): {"head_dim": config["head_dim"] if layer in full else local_dim, "num_key_value_heads": count}
            for layer, count in enumerate(kv_heads)
        },
        "attention_k_eq_v": bool(full) and f"blk.{full[0]}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int) or 0,
        "use_double_wide_mlp": len(set(keys.sizes("feed_forward_length", layers))) > 1,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int) or 0,
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
    }


def _gpt_oss(keys: ArchitectureKeys, config: Config) -> Config:
    """Older files do not say that its YaRN is not truncated."""
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    return _windows(keys, config, 2) | {"rope_scaling": scaling | {"truncate": bool(scaling.get("truncate"))}}


def _lfm2(keys: ArchitectureKeys, config: Config) -> Config:
    if keys.raw("attention.sliding_window"):
        keys.refuse("sliding windows", "attention.sliding_window")
    kv_heads = keys.sizes("attention.head_count_kv", config["num_hidden_layers"])
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


ARCHITECTURES: dict[str, tuple[str, Callable[[ArchitectureKeys, Config], Config]]] = {
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _plain),
    "mistral3": ("ministral3", _plain),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5),
    "qwen3moe": ("qwen3_moe", _plain),
    "smollm3": ("smollm3", _smollm3),
}
"""Each one's `model_type`, and its own keys, given those that all have."""
WITH_EXPERTS = ("gemma4", "gpt-oss", "granitemoe", "qwen35moe", "qwen3moe")
WITH_UNEQUAL_LAYERS = ("gemma4", "lfm2")
