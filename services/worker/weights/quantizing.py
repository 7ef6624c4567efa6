"""--quantize: float weights, rounded to one of ggml's types as they are loaded."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from draftmesh.services.worker.weights.base import Weight

_BLOCK = 32
_CHUNK_ROWS = 128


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
