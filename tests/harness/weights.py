"""Random weights in ggml's types. The gguf package cannot make K-quants, so blocks are random bytes."""

import gguf
import numpy as np

from draftmesh.services.worker.weights.base import FLOAT_TYPES, Weight, storage_dtype

# Where a block's float16 factors start, if not at its first byte.
_FACTORS_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
_WITH_MIN = ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


def random_weight(format, shape, rng, spread=0.1):
    """Returns a random weight whose values have a standard deviation near `spread`."""
    if format in FLOAT_TYPES:
        return Weight.of(rng.normal(0, spread, shape).astype(storage_dtype(format)))
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // values, size), np.uint8)
    weight = Weight(format, shape, blocks.reshape(shape[0], -1))
    if format == "MXFP4":
        blocks[..., 0] = rng.integers(-1, 2, blocks.shape[:2]) + 128 + round(np.log2(spread / 8))
        return weight
    start = _FACTORS_AT.get(format, 0)
    factors = blocks[..., start : start + (4 if format in _WITH_MIN else 2)].view(np.float16)
    factors[:] = rng.uniform(0.5, 1, factors.shape) * rng.choice([-1, 1], factors.shape)
    factors *= np.float16(spread / weight.values().std())
    return weight
