from array import array
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

COLUMNS: int
PAGE_SIZE: int
MAX_HEAD_DIM: int
FORMATS: tuple[str, ...]
"""The types of weights that the kernels read, by ggml's names."""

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
    """Weights packed as `dm_weight` in cpu/program.h describes, in zeroed bytes from `allocate`."""

    outputs: int
    size_bytes: int
    def __new__(
        cls,
        format: str,
        outputs: int,
        inputs: int,
        bias: _Floats | None,
        lanes: int,
        allocate: Callable[[int], NDArray[np.uint8]],
    ) -> Matrix: ...
    def fill(self, first: int, rows: NDArray[np.uint8]) -> None:
        """Packs [output, bytes of its blocks] as the outputs from `first`. Threads may fill different outputs."""

class Program:
    """Methods other than `run` append an operation. Shapes and indices are trusted, not checked."""

    lanes: int
    def __new__(cls, instruction_set: str, threads: int, *, same_sums: bool) -> Program:
        """With `same_sums`, rows are summed in an order that does not depend on the instruction set."""

    def __len__(self) -> int: ...
    def embed(self, table: Matrix, out: Rows) -> None: ...
    def select(self, source: Rows, out: Rows) -> None: ...
    def rms_norm(self, source: Rows, scale: _Floats, epsilon: float, out: Rows) -> None: ...
    def linear(
        self, source: Rows, weight: Matrix, out: Rows, column: int, combine: Literal["add", "gate"] | None
    ) -> None:
        """The product replaces `out`, is added to it, or is multiplied by its SiLU. Only plain rows take a `column`."""

    def attention(
        self,
        qkv: Rows,
        out: Rows,
        *,
        cache: NDArray[Any],
        rotations: _Floats,
        heads: int,
        window: int,
        query_norm: _Floats | None,
        key_norm: _Floats | None,
        epsilon: float,
    ) -> None: ...
    def run(self, batch: _Batch, first: int, end: int) -> None:
        """Runs the operations from `first` up to `end`."""
