"""What llama.cpp's converter calls transformers' tensors."""

import re

# These names apply to a module's weight and bias. Where architectures use different names, each is tried in turn.
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.norm": "token_embd_norm output_norm",
    "lm_head": "output",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "input_norm": "enc.output_norm",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "masked_embedding.centroids": "masked_embd_centroids",
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{number}": f"post_ffw_norm{number}" for number in ("", "_1", "_2")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkv_z": "attn_qkv_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b_a": "ssm_beta_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_PARAMETERS = {
    "d2t": "d2t",
    "t2d": "t2d",
    "masked_embedding.token_ordering": "masked_embd_ordering",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate", "up", "gate_up", "down")},
    **{f"mlp.experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate", "up", "down")},
}


def gguf_names(name: str, layers: int) -> list[str]:
    """Returns the names that one of transformers' tensors can have in a GGUF, with the most usual one last."""
    block = ""
    if name.startswith("mtp."):  # The head is the block after the model's `layers`.
        block, name = f"blk.{layers}.", name.removeprefix("mtp.layers.0.")
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
        block, name = f"blk.{layer[1]}.", layer[2]
    if name in _PARAMETERS:
        return [block + _PARAMETERS[name]]
    module, _, parameter = name.rpartition(".")
    return [f"{block}{stored}.{parameter}" for stored in _MODULES.get(module, module).split()]
