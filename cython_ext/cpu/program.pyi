from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

COLUMNS: int
PAGE_SIZE: int
MAX_EXPERTS: int
MAX_HEAD_DIM: int
MAX_STATE_DIM: int
MAX_TAPS: int
FORMATS: tuple[str, ...]
"""The types of weights that the kernels read, by ggml's names."""

def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""

def delta_node_floats(key_dim: int, value_dim: int) -> int:
    """What a drafted node leaves behind in one gated-delta head."""

class _Activation(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def alpha(self) -> float: ...
    @property
    def limit(self) -> float: ...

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
    states: array[int]
    first_nodes: array[int]
    state_moves: array[int]

class Rows:
    """Activations: `width` columns in `array`, which is [row, block, COLUMNS] with any strides but the last."""

    array: _Floats
    width: int
    outputs_only: bool
    def __new__(cls, array: _Floats, width: int, outputs_only: bool) -> Rows: ...
    def columns(self, first: int, width: int) -> Rows:
        """A view."""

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

class Routing:
    """Which experts each row goes to. `scales` multiplies each expert's weight."""

    def __new__(
        cls, experts: int, active: int, renormalize: bool, max_rows: int, scales: _Floats | None = None
    ) -> Routing: ...

class Program:
    """Methods other than `run` append an operation. Shapes and indices are trusted, not checked."""

    lanes: int
    def __new__(cls, instruction_set: str, threads: int, *, same_sums: bool) -> Program:
        """With `same_sums`, rows are summed in an order that does not depend on the instruction set."""

    def __len__(self) -> int: ...
    def embed(self, table: Matrix, out: Rows, multiplier: float = 1) -> None: ...
    def select(self, source: Rows, out: Rows) -> None: ...
    def rms_norm(
        self,
        source: Rows,
        scale: _Floats,
        epsilon: float,
        out: Rows,
        group: int = 0,
        add: bool = False,
        multiplier: float = 1,
    ) -> None:
        """Of each run of `group` columns, or of the row. With `add`, out = (out + result) * multiplier."""

    def gate(self, source: Rows, gate: Rows, activation: _Activation, out: Rows) -> None: ...
    def linear(
        self,
        source: Rows,
        weight: Matrix,
        out: Rows,
        *,
        add: bool = False,
        multiplier: float = 1,
        activation: _Activation | None = None,
        cap: float = 0,
    ) -> None:
        """The product replaces `out`, or is added to it times `multiplier`, or is gated by `activation` of it."""

    def route(self, logits: Rows, routing: Routing, source: Rows, pairs: Rows) -> None:
        """Chooses each row's experts by `logits`, and copies the rows of `source` to `pairs`, sorted by expert."""

    def expert_linear(
        self,
        source: Rows,
        experts: Sequence[Matrix],
        routing: Routing,
        out: Rows,
        activation: _Activation | None = None,
    ) -> None:
        """Multiplies each pair by its expert's matrix. All have one shape and format."""

    def combine(self, pairs: Rows, routing: Routing, out: Rows, add: bool, multiplier: float) -> None:
        """The weighted sum of each row's pairs replaces `out`, or is added to it times `multiplier`."""

    def attention(
        self,
        qkv: Rows,
        out: Rows,
        *,
        plan: int,
        cache: NDArray[Any],
        rotations: _Floats,
        query_scales: _Floats,
        heads: int,
        window: int,
        query_norm: _Floats | None,
        key_norm: _Floats | None,
        value_norm: _Floats | None,
        sinks: _Floats | None,
        reads_only: bool,
        epsilon: float,
    ) -> None:
        """Layers with one `plan` have the same heads and window, and see the batch through that entry of `views`."""

    def convolve(
        self,
        source: Rows,
        out: Rows,
        *,
        states: _Floats,
        nodes: _Floats,
        taps: int,
        weights: _Floats,
        bias: _Floats | None,
        activation: _Activation,
    ) -> None: ...
    def gated_delta(
        self,
        qkv: Rows,
        gates: Rows,
        out: Rows,
        *,
        states: _Floats,
        nodes: _Floats,
        heads: tuple[int, int],
        dims: tuple[int, int],
        tiled: bool,
        decay_rates: _Floats,
        step_bias: _Floats,
    ) -> None:
        """`heads` and `dims` are those of the keys and of the values."""

    def run(self, batch: _Batch, first: int, end: int, views: Sequence[_Batch] = ()) -> None:
        """Runs the operations from `first` up to `end`."""
