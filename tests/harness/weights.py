"""Random weights in ggml's types. The gguf package cannot make K-quants, so blocks are random bytes."""

import gguf
import numpy as np

from draftmesh.services.worker.weights.base import FLOAT_TYPES, Weight, storage_dtype

# Where a block's float16 factors start, if not at its first byte.
_FACTORS_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
_WITH_MIN = ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


def set_factors(format, blocks, factors):
    """Writes float16 `factors` [..., 2] into `blocks` [..., bytes]. Only the types with a min take the second."""
    halves, start = blocks.view(np.uint16), _FACTORS_AT.get(format, 0) // 2
    bits = np.asarray(factors, np.float16).view(np.uint16)[..., : 1 + (format in _WITH_MIN)]
    if format == "IQ1_M":  # Its factor is in the top nibbles of its last four half words.
        halves[..., -4:] = halves[..., -4:] & 0xFFF | bits << np.uint16([12, 8, 4, 0]) & 0xF000
    else:
        halves[..., start : start + bits.shape[-1]] = bits


def random_weight(format, shape, rng, spread=0.1):
    """Returns a random weight whose values have a standard deviation near `spread`."""
    if format in FLOAT_TYPES:
        return Weight.of(rng.normal(0, spread, shape).astype(storage_dtype(format)))
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    weight = Weight(format, shape, blocks.reshape(*shape[:-1], -1))
    if format == "MXFP4":
        blocks[..., 0] = rng.integers(-1, 2, blocks.shape[:-1]) + 128 + round(np.log2(spread / 8))
    elif format == "NVFP4":
        blocks[..., :4] = rng.integers(-8, 8, (*blocks.shape[:-1], 4)) + max(8, round(56 + 8 * np.log2(spread / 3)))
    else:
        both = *blocks.shape[:-1], 1 + (format in _WITH_MIN)
        factors = (rng.uniform(0.5, 1, both) * rng.choice([-1, 1], both)).astype(np.float16)
        set_factors(format, blocks, factors)
        set_factors(format, blocks, factors * np.float16(spread / weight.values().std()))
    return weight
