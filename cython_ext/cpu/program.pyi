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
GRID_FORMATS: tuple[str, ...]
"""Those of them that store indices into a grid, which their `Matrix` must be given."""

def supported_instruction_sets() -> list[str]:
    """Returns the names of the instruction sets that this processor supports, best first."""

def instruction_sets() -> list[str]:
    """Returns those of `supported_instruction_sets` that the kernels were compiled for."""

def limit_threads(threads: int) -> None:
    """Holds every later run in this process to this many threads. No bit of a result depends on their number."""

def interleave(memory: NDArray[np.uint8], nodes: Sequence[int]) -> bool:
    """Spreads the untouched pages of a memory map over NUMA nodes, and returns whether the system agreed.

    It leaves alone a process that was started with a memory policy of its own.
    """

def delta_node_floats(key_dim: int, value_dim: int) -> int:
    """Returns the number of floats that a drafted node saves for replay in one gated-delta head."""

def head_page_bytes(head_dim: int, element_bytes: int) -> int:
    """Returns the size of one KV head's part of a page, in a cache of float32 (4) or of int16 (2)."""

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
        """Returns a view of the `width` columns from `first`, without copying."""

class Grid:
    """The table that the indices of one of GRID_FORMATS refer to."""

    def __new__(cls, format: str, ranks: NDArray[np.uint8]) -> Grid:
        """`ranks` is [entry, value]: each value's rank among the grid's distinct values, from 0."""

class Matrix:
    """Weights packed as `dm_weight` in kernels/program.h describes, in zeroed bytes from `allocate`."""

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
        grid: Grid | None = None,
    ) -> Matrix: ...
    def fill(self, first: int, rows: NDArray[np.uint8]) -> None:
        """Packs `rows` [output, bytes] as the outputs from `first`. Threads may fill different outputs at once."""

class Routing:
    """Which experts each row goes to. `scales` multiplies each expert's weight."""

    def __new__(
        cls, experts: int, active: int, renormalize: bool, max_rows: int, scales: _Floats | None = None
    ) -> Routing: ...

class Program:
    """A recorded forward pass. Methods other than `run` append operations, and do not check shapes or indices."""

    lanes: int
    def __new__(cls, instruction_set: str, threads: int, *, same_sums: bool) -> Program:
        """With `same_sums`, rows are summed in an order that does not depend on the instruction set.

        All programs of a process share their threads, and take turns. A program with one thread waits for no other.
        """

    def __len__(self) -> int: ...
    def refine(self, marks: NDArray[np.int32]) -> None:
        """Gives the marked rows about 15 bits in place of 8, in the quantized products that are appended from now on.

        Such a row takes twice the work. The caller fills `marks` before each run. Experts' products ignore it.
        """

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
        """Appends an RMS norm of each run of `group` columns, or of the whole row if `group` is 0.

        With `add`, out = (out + result) * multiplier.
        """

    def layer_norm(self, source: Rows, scale: _Floats, shift: _Floats, epsilon: float, out: Rows) -> None:
        """`out` may be `source`. The width must be a multiple of 16."""

    def add_lookup(self, table: Rows, indexes: NDArray[np.int32], out: Rows) -> None:
        """Appends out[row] += table[indexes[row]]. The caller fills `indexes` before each run."""

    def mean(self, source: Rows, out: Rows) -> None:
        """Appends the mean of each sequence's rows, from its output row on. Every sequence must have exactly one."""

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
        """Appends a matrix product, which replaces `out` by default.

        With `add`, out += product * multiplier. With `activation`, out = activation(out) * product.
        """

    def activated_linear(self, source: Rows, weight: Matrix, activation: _Activation, out: Rows) -> None:
        """Appends out = activation(product)."""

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
        """Multiplies each (row, expert) pair by its expert's matrix. All matrices have the same shape and format."""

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
        bidirectional: bool = False,
    ) -> None:
        """Appends an attention layer. If it is `bidirectional`, each sequence must be whole and within `window`.

        Layers with the same `plan` must have the same heads and window, and use `views[plan]` of `run` as their batch.
        """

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
        """Appends a gated delta rule. `heads` and `dims` are each a pair: for the keys, and for the values."""

    def chosen_experts(self, rows: int) -> bytearray:
        """Returns a 1 for each expert that a row chose in the last run, which had `rows` rows, as [row, expert].

        The experts are those of every layer that runs on all rows.
        """

    def run(self, batch: _Batch, first: int, end: int, views: Sequence[_Batch] = ()) -> None:
        """Runs the operations from `first` up to `end`."""

    def time_tasks(self, batch: _Batch, views: Sequence[_Batch], threads: int) -> list[tuple[str, list[float]]]:
        """Runs on this thread alone the tasks that `threads` threads would share.

        Returns, for each operation, a description and the clock's readings before, between and after its tasks.
        """
