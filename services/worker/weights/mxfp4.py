"""MXFP4 as safetensors hold it."""

import numpy as np

from draftmesh.services.worker.weights.base import Weight


def from_safetensors(codes: Weight, exponents: Weight) -> Weight:
    """Repacks the values into ggml's blocks.

    There a byte holds values i and i + 16, while in `codes` it holds values 2i and 2i + 1.
    """
    *rows, groups, size = codes.shape
    blocks = np.empty((*rows, groups, 1 + size), np.uint8)
    blocks[..., 0] = exponents.blocks
    first, second = np.split(codes.blocks, 2, axis=-1)
    blocks[..., 1::2] = first & 0x0F | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return Weight("MXFP4", (*rows, groups * 2 * size), blocks.reshape(*rows, -1))
