"""A tiny configuration for each family, in which every feature of that family affects the logits."""

YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 128}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
PHI3 = {"hidden_size": 96, "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, "sliding_window": 90}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.6, "logits_scaling": 3.0}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"sliding_window": 21, "final_logit_softcapping": 2.0, "layer_types": [_SLIDING, _FULL]}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": 101}
_GEMMA3_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}

FAMILIES = {
    "smollm3": {"num_hidden_layers": 4},
    "granite": _GRANITE | {"attention_bias": True},
    "phi3": PHI3 | {"original_max_position_embeddings": 512},
    "ministral3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}},
    "granitemoe": _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 24},
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "layer_types": [_SLIDING] * 5 + [_FULL]}
    | {"query_pre_attn_scalar": 16, "rope_parameters": _GEMMA3_ROPES},
    "gemma4_text-small": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL] * 2,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text-moe": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gpt_oss": {
        "sliding_window": 20,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"], "hidden_size": 96, "block_multiple_of": 8},
}
"""Each key starts with the model_type. All of these models can be written as a GGUF."""
VARIANTS = {
    "qwen3-yarn": {"rope_parameters": YARN | {"truncate": False}},
    "smollm3-sliding": {"num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 30},
    "qwen3_moe-mixed": _EXPERTS | {"mlp_only_layers": [0]},
    "gemma4_text-wide": _GEMMA4 | {"hidden_size_per_layer_input": 0, "global_head_dim": 512},
    "gemma4_unified_text": _GEMMA | {"global_head_dim": 32},
    "gpt_oss-clamped": FAMILIES["gpt_oss"] | {"swiglu_limit": 0.5},
    "lfm2-biased": FAMILIES["lfm2"] | {"conv_bias": True, "conv_L_cache": 5, "hidden_size": 72},
}


def family_model(tiny_model, name, **overrides):
    return tiny_model(name.partition("-")[0], **(FAMILIES | VARIANTS)[name] | overrides)


def add_mtp_head(folder):
    """Gives a Qwen3.5 folder a random head. Returns it as a plain torch function from a text and a path to logits."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    served = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = type(served.config).from_dict(
        served.config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    )
    torch.manual_seed(1)
    layer, size = transformers.AutoModel.from_config(config).float().eval(), config.hidden_size
    norms = {name: type(layer.norm)(size, config.rms_norm_eps) for name in ("embedding", "hidden")}
    fc = torch.nn.Linear(2 * size, size, bias=False)
    tensors = {name: tensor for name, tensor in layer.state_dict().items() if "embed_tokens" not in name}
    tensors |= {f"pre_fc_norm_{name}.weight": norm.weight.data for name, norm in norms.items()}
    tensors["fc.weight"] = fc.weight.data
    for tensor in tensors.values():
        tensor.copy_((tensor + (0.2 * torch.randn_like(tensor) if tensor.ndim == 1 else 0)).bfloat16())
    path = folder / "model.safetensors"
    save_file(load_file(path) | {f"mtp.{name}": tensor.bfloat16() for name, tensor in tensors.items()}, path)

    @torch.inference_mode()
    def guess(tokens, path):
        hidden = served.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            embedded = served.model.embed_tokens(torch.tensor([tokens[1:] + path[:depth]]))
            both = torch.cat([norms["embedding"](embedded), norms["hidden"](hidden)], -1)
            hidden = torch.cat([hidden, layer(inputs_embeds=fc(both)).last_hidden_state[:, -1:]], 1)
        return served.lm_head(hidden[0, -1]).numpy()

    return guess
