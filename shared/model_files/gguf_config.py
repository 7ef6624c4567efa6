"""A GGUF's architecture, translated into the terms of config.json as llama.cpp interprets it."""

import math
from typing import Any, NoReturn

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import GgufTensor
from draftmesh.shared.model_files.gguf_header import GgufHeader

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# Metadata that changes the computation in a way that we lack: its key, the value that changes nothing, and its meaning.
_UNSUPPORTED = [
    ("{}.expert_count", 0, "a mixture of experts"),
    ("{}.attention.causal", True, "bidirectional attention"),
    ("{}.pooling_type", 0, "pooling, as embedding and reranking models do"),
    ("{}.nextn_predict_layers", 0, "multi-token prediction layers"),
    ("{}.rope.scaling.attn_factor", 1, "a RoPE attention factor"),
    ("prism.hadamard.version", None, "Hadamard-rotated weights"),
]


def translate_config(header: GgufHeader, tensors: dict[str, GgufTensor]) -> dict[str, Any]:
    architecture = header.require("general.architecture", str)
    if architecture not in _ARCHITECTURES:
        raise DraftmeshError(
            f"{header.path} has the architecture {architecture!r}, and a GGUF must have one of "
            f"{', '.join(_ARCHITECTURES)}; try the model's safetensors."
        )
    for pattern, neutral, meaning in _UNSUPPORTED:
        if header.metadata.get(key := pattern.format(architecture), neutral) != neutral:
            _refuse(header, meaning, key)

    def size(name: str, default: int | None = None) -> int:
        key = f"{architecture}.{name}"
        if default and key not in header.metadata:
            return default
        value: int | list[int] = header.require(key, int | list[int])  # type: ignore[arg-type]
        if isinstance(value, list):
            if len(set(value)) != 1:
                _refuse(header, "layers of different sizes", key)
            value = value[0]
        _require_positive(header, key, value)
        return value

    hidden_size, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", hidden_size // heads)
    if size("attention.value_length", hidden_size // heads) != head_dim:
        _refuse(header, "keys and values of different sizes", f"{architecture}.attention.value_length")
    if "token_embd.weight" not in tensors:
        raise DraftmeshError(f"{header.path} lacks the tensor token_embd.weight, so it is not a whole model.")
    return {
        "model_type": architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": _positive_float(header, f"{architecture}.attention.layer_norm_rms_epsilon"),
        "rope_theta": _positive_float(header, f"{architecture}.rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(header, architecture),
        "partial_rotary_factor": size("rope.dimension_count", head_dim) / head_dim,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        # In these architectures llama.cpp attends to the whole context, even if the file states a window.
        "sliding_window": None,
    }


def _rope_scaling(header: GgufHeader, architecture: str) -> dict[str, Any] | None:
    """Llama 3's scaling is not here: the converter turns it into the tensor rope_freqs.weight."""
    type_key = f"{architecture}.rope.scaling.type"
    kind = header.get(type_key, str) or "linear"
    if kind == "none":
        return None
    if kind != "linear":
        _refuse(header, f"the RoPE scaling {kind!r}", type_key)
    for key in (f"{architecture}.rope.scaling.factor", f"{architecture}.rope.scale_linear"):
        if header.get(key, float) not in (None, 0, 1):  # 0 stands for no scaling too.
            return {"rope_type": "linear", "factor": _positive_float(header, key)}
    return None


def _positive_float(header: GgufHeader, key: str, default: float | None = None) -> float:
    value = default if default and key not in header.metadata else header.require(key, float)
    _require_positive(header, key, value)
    return value


def _require_positive(header: GgufHeader, key: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise DraftmeshError(f"{header.path} has an invalid value for {key!r}: {value} is not a positive number.")


def _refuse(header: GgufHeader, feature: str, key: str) -> NoReturn:
    raise DraftmeshError(f"{header.path} uses {feature} ({key}), which is not supported in a GGUF.")
