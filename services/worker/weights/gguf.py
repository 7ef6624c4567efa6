"""The tensors of a GGUF file, with what llama.cpp's converter did to their names and rows undone."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import FLOAT_TYPES, Weight, WeightFiles, storage_dtype
from draftmesh.services.worker.weights.gguf_names import gguf_names
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.families import GGUF_ARCHITECTURES

_ROTATED = re.compile(r"\.attn_[qk]\.")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


class GgufWeights(WeightFiles):
    def __init__(self, files: ModelFiles) -> None:
        config = files.config
        self._path = files.path
        self._tensors = files.gguf_tensors or {}
        layers = self._layers = config["num_hidden_layers"]
        mtp_head = range(layers, layers + config.get("mtp_num_hidden_layers", 0))
        self._unread = {
            name for name in self._tensors if not ((block := _BLOCK.match(name)) and int(block[1]) in mtp_head)
        }
        self._head_dim: int = config["head_dim"]
        self._architecture = next(
            each for each in GGUF_ARCHITECTURES.values() if each.model_type == config["model_type"]
        )
        self.quantized_formats = frozenset(self._tensors[name].type for name in self._unread).difference(FLOAT_TYPES)

    def convention(self, config: DecoderConfig) -> Convention:
        return self._architecture.convention

    def __contains__(self, name: str) -> bool:
        if (
            ".mlp.gate_up_proj." in name and not self._architecture.has_fused_mlp
        ):  # In a GGUF, the fused matrix has the same name as a plain up projection.
            return False
        return self._find(name) in self._tensors and not (self._architecture.has_paired_rows and ".qkv_proj." in name)

    def read(self, name: str, *shape: int) -> Weight:
        weight = self._map(name := self._find(name), shape)
        if not (self._architecture.has_paired_rows and _ROTATED.search(name)):
            return weight
        # llama.cpp rotates neighbouring elements of a head together, and transformers those half a head apart.
        pairs = weight.blocks.reshape(-1, self._head_dim // 2, 2, *weight.blocks.shape[1:])
        return replace(weight, blocks=pairs.swapaxes(1, 2).reshape(weight.blocks.shape))

    def discard(self, name: str) -> None:
        self._unread.discard(self._find(name))

    def rope_divisors(self, count: int, *, long: bool) -> NDArray[Any] | None:
        self._unread.discard(f"rope_factors_{'short' if long else 'long'}.weight")
        names = "rope_freqs.weight", f"rope_factors_{'long' if long else 'short'}.weight"
        return next((self._map(name, (count,)).values() for name in names if name in self._tensors), None)

    def check_all_read(self) -> None:
        if self._unread:
            raise DraftmeshError(f"{self._path} has the tensor {min(self._unread)}, which the fast path would not use.")

    def _find(self, name: str) -> str:
        names = gguf_names(name, self._layers)
        return next((each for each in names if each in self._tensors), names[-1])

    def _map(self, name: str, shape: tuple[int, ...]) -> Weight:
        if not (tensor := self._tensors.get(name)):
            raise DraftmeshError(f"{self._path} lacks the tensor {name}.")
        if [size for size in tensor.shape if size != 1] != [
            size for size in shape if size != 1
        ]:  # The converter drops axes of length 1.
            raise DraftmeshError(
                f"{self._path} has {name} in the shape {tensor.shape}, but its header implies {shape}."
            )
        self._unread.discard(name)
        data = np.asarray(np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size_bytes))
        return Weight(tensor.type, shape, data.view(storage_dtype(tensor.type)).reshape(*shape[:-1], -1))
