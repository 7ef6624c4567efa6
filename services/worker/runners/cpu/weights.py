"""Packing weights for the CPU kernels."""

import contextlib
import math
import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, GRID_FORMATS, Grid, Matrix, interleave
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.weights.base import Weight, storage_dtype
from draftmesh.shared.cores import numa_nodes


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded_floats(values: NDArray[Any]) -> Floats:
    """Returns `values` as float32, with padding, because the kernels may read one panel past a vector's end."""
    return np.pad(values.astype(np.float32), (0, COLUMNS))


class Arena:
    """Zeroed memory that is committed on first use, in huge pages where the system has them."""

    _CHUNK_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            try:
                chunk = mmap.mmap(-1, max(size, self._CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            except OSError:
                raise DraftmeshError("Out of memory: lower --kv-cache-gb or choose a smaller model.") from None
            with contextlib.suppress(AttributeError, OSError):
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(chunk, np.uint8)
            # Otherwise a page would lie on the node that first wrote it, and one node might serve all threads.
            if len(nodes := numa_nodes()) > 1:
                interleave(self._free, nodes)
        taken, self._free = self._free[:size], self._free[round_up(size, 64) :]
        return taken.view(dtype).reshape(shape)


def narrowest(weight: Weight) -> Weight:
    """Converts a float32 weight to bfloat16 if no value changes, as is the case for models trained in bfloat16."""
    if weight.format == "F32" and np.array_equal(narrow := weight.blocks.astype(storage_dtype("BF16")), weight.blocks):
        return Weight.of(narrow)
    return weight


@cache
def grid_of(format: str) -> Grid:
    import gguf

    quantization = getattr(gguf.quants, format)
    quantization.init_grid()
    values = quantization.grid.reshape(quantization.grid_shape)
    return Grid(format, np.searchsorted(np.unique(values), values).astype(np.uint8))


def pack(weights: Sequence[Weight], bias: NDArray[Any] | None, arena: Arena, lanes: int, threads: int) -> Matrix:
    """Packs `weights`, which must have the same format, into one matrix, stacked along their outputs."""
    format, inputs = weights[0].format, weights[0].shape[1]
    matrix = Matrix(
        format,
        sum(weight.shape[0] for weight in weights),
        round_up(inputs, COLUMNS),
        None if bias is None else padded_floats(bias),
        lanes,
        lambda size: arena.zeros((size,), np.uint8),
        grid_of(format) if format in GRID_FORMATS else None,
    )
    firsts, shares = [], []
    first = 0
    for weight in weights:
        blocks = np.pad(weight.blocks, ((0, 0), (0, -inputs % COLUMNS))) if inputs % COLUMNS else weight.blocks
        for share in np.array_split(np.ascontiguousarray(blocks).view(np.uint8), min(threads, len(blocks))):
            firsts.append(first)
            shares.append(share)
            first += len(share)
    with contextlib.nullcontext() if _PACKERS.get(None) else packing_ahead(threads):
        packers = _PACKERS.get()
        for first, share in zip(firsts, shares, strict=True):
            packers.fill(matrix, first, share)
        packers.wait(until_done=False)
    return matrix


class _Packers:
    """Threads that fill matrices, while the caller reads the next ones."""

    # The rows that wait are in memory twice, so there must not be many more than keep the threads busy.
    _MOST_WAITING_BYTES = 64 << 20

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._waiting_bytes = 0

    def fill(self, matrix: Matrix, first: int, rows: NDArray[np.uint8]) -> None:
        self._waiting.append((self._threads.submit(matrix.fill, first, rows), rows.nbytes))
        self._waiting_bytes += rows.nbytes

    def wait(self, *, until_done: bool) -> None:
        while self._waiting and (until_done or self._waiting_bytes > self._MOST_WAITING_BYTES):
            filled, size_bytes = self._waiting.popleft()
            filled.result()
            self._waiting_bytes -= size_bytes


_PACKERS: ContextVar[_Packers] = ContextVar("packers")


@contextlib.contextmanager
def packing_ahead(threads: int) -> Iterator[None]:
    """Within the block, `pack` returns matrices that are still being filled. So the block must run no program."""
    with ThreadPoolExecutor(threads, "packing") as pool:
        token = _PACKERS.set(packers := _Packers(pool))
        try:
            yield
            packers.wait(until_done=True)
        finally:
            _PACKERS.reset(token)
