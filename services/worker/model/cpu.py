"""The fast path on a CPU: packs the weights and records the model as a program for the C kernels."""

import contextlib
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike, NDArray

from draftmesh.cython_ext.cpu_kernels import COLUMNS, MAX_HEAD_DIM, PAGE_SIZE, Matrix, Program, Rows, instruction_sets
from draftmesh.services.worker.batch import Batch
from draftmesh.services.worker.model.base import Floats, Model, UnsupportedModelError, plan_capacity
from draftmesh.services.worker.model.checkpoint import Checkpoint
from draftmesh.services.worker.model.llama import Llama
from draftmesh.services.worker.model.llama_config import LlamaConfig, read_llama_config
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.errors import DraftmeshError

_KERNEL_REVISION = 1  # Part of the fingerprint: raise it when a change to the kernels changes any bit.
_HEAD_DIM_STEP = 16  # A whole number of the widest vectors.


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class _Arena:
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
        taken, self._free = self._free[:size], self._free[_round_up(size, 64) :]
        return taken.view(dtype).reshape(shape)


class CpuKernels:
    """Implements `llama.Kernels`. Sums and the KV cache are float32."""

    def __init__(self, config: LlamaConfig, settings: EngineSettings, instruction_set: str) -> None:
        self.program = Program(instruction_set, settings.thread_count)
        self._config = config
        self._max_rows = settings.max_batch_tokens
        self._arena = _Arena()
        self._buffers: dict[tuple[str, int, bool], Rows] = {}
        head_floats = config.head_dim + _round_up(config.head_dim, COLUMNS)
        heads = config.num_hidden_layers, config.num_key_value_heads
        self.capacity = plan_capacity(settings, 4 * math.prod(heads) * head_floats, config.max_position_embeddings)
        # A page is contiguous across layers, so that unused pages stay untouched.
        self._cache = _Arena().zeros((self.capacity.pages, *heads, PAGE_SIZE * head_floats), np.float32)
        self._rotations = config.rotations(self.capacity.max_model_len)

    def load_vector(self, values: NDArray[Any]) -> Floats:
        return np.pad(values.astype(np.float32), (0, COLUMNS))

    def load_matrix(self, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> Matrix:
        columns = self._in_vectors(weight, 2)
        padded_bias = None if bias is None else self.load_vector(bias)
        return Matrix(self._pack(columns[0::2], columns[1::2]), len(weight), padded_bias)

    def load_gated_matrix(self, gate: NDArray[Any], up: NDArray[Any]) -> Matrix:
        return Matrix(self._pack(self._in_vectors(gate, 1), self._in_vectors(up, 1)), len(gate), None)

    def _in_vectors(self, weight: NDArray[Any], multiple: int) -> NDArray[Any]:
        """[output, input] as [vector, input, lane], padded to a multiple of `multiple` vectors."""
        lanes = self.program.lanes
        weight = np.pad(weight, ((0, -len(weight) % (lanes * multiple)), (0, -weight.shape[1] % COLUMNS)))
        return weight.reshape(-1, lanes, weight.shape[1]).swapaxes(1, 2)

    def _pack(self, low: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
        """Weights stay in float32 unless bfloat16 holds every one of them exactly."""
        panels, inputs, lanes = low.shape
        if all(half.dtype == bfloat16 or np.array_equal(half.astype(bfloat16), half) for half in (low, high)):
            return np.stack((low, high), 3, self._arena.zeros((panels, inputs, lanes, 2), bfloat16), casting="unsafe")
        return np.stack((low, high), 2, self._arena.zeros((panels, inputs, 2, lanes), np.float32), casting="unsafe")

    def _buffer(self, role: str, width: int, outputs_only: bool) -> Rows:
        """Laid out as `dm_rows` says. The spare block or row keeps strides off powers of two, which caches dislike."""
        key = role, width, outputs_only
        if key not in self._buffers:
            blocks = -(-width // COLUMNS)
            if role == "linear":
                array = self._arena.zeros((self._max_rows, blocks + 1, COLUMNS), np.float32)
            else:
                array = self._arena.zeros((blocks, self._max_rows | 1, COLUMNS), np.float32).swapaxes(0, 1)
            self._buffers[key] = Rows(array, width, outputs_only)
        return self._buffers[key]

    def embed(self, table: Matrix) -> Rows:
        out = self._buffer("embed", self._config.hidden_size, False)
        self.program.embed(table, out)
        return out

    def rms_norm(self, x: Rows, scale: Floats) -> Rows:
        out = self._buffer("norm", x.width, x.outputs_only)
        self.program.rms_norm(x, scale, self._config.rms_norm_eps, out)
        return out

    def linear(self, x: Rows, weight: Matrix) -> Rows:
        out = self._buffer("linear", weight.outputs, x.outputs_only)
        self.program.linear(x, weight, out)
        return out

    def add_linear(self, residual: Rows, x: Rows, weight: Matrix) -> None:
        self.program.linear(x, weight, residual, add=True)

    def gated_linear(self, x: Rows, weight: Matrix) -> Rows:
        out = self._buffer("gated", weight.outputs, x.outputs_only)
        self.program.gated_linear(x, weight, out)
        return out

    def attention(self, qkv: Rows, layer: int, query_norm: Floats | None, key_norm: Floats | None) -> Rows:
        config = self._config
        out = self._buffer("attention", config.num_attention_heads * config.head_dim, False)
        self.program.attention(
            qkv,
            out,
            cache=self._cache[:, layer],
            rotations=self._rotations,
            heads=config.num_attention_heads,
            window=config.window(layer) or self.capacity.max_model_len,
            query_norm=query_norm,
            key_norm=key_norm,
            epsilon=config.rms_norm_eps,
        )
        return out

    def output_rows(self, *xs: Rows) -> tuple[Rows, ...]:
        outs = tuple(self._buffer(f"output {index}", x.width, True) for index, x in enumerate(xs))
        for x, out in zip(xs, outs, strict=True):
            self.program.select(x, out)
        return outs


def load_cpu_model(folder: Path, settings: EngineSettings) -> Model:
    config = read_llama_config(folder)
    if config.head_dim > MAX_HEAD_DIM or config.head_dim % _HEAD_DIM_STEP:
        raise UnsupportedModelError(
            f"The fast path needs a head size that is a multiple of {_HEAD_DIM_STEP} up to {MAX_HEAD_DIM}, "
            f"not {config.head_dim}."
        )
    available = instruction_sets()
    instruction_set = settings.instruction_set or available[0]
    if instruction_set not in available:
        raise DraftmeshError(
            f"This processor lacks --instruction-set {instruction_set}; it has {', '.join(available)}."
        )
    kernels = CpuKernels(config, settings, instruction_set)
    blocks = Llama(config, Checkpoint(folder), kernels).forward().array
    logits = blocks.reshape(len(blocks), -1)[:, : config.vocab_size]

    def forward(batch: Batch) -> Floats:
        kernels.program.run(batch)
        return logits[: len(batch.output_rows)]

    return Model(
        forward=forward,
        capacity=kernels.capacity,
        vocab_size=config.vocab_size,
        fingerprint=f"fast-{_KERNEL_REVISION}/cpu/{instruction_set}/float32",
    )
