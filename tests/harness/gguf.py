"""GGUF files for tests, written with the gguf package and laid out as llama.cpp's converter does it."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from draftmesh.services.worker.weights.base import Weight


def write_gguf(path, metadata, tensors=None, *, tensors_per_shard=0):
    """Writes a GGUF, and returns its path or first shard.

    `tensors` are `Weight`s. A metadata value of None leaves its key out.
    """
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), split_max_tensors=tensors_per_shard)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (tensors or {}).items():
        blocks = np.ascontiguousarray(weight.blocks).view(np.uint8)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[weight.format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def architecture_metadata(config):
    kind, rope = config["model_type"], config.get("rope_parameters") or {}
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    values = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "rope.freq_base": float(rope.get("rope_theta", config.get("rope_theta", 1e4))),
    }
    if rope.get("rope_type") == "linear":
        values |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    return {"general.architecture": kind} | {f"{kind}.{name}": value for name, value in values.items()}


def tokenizer_metadata(folder, pre="smollm", padding=0):
    """Returns the GGUF metadata for a byte-level BPE tokenizer.json.

    Like the converter, it can pad the tokens to the embedding's rows.
    """
    source = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    ids = source["model"]["vocab"]
    tokens, added = sorted(ids, key=ids.get), {token["content"] for token in source["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in source["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{len(tokens) + i}]" for i in range(padding)],
        "tokenizer.ggml.token_type": list(map(int, kinds + [gguf.TokenType.UNUSED] * padding)),
        "tokenizer.ggml.merges": merges or ["no merge"],  # The writer refuses an empty array.
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings["chat_template"],
    }


def converted_tensors(config, weights):
    """Returns `weights` under llama.cpp's names, with a Llama's query and key rows in llama.cpp's order."""
    kind = config["model_type"]
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names, tensors = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for name, weight in weights.items():
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            size = weight.shape[0] // heads
            order = [head * size + k // 2 + k % 2 * size // 2 for head in range(heads) for k in range(size)]
            weight = Weight(weight.format, weight.shape, weight.blocks[order])
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight
    return tensors


def convert(folder, path, format="F32", changes=None, **options):
    """Converts a model's folder to a GGUF. Matrices whose rows are whole blocks are stored in `format`."""

    def stored(values):
        if values.ndim == 1 or values.shape[1] % 32 or format == "F32":
            return Weight.of(values)
        return Weight(format, values.shape, gguf.quantize(values, gguf.GGMLQuantizationType[format]))

    config = json.loads((folder / "config.json").read_bytes())
    weights = {name: stored(w.astype(np.float32)) for name, w in load_file(folder / "model.safetensors").items()}
    metadata = architecture_metadata(config) | tokenizer_metadata(folder) | (changes or {})
    return write_gguf(path, metadata, converted_tensors(config, weights), **options)
