"""Converts ggml's types that have no kernel to the smallest type that has one and holds their values exactly."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.weights.base import Weight, storage_dtype
from draftmesh.shared.model_files.ggml_types import GGML_TYPES, GgmlType

KEPT_TYPES = {
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K"),
    *("Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
}
"""The types that the CPU kernels read, and so need no widening."""
_TYPES = {kind.name: kind for kind in GGML_TYPES.values()}
_CHUNK_VALUES = 1 << 18  # A chunk's temporary arrays stay in the processor's cache.

_Blocks = NDArray[np.uint8]
"""Blocks as [block, byte]."""


class Widening(NamedTuple):
    source: GgmlType
    target: GgmlType
    convert: Callable[[_Blocks], NDArray[np.generic]]
    """Returns the target's blocks, as a contiguous array of any shape and dtype."""

    def widened_bytes(self, size_bytes: int) -> int:
        values = size_bytes // self.source.block_bytes * self.source.block_elements
        return values // self.target.block_elements * self.target.block_bytes

    def apply(self, weight: Weight) -> Weight:
        blocks = weight.blocks.reshape(-1, self.source.block_bytes)
        out = np.empty((len(blocks), self.widened_bytes(self.source.block_bytes)), np.uint8)
        step = _CHUNK_VALUES // self.source.block_elements

        def fill(first: int) -> None:
            chunk = slice(first, first + step)
            out[chunk] = self.convert(blocks[chunk]).view(np.uint8).reshape(out[chunk].shape)

        with ThreadPoolExecutor() as threads:
            list(threads.map(fill, range(0, len(blocks), step)))
        values = out.reshape(*weight.shape[:-1], -1).view(storage_dtype(self.target.name))
        return Weight(self.target.name, weight.shape, values)


def is_loadable(format: str) -> bool:
    return format in KEPT_TYPES or widening_of(format) is not None


@cache
def widening_of(format: str, *, to_float32: bool = False) -> Widening | None:
    """Returns how to widen a type, or None if it has a kernel or cannot be read."""
    if format in KEPT_TYPES:
        return None
    if format in _CONVERSIONS and not to_float32:
        target, convert = _CONVERSIONS[format]
        return Widening(_TYPES[format], _TYPES[target], convert)
    try:  # A later version of the gguf package may know more types.
        _dequantized(format, np.zeros((1, _TYPES[format].block_bytes), np.uint8))
    except (KeyError, NotImplementedError):
        return None
    return Widening(_TYPES[format], _TYPES["F32"], partial(_dequantized, format))


def _dequantized(format: str, blocks: _Blocks) -> NDArray[np.float32]:
    # The package works on 16 rows at a time, so one long row is much faster than a row for each block.
    return Weight(format, (1, len(blocks) * _TYPES[format].block_elements), blocks.reshape(1, -1)).values()


def _from_iq1_s(blocks: _Blocks) -> _Blocks:
    """IQ1_M has the same grid. It has a sign for each entry and a scale for two, where IQ1_S has both for four."""
    factor, groups = blocks[:, :2].view("<u2"), blocks[:, 34:].view("<u2")
    high_bits = groups & 7 | groups << 1 & 0x70 | groups << 2 & 0x700 | groups << 3 & 0x7000 | (groups >> 15) * 0x8888
    twice = (groups >> 12 & 7) * 0o11
    scales = twice[:, ::2] | twice[:, 1::2] << 6 | factor << np.array([12, 8, 4, 0], np.uint16) & 0xF000
    return np.hstack([blocks[:, 2:34], high_bits.view(np.uint8), scales.view(np.uint8)])


def _from_tq2_0(blocks: _Blocks) -> _Blocks:
    """Q2_K lays its codes out alike. With every scale and min 1, and equal factors, it gives factor * (code - 1)."""
    return np.hstack([np.full((len(blocks), 16), 0x11, np.uint8), blocks, blocks[:, -2:]])


def _from_tq1_0(blocks: _Blocks) -> _Blocks:
    """A byte is a fraction of 256, whose first digits in base 3 are codes."""
    runs = [(blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)]
    fractions = np.hstack([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
    codes = ((fractions > 256 // 3).view(np.uint8) + (fractions > 2 * 256 // 3)).reshape(-1, 2, 4, 32)
    packed = codes[:, :, 0] | codes[:, :, 1] << 2 | codes[:, :, 2] << 4 | codes[:, :, 3] << 6
    return _from_tq2_0(np.hstack([packed.reshape(-1, 64), blocks[:, -2:]]))


def _from_small_codes(levels: tuple[int, ...], blocks: _Blocks) -> _Blocks:
    """Makes Q4_0 of blocks that have a factor, and then the indices of `levels`, from each byte's lowest bits up."""
    width = len(levels).bit_length() - 1
    indices = np.arange(256)[:, None] >> np.arange(0, 8, width) & len(levels) - 1
    codes = (np.array(levels)[indices] + 8).astype(np.uint8).take(blocks[:, 2:], axis=0).reshape(-1, 2, 16)
    return np.hstack([blocks[:, :2].repeat(len(codes) // len(blocks), axis=0), codes[:, 0] | codes[:, 1] << 4])


def _in_float16(format: str, blocks: _Blocks) -> NDArray[np.float16]:
    return _dequantized(format, blocks).astype(np.float16)


_CONVERSIONS: dict[str, tuple[str, Callable[[_Blocks], NDArray[np.generic]]]] = {
    "IQ1_S": ("IQ1_M", _from_iq1_s),
    "TQ1_0": ("Q2_K", _from_tq1_0),
    "TQ2_0": ("Q2_K", _from_tq2_0),
    # These two have a factor for fewer than 256 values, so no K-quant holds them.
    "Q1_0": ("Q4_0", partial(_from_small_codes, (-1, 1))),
    "Q2_0": ("Q4_0", partial(_from_small_codes, (-1, 0, 1, 2))),
    # No kernel has a float scale for 16 values. A value has six significant bits, between 2^-10 and 2,880.
    "NVFP4": ("F16", partial(_in_float16, "NVFP4")),
}
