"""The memory that a model's tensors will take, from the headers of its files."""

import math
from dataclasses import dataclass

from safetensors import SafetensorError, safe_open

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import FLOAT_TYPES, may_go_unread
from draftmesh.services.worker.weights.gguf import model_tensors
from draftmesh.services.worker.weights.widening import widening_of
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.ggml_types import GGML_TYPES

_TYPES = {kind.name: kind for kind in GGML_TYPES.values()}
_SAFETENSORS_BYTES = {"F16": 2, "BF16": 2, "U8": 1, "I8": 1, "F8_E4M3": 1}  # Any other type is held as float32.
_VOCABULARY_NAMES = ("embed_tokens", "lm_head", "word_embeddings", "token_embd")


@dataclass(frozen=True, kw_only=True)
class TensorSize:
    shape: tuple[int, ...]
    size_bytes: int
    """The size as the CPU kernels hold the tensor, if it is not rounded."""
    is_float: bool
    is_vocabulary: bool
    """Whether this is an embedding or the output matrix."""
    is_mtp: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def narrowable_bytes(self) -> int:
        """What is saved if this is a float32 tensor whose values all fit bfloat16."""
        return self.size_bytes // 2 if self.is_float and self.size_bytes == 4 * self.elements else 0

    def rounded_bytes(self, format: str) -> int:
        """The size after rounding to one of ggml's types, which never grows a tensor and leaves vectors alone."""
        kind = _TYPES[format]
        if len(self.shape) < 2 or self.shape[-1] % kind.block_elements:
            return self.size_bytes
        return min(self.size_bytes, self.elements // kind.block_elements * kind.block_bytes)

    def quantized_bytes(self, quantize: str | None) -> int:
        """The size under --quantize, which is the name of a ggml type or None."""
        if not (quantize and self.is_float):
            return self.size_bytes
        return self.rounded_bytes("Q8_0" if self.is_vocabulary else quantize)


def tensor_sizes(files: ModelFiles) -> list[TensorSize]:
    """Returns the tensors that a worker may load. A float32 matrix counts in full, though it may fit bfloat16."""
    return _safetensors_sizes(files) if files.gguf_tensors is None else _gguf_sizes(files)


def _gguf_sizes(files: ModelFiles) -> list[TensorSize]:
    own, sizes = model_tensors(files), []
    for name, tensor in (files.gguf_tensors or {}).items():
        widening = widening_of(tensor.type, to_float32=name.removesuffix("weight") + "scale" in own)
        sizes.append(
            TensorSize(
                shape=tensor.shape,
                size_bytes=widening.widened_bytes(tensor.size_bytes) if widening else tensor.size_bytes,
                is_float=tensor.type in FLOAT_TYPES,
                is_vocabulary=name == "output.weight" or _is_vocabulary(name),
                is_mtp=name not in own,
            )
        )
    return sizes


def _safetensors_sizes(files: ModelFiles) -> list[TensorSize]:
    sizes = []
    for path in files.weight_paths:
        try:
            with safe_open(path, "np") as file:
                names = file.keys()
                headers = {name: ((part := file.get_slice(name)).get_dtype(), part.get_shape()) for name in names}
        except (OSError, SafetensorError) as error:
            raise DraftmeshError(f"Cannot read the weights in {path}: {error}.") from None
        sizes += [
            TensorSize(
                shape=tuple(shape),
                size_bytes=math.prod(shape) * _SAFETENSORS_BYTES.get(dtype, 4),
                is_float=dtype in (*FLOAT_TYPES, "F64"),
                is_vocabulary=_is_vocabulary(name),
                is_mtp=name.startswith("mtp."),
            )
            for name, (dtype, shape) in headers.items()
            if name.startswith("mtp.") or not may_go_unread(name)
        ]
    return sizes


def _is_vocabulary(name: str) -> bool:
    return any(part in name for part in _VOCABULARY_NAMES)
