"""GGUFs from Ollama's converter, restated with the keys and tensor names of llama.cpp's.

The differences are those that Ollama lists in its llama/compat/llama-ollama-compat.cpp, and those that its own engine
corrected in published files. A file from llama.cpp's converter passes through unchanged.
"""

import re
from dataclasses import replace

from draftmesh.shared.model_files.base import GgufTensor
from draftmesh.shared.model_files.gguf_header import GgufHeader

_RENAMED_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}
_QWEN3_5_TENSORS = {"ssm_dt": "ssm_dt.bias"}
_RENAMED_TENSORS = {
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gpt-oss": {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
    },
    "qwen35": _QWEN3_5_TENSORS,
    "qwen35moe": _QWEN3_5_TENSORS,
}
"""By architecture, and without the prefix of their block."""
# Ollama keeps the vision and audio encoders, their projector and an MTP head in the model's file.
_NOT_THE_TEXT_MODEL = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_BLOCK_TENSOR = re.compile(r"(blk\.\d+\.)(.+)")

_GEMMA3_SIGNS = (
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_GEMMA3_SCALED_LAYERS = (34, 48, 62)  # Those of the 4B, 12B and 27B models.
_GEMMA3_SCALED_CONTEXT = 131072


def restate_metadata(header: GgufHeader) -> GgufHeader:
    metadata = dict(header.metadata)
    for ollamas, standard in _RENAMED_KEYS.items():
        if ollamas in metadata:
            metadata.setdefault(standard, metadata.pop(ollamas))
    match architecture := metadata.get("general.architecture"):
        case "gemma3" if _is_ollamas_gemma3(header):
            _complete_gemma3(metadata, header)
        case "gemma4" if metadata.get("tokenizer.ggml.model") == "llama":
            metadata["tokenizer.ggml.model"] = "gemma4"
        case "gptoss":
            metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
            metadata |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
            metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        case "mistral3" if metadata.get("tokenizer.ggml.pre") == "default":
            metadata["tokenizer.ggml.pre"] = "tekken"
        case "qwen35" | "qwen35moe":
            # Ollama lists the KV heads of each layer, with 0 for the recurrent ones, and gives a MoE an MLP of size 0.
            key = f"{architecture}.attention.head_count_kv"
            if (
                not isinstance(metadata.get(key, 0), int)
                and len(counts := {*header.require(key, list[int])} - {0}) == 1
            ):
                metadata[key] = counts.pop()
            if metadata.get(key := f"{architecture}.feed_forward_length") == 0:
                del metadata[key]
    return replace(header, metadata=metadata)


def restate_tensors(architecture: str | None, tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Gives only those of the text model."""
    renamed = _RENAMED_TENSORS.get(architecture or "", {})

    def standard_name(name: str) -> str:
        match = _BLOCK_TENSOR.fullmatch(name)
        return match[1] + renamed.get(match[2], match[2]) if match else name

    return {standard_name(name): tensor for name, tensor in tensors.items() if not name.startswith(_NOT_THE_TEXT_MODEL)}


def _is_ollamas_gemma3(header: GgufHeader) -> bool:
    always_written = {"gemma3.attention.layer_norm_rms_epsilon", "gemma3.rope.freq_base"}  # By llama.cpp.
    return any(key in header.metadata for key in _GEMMA3_SIGNS) or not always_written <= header.metadata.keys()


def _complete_gemma3(metadata: dict[str, object], header: GgufHeader) -> None:
    """Ollama's engine had these values built in, so its files leave them out."""
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    context = header.get("gemma3.context_length", int) or 0
    if not 0 < (header.get("gemma3.attention.sliding_window", int) or 0) < context:
        return  # It is not one of Google's models, but another with their architecture.
    if context >= _GEMMA3_SCALED_CONTEXT or metadata.get("gemma3.block_count") in _GEMMA3_SCALED_LAYERS:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if metadata.get("gemma3.final_logit_softcapping") == 30:  # Gemma 2's cap, which early files carry by mistake.
        del metadata["gemma3.final_logit_softcapping"]
