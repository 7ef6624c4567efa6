"""A tensor as it is stored, and where tensors come from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# These tensors may go unread: buffers that old versions of transformers saved, and parts of a model that text
# generation does not use.
_UNUSED = re.compile(
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\.(attn|attention)\.(masked_)?bias$|(^|\.)"
    r"(vision_tower|vision_model|vision_embedder|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)


def may_go_unread(name: str) -> bool:
    return bool(_UNUSED.search(name))


def refuse_left_over(names: Iterable[str]) -> None:
    if left := sorted(name for name in names if not may_go_unread(name)):
        raise DraftmeshError(
            f"The model's weights hold {left[0]}, which config.json has no use for; without it, answers may be wrong."
        )


def storage_dtype(format: str) -> np.dtype[Any]:
    if format == "BF16":
        import ml_dtypes  # noqa: F401 - defines the type for numpy
    return np.dtype(FLOAT_TYPES.get(format, "uint8"))


@dataclass(frozen=True)
class Weight:
    format: str
    """The name that ggml has for the tensor's type, such as "BF16" or "Q4_K"."""
    shape: tuple[int, ...]
    blocks: NDArray[Any]
    """The values, for a float type. For a quantized type, the raw blocks as [row, bytes of that row]."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Weight":
        name = next((name for name, dtype in FLOAT_TYPES.items() if dtype == values.dtype.name), None)
        return cls(name, values.shape, values) if name else cls("F32", values.shape, values.astype(np.float32))

    @property
    def is_quantized(self) -> bool:
        return self.format not in FLOAT_TYPES

    def take(self, index: int | slice | NDArray[np.intp]) -> "Weight":
        """Selects along the first axis. This works on quantized weights too, because no block spans two rows."""
        blocks = self.blocks[index]
        return Weight(self.format, blocks.shape if blocks.ndim == 1 else (*blocks.shape[:-1], self.shape[-1]), blocks)

    def values(self) -> NDArray[Any]:
        if not self.is_quantized:
            return self.blocks
        import gguf

        values: NDArray[np.float32] = gguf.dequantize(self.blocks, gguf.GGMLQuantizationType[self.format])
        return values


class WeightFiles(ABC):
    """A model's tensors, under transformers' names and in its row order.

    A tensor takes no memory once its `Weight` is dropped.
    """

    quantized_formats: frozenset[str] = frozenset()

    def convention(self, config: DecoderConfig) -> Convention:
        """How these files store the tensors of `config`'s family."""
        return config.convention

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, *shape: int) -> Weight:
        """Raises `DraftmeshError` if the tensor is missing or has another shape."""

    def discard(self, name: str) -> None:  # noqa: B027
        """Marks a tensor that the model does not need as read, so that `check_all_read` accepts it."""

    def rope_divisors(self, count: int, *, long: bool) -> NDArray[Any] | None:
        """Returns the divisors of RoPE's `count` frequencies, if a tensor stores them.

        `long` chooses between longrope's two sets.
        """
        return None

    def check_all_read(self) -> None:  # noqa: B027
        """Raises `DraftmeshError` if loading has left a tensor unread that would change the model's output."""
