from array import array
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

COLUMNS: int
PAGE_SIZE: int
MAX_HEAD_DIM: int

def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""

class _Batch(Protocol):
    tokens: array[int]
    positions: array[int]
    slots: array[int]
    parents: array[int]
    starts: array[int]
    pages: array[int]
    pages_stride: int
    output_rows: array[int]
    moves: array[int]

class Rows:
    """Activations: `width` columns in `array`, which is [row, block, COLUMNS] with any strides but the last."""

    array: _Floats
    width: int
    outputs_only: bool
    def __new__(cls, array: _Floats, width: int, outputs_only: bool) -> Rows: ...

class Matrix:
    """Weights packed as `dm_weight` in cpu/program.h describes."""

    outputs: int
    def __new__(cls, panels: NDArray[Any], outputs: int, bias: _Floats | None) -> Matrix: ...

class Program:
    """Methods other than `run` append an operation. Shapes and indices are trusted, not checked."""

    lanes: int
    def __new__(cls, instruction_set: str, threads: int) -> Program: ...
    def embed(self, table: Matrix, out: Rows) -> None: ...
    def select(self, source: Rows, out: Rows) -> None: ...
    def rms_norm(self, source: Rows, scale: _Floats, epsilon: float, out: Rows) -> None: ...
    def linear(self, source: Rows, weight: Matrix, out: Rows, *, add: bool = False) -> None: ...
    def gated_linear(self, source: Rows, weight: Matrix, out: Rows) -> None: ...
    def attention(
        self,
        qkv: Rows,
        out: Rows,
        *,
        cache: _Floats,
        rotations: _Floats,
        heads: int,
        window: int,
        query_norm: _Floats | None,
        key_norm: _Floats | None,
        epsilon: float,
    ) -> None: ...
    def run(self, batch: _Batch) -> None: ...
