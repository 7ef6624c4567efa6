"""The tensors of a GGUF file, with what llama.cpp's converter did to their names and rows undone."""

import re
import threading
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import structlog
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import FLOAT_TYPES, Weight, WeightFiles, storage_dtype
from draftmesh.services.worker.weights.gguf_names import gguf_names
from draftmesh.services.worker.weights.widening import Widening, is_loadable, widening_of
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.base import GgufTensor, ModelFiles
from draftmesh.shared.model_files.families import GGUF_ARCHITECTURES

log = structlog.get_logger()

_ROTATED = re.compile(r"\.attn_[qk]\.")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_WARNING = threading.Lock()  # Two threads open the weights at a start, and `cache` would let both of them warn.
_TOKEN_ID_TYPES = ("I32", "I64")
_TYPES_WITH_TENSOR_SCALE = ("NVFP4", "F8_E4M3")


def require_loadable_types(files: ModelFiles) -> None:
    """Raises if a GGUF's header shows a tensor that the model needs in a type that cannot be read."""
    for name, tensor in model_tensors(files).items():
        _require_loadable(name, tensor)


def _require_loadable(name: str, tensor: GgufTensor) -> None:
    if not is_loadable(tensor.type):
        raise DraftmeshError(
            f"{tensor.path} stores {name} as {tensor.type}, which is not supported; "
            "choose a file whose types the gguf package can dequantize."
        )


def model_tensors(files: ModelFiles) -> dict[str, GgufTensor]:
    """Returns a GGUF's tensors without those of its MTP head, which the model can do without."""
    if files.gguf_tensors is None:
        return {}
    layers = files.config["num_hidden_layers"]
    head = range(layers, layers + files.config.get("mtp_num_hidden_layers", 0))
    return {
        name: tensor
        for name, tensor in files.gguf_tensors.items()
        if not ((block := _BLOCK.match(name)) and int(block[1]) in head)
    }


@cache  # A worker opens a model's weights for several purposes.
def _warn_once(path: Path, widening: Widening, size_bytes: int) -> None:
    log.warning(
        "widening weights whose type has no kernel, which takes more memory",
        model=str(path),
        type=widening.source.name,
        widened_to=widening.target.name,
        file_mb=round(size_bytes / 1e6, 1),
        memory_mb=round(widening.widened_bytes(size_bytes) / 1e6, 1),
    )


class GgufWeights(WeightFiles):
    """Types that have no kernel are widened as they are read."""

    def __init__(self, files: ModelFiles) -> None:
        config = files.config
        self._path = files.path
        self._tensors = files.gguf_tensors or {}
        self._layers = config["num_hidden_layers"]
        self._unread = set(model_tensors(files))
        self._head_dim: int = config["head_dim"]
        self._architecture = next(
            each for each in GGUF_ARCHITECTURES.values() if each.model_type == config["model_type"]
        )
        self.quantized_formats = frozenset(self._tensors[name].type for name in self._unread).difference(FLOAT_TYPES)
        self._log_widening()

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
        if len(shape) > 1 or tensor.type not in _TOKEN_ID_TYPES:
            _require_loadable(name, tensor)
        self._unread.discard(name)
        data = np.asarray(np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size_bytes))
        weight = Weight(tensor.type, shape, data.view(storage_dtype(tensor.type)).reshape(*shape[:-1], -1))
        if widening := self._widening(name):
            weight = widening.apply(weight)
            # This scale is for GPUs that round activations to the weights' type.
            self._unread.discard(name.removesuffix("weight") + "input_scale")
        if scale := self._scale_name(name):
            experts = shape[:-2]
            np.multiply(weight.blocks, self._map(scale, (*experts, 1, 1)).values(), out=weight.blocks)
        return weight

    def _scale_name(self, name: str) -> str | None:
        """Returns the name of the tensor that multiplies this matrix, or each of its experts, if there is one."""
        scale = name.removesuffix("weight") + "scale"
        if self._tensors[name].type not in _TYPES_WITH_TENSOR_SCALE or scale not in self._tensors:
            return None
        # Gemma 4's router applies this scale already, since its own scales are stored under the same name.
        return None if self._architecture.model_type == "gemma4_text" and ".ffn_down_exps." in name else scale

    def _widening(self, name: str) -> Widening | None:
        return widening_of(self._tensors[name].type, to_float32=bool(self._scale_name(name)))

    def _log_widening(self) -> None:
        sizes: Counter[Widening] = Counter()
        for name in sorted(self._unread):
            if widening := self._widening(name):
                sizes[widening] += self._tensors[name].size_bytes
        with _WARNING:
            for widening, size_bytes in sizes.items():
                _warn_once(self._path, widening, size_bytes)
