"""The fast path on a CPU: records the model as a program for the C kernels."""

import math
from collections.abc import Sequence
from itertools import accumulate, cycle, groupby, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import (
    COLUMNS,
    FORMATS,
    MAX_HEAD_DIM,
    PAGE_SIZE,
    Matrix,
    Program,
    Rows,
    instruction_sets,
)
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.models.llama import Llama
from draftmesh.services.worker.models.llama_config import LlamaConfig, read_llama_config
from draftmesh.services.worker.runners.base import Floats, ForwardPart, Model, plan_capacity
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.cpu_weights import Arena, narrowest, pack, padded_floats, round_up
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_checkpoint
from draftmesh.services.worker.weights.base import Checkpoint, Weight
from draftmesh.shared.model_files.base import ModelFiles

_KERNEL_REVISION = 1  # Part of the fingerprint: raise it when a change to the kernels changes any bit.
_HEAD_DIM_STEP = 16  # A whole number of the widest vectors.
_PART_BYTES = 64 << 20  # Enough weights for a timing of a few milliseconds.

Matrices = tuple[Matrix, ...]
"""The matrices of one layer: one for each run of outputs in the same format, or a gate and its partner."""


class CpuKernels:
    """Implements `llama.Kernels`. Sums are float32. The KV cache is too, or float16 if the weights are quantized."""

    def __init__(
        self, config: LlamaConfig, checkpoint: Checkpoint, settings: EngineSettings, instruction_set: str
    ) -> None:
        quantized = bool(checkpoint.quantized_formats)
        self.program = Program(instruction_set, settings.thread_count, same_sums=quantized)
        self._config = config
        self._threads = settings.thread_count
        self._max_rows = settings.max_batch_tokens
        self._arena = Arena()
        self._buffers: dict[tuple[str, int, bool], Rows] = {}
        self._weight_bytes = 0
        self._layer_marks: list[tuple[int, int]] = []
        """At each attention: the operations recorded before it, and the bytes of weights that they read."""
        cache_type = np.dtype(np.float16 if quantized else np.float32)
        head_elements = config.head_dim + round_up(config.head_dim, COLUMNS)
        heads = config.num_hidden_layers, config.num_key_value_heads
        token_bytes = cache_type.itemsize * math.prod(heads) * head_elements
        self.capacity = plan_capacity(settings, token_bytes, config.max_position_embeddings)
        # A page is contiguous across layers, so that unused pages stay untouched.
        self._cache = Arena().zeros((self.capacity.pages, *heads, PAGE_SIZE * head_elements), cache_type)
        self._rotations = config.rotations(self.capacity.max_model_len, checkpoint.rope_divisors(config.head_dim // 2))

    def load_vector(self, values: NDArray[Any]) -> Floats:
        return padded_floats(values)

    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrices:
        matrices: list[Matrix] = []
        for _, run in groupby(map(narrowest, weights), lambda weight: weight.format):
            own_bias = None if bias is None else bias[sum(matrix.outputs for matrix in matrices) :]
            matrices.append(pack(list(run), own_bias, self._arena, self.program.lanes, self._threads))
        return tuple(matrices)

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrices:
        return self.load_matrix([gate]) + self.load_matrix([up])

    def forward_part(self) -> ForwardPart | None:
        """For a recorded program. Parts take every nth layer, because a file's types change with depth."""
        layers = [(first, end, after - before) for (first, before), (end, after) in pairwise(self._layer_marks)]
        if not layers:
            return None
        count = max(1, min(len(layers), self._weight_bytes // _PART_BYTES))
        parts = cycle([layers[start::count] for start in range(count)])

        def forward(batch: Batch) -> float:
            for first, end, _ in (part := next(parts)):
                self.program.run(batch, first, end)
            return sum(size for _, _, size in part) / self._weight_bytes

        return forward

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

    def _multiply(
        self, x: Rows, matrix: Matrix, out: Rows, column: int = 0, combine: Literal["add", "gate"] | None = None
    ) -> None:
        self.program.linear(x, matrix, out, column, combine)
        self._weight_bytes += matrix.size_bytes

    def embed(self, table: Matrices) -> Rows:
        out = self._buffer("embed", self._config.hidden_size, False)
        self.program.embed(table[0], out)
        return out

    def rms_norm(self, x: Rows, scale: Floats) -> Rows:
        out = self._buffer("norm", x.width, x.outputs_only)
        self.program.rms_norm(x, scale, self._config.rms_norm_eps, out)
        return out

    def linear(self, x: Rows, weight: Matrices) -> Rows:
        *columns, width = accumulate((matrix.outputs for matrix in weight), initial=0)
        out = self._buffer("linear", width, x.outputs_only)
        for matrix, column in zip(weight, columns, strict=True):  # In order, since a last panel may overrun.
            self._multiply(x, matrix, out, column)
        return out

    def add_linear(self, residual: Rows, x: Rows, weight: Matrices) -> None:
        [matrix] = weight
        self._multiply(x, matrix, residual, combine="add")

    def gated_linear(self, x: Rows, weight: Matrices) -> Rows:
        gate, up = weight
        out = self._buffer("gated", gate.outputs, x.outputs_only)
        self._multiply(x, gate, out)
        self._multiply(x, up, out, combine="gate")
        return out

    def attention(self, qkv: Rows, layer: int, query_norm: Floats | None, key_norm: Floats | None) -> Rows:
        config = self._config
        out = self._buffer("attention", config.num_attention_heads * config.head_dim, False)
        self._layer_marks.append((len(self.program), self._weight_bytes))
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


def _arithmetic(instruction_set: str, quantized_formats: frozenset[str]) -> str:
    """What decides the bits. Quantized weights give the same ones wherever multiplications can be fused."""
    if quantized_formats:
        return f"{'portable' if instruction_set == 'portable' else 'fma'}/{'+'.join(sorted(quantized_formats))}"
    return f"{instruction_set.partition('-')[0]}/float32"


def load_cpu_model(files: ModelFiles, settings: EngineSettings) -> Model:
    config = read_llama_config(files.config)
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
    for name, tensor in (files.gguf_tensors or {}).items():
        if tensor.type not in FORMATS:
            raise DraftmeshError(
                f"{files.path} stores {name} as {tensor.type}, which is not supported; "
                f"choose a file that has only {', '.join(FORMATS)}."
            )
    checkpoint = open_checkpoint(files, settings.quantize)
    kernels = CpuKernels(config, checkpoint, settings, instruction_set)
    blocks = Llama(config, checkpoint, kernels).forward().array
    logits = blocks.reshape(len(blocks), -1)[:, : config.vocab_size]

    def forward(batch: Batch) -> Floats:
        kernels.program.run(batch, 0, len(kernels.program))
        return logits[: len(batch.output_rows)]

    return Model(
        forward=forward,
        forward_part=kernels.forward_part(),
        capacity=kernels.capacity,
        vocab_size=config.vocab_size,
        fingerprint=f"fast-{_KERNEL_REVISION}/cpu/{_arithmetic(instruction_set, checkpoint.quantized_formats)}",
    )
