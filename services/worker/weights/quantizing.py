"""Rounding weights to one of ggml's types as they are loaded: for --quantize, and for a draft model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.weights.rounding import round_blocks
from draftmesh.services.worker.weights.base import Weight

_BLOCK = 32
_CHUNK_ROWS = 128
_Q4_0_BYTES = 18


def quantized(weight: Weight, format: str) -> Weight:
    """Rounds a matrix to `format`, unless it is quantized already or its rows are not whole blocks."""
    import gguf

    if weight.is_quantized or weight.shape[1] % _BLOCK:
        return weight
    chunks = np.split(weight.blocks, range(_CHUNK_ROWS, weight.shape[0], _CHUNK_ROWS))
    with ThreadPoolExecutor() as threads:
        kind = gguf.GGMLQuantizationType[format]
        blocks = threads.map(lambda rows: gguf.quantize(rows.astype(np.float32, order="C"), kind), chunks)
        return Weight(format, weight.shape, np.concatenate(list(blocks)))


def in_four_bits(weight: Weight) -> Weight:
    """Rounds a matrix of any type to Q4_0, unless it is as small already or its rows are not whole blocks.

    This is faster and closer than `quantized`, but its bits are not ggml's.
    """
    rows, inputs = weight.shape
    if inputs % _BLOCK or weight.blocks.nbytes <= rows * inputs // _BLOCK * _Q4_0_BYTES:
        return weight

    def rounded(first: int) -> NDArray[np.uint8]:
        values = weight.take(slice(first, first + _CHUNK_ROWS)).values()
        blocks = np.ascontiguousarray(values, np.float32).reshape(-1, _BLOCK)
        scales, codes = np.empty(len(blocks), np.float32), np.empty((len(blocks), _BLOCK // 2), np.uint8)
        round_blocks(blocks, scales, codes)
        return np.hstack([scales.astype(np.float16)[:, None].view(np.uint8), codes]).reshape(len(values), -1)

    with ThreadPoolExecutor() as threads:
        return Weight("Q4_0", weight.shape, np.concatenate(list(threads.map(rounded, range(0, rows, _CHUNK_ROWS)))))
