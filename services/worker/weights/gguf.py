"""The tensors of a GGUF file, with what llama.cpp's converter did to their names and rows undone."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import FLOAT_TYPES, Checkpoint, Weight, storage_dtype
from draftmesh.shared.model_files.base import ModelFiles

_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_ROPE_DIVISORS = "rope_freqs.weight"
_ROTATED = re.compile(r"\.attn_[qk]\.")


def gguf_name(name: str) -> str:
    """The GGUF name of one of transformers' tensors."""
    module, _, parameter = name.rpartition(".")
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        return f"blk.{layer[1]}.{_MODULES[layer[2]]}.{parameter}"
    return f"{_MODULES[module]}.{parameter}"


class GgufCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles) -> None:
        self._path = files.path
        self._tensors = files.gguf_tensors or {}
        self._unread = set(self._tensors)
        self._head_dim: int = files.config["head_dim"]
        self._has_paired_rows = files.config["model_type"] in ("llama", "mistral")
        self.quantized_formats = frozenset(tensor.type for tensor in self._tensors.values()).difference(FLOAT_TYPES)

    def __contains__(self, name: str) -> bool:
        return gguf_name(name) in self._tensors

    def read(self, name: str, *shape: int) -> Weight:
        weight = self._map(name := gguf_name(name), shape)
        if not (self._has_paired_rows and _ROTATED.search(name)):
            return weight
        # llama.cpp rotates neighbouring elements of a head together, and transformers those half a head apart.
        pairs = weight.blocks.reshape(-1, self._head_dim // 2, 2, *weight.blocks.shape[1:])
        return replace(weight, blocks=pairs.swapaxes(1, 2).reshape(weight.blocks.shape))

    def rope_divisors(self, count: int) -> NDArray[Any] | None:
        return self._map(_ROPE_DIVISORS, (count,)).values() if _ROPE_DIVISORS in self._tensors else None

    def check_all_read(self) -> None:
        if self._unread:
            raise DraftmeshError(f"{self._path} has the tensor {min(self._unread)}, which the fast path would not use.")

    def _map(self, name: str, shape: tuple[int, ...]) -> Weight:
        if not (tensor := self._tensors.get(name)):
            raise DraftmeshError(f"{self._path} lacks the tensor {name}.")
        if tensor.shape != shape:
            raise DraftmeshError(
                f"{self._path} has {name} in the shape {tensor.shape}, but its header implies {shape}."
            )
        self._unread.discard(name)
        data = np.asarray(np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size_bytes))
        return Weight(tensor.type, shape, data.view(storage_dtype(tensor.type)).reshape(*shape[:-1], -1))
