"""--quantize: float weights, rounded to one of ggml's types as they are read."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from draftmesh.services.worker.weights.base import Checkpoint, Weight

_BLOCK = 32
_CHUNK_ROWS = 128
_VOCABULARY_MATRICES = ("model.embed_tokens.weight", "lm_head.weight")


class QuantizingCheckpoint(Checkpoint):
    """The vocabulary's matrices suffer most from rounding, so they get 8 bits in either format."""

    def __init__(self, source: Checkpoint, format: str) -> None:
        self._source = source
        self._format = format
        self.quantized_formats = frozenset({format, "Q8_0"})

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, *shape: int) -> Weight:
        import gguf

        weight = self._source.read(name, *shape)
        if len(shape) == 1 or shape[1] % _BLOCK:
            return weight
        kind = gguf.GGMLQuantizationType["Q8_0" if name in _VOCABULARY_MATRICES else self._format]
        chunks = np.split(weight.blocks, range(_CHUNK_ROWS, shape[0], _CHUNK_ROWS))
        with ThreadPoolExecutor() as threads:
            blocks = threads.map(lambda rows: gguf.quantize(rows.astype(np.float32), kind), chunks)
            return Weight(kind.name, shape, np.concatenate(list(blocks)))

    def check_all_read(self) -> None:
        self._source.check_all_read()
