"""`Kernels` on a CPU: records the model as a program for the C kernels."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, PAGE_SIZE, Matrix, Program, Routing, Rows
from draftmesh.services.worker.models.kernels import Convolution, DeltaWeights, ExpertWeights, HeadWeights, Kernels
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.buffers import new_rows
from draftmesh.services.worker.runners.cpu.cache import Cache
from draftmesh.services.worker.runners.cpu.rotations import Rotations, query_scales
from draftmesh.services.worker.runners.cpu.weights import Arena, narrowest, pack, padded_floats
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import IDENTITY, Activation, AttentionSpec

_PART_BYTES = 64 << 20  # Reading this many bytes of weights takes a few milliseconds, which is long enough to time.
_PLAIN_ROLES = ("linear", "convolution", "expert results")
_L2_EPSILON = 1e-6

Matrices = tuple[Matrix, ...]
"""A layer's matrices: one for each run of outputs in the same format, a gate and an up matrix, or one for each expert.
"""


class CpuKernels(Kernels[Rows, Matrices, Floats]):
    """Sums and recurrent states are float32.

    The KV cache has 16 bits if the weights are quantized, and otherwise float32.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weight_files: WeightFiles,
        settings: EngineSettings,
        instruction_set: str,
        *,
        quantized: bool,
        borrowed: Cache | None = None,
    ) -> None:
        """With `borrowed`, the layers query another network's cache, and store nothing.

        A row is then placed on the last cached token, whose key is the last that it sees, but it is rotated as the
        token after that one.
        """
        self._program = Program(instruction_set, settings.thread_count, same_sums=quantized)
        self.instruction_set = instruction_set
        self._config = config
        self._threads = settings.thread_count
        self._max_rows = settings.batch().tokens
        self._arena = Arena()
        self._buffers: dict[tuple[str, int, bool, int], Rows] = {}
        self._weight_bytes = 0
        """The bytes of weights that one row reads in the operations recorded so far."""
        self._layer_marks: dict[int, tuple[int, int]] = {}
        """For each layer, the number of operations and the `_weight_bytes` that were recorded before its mixer."""
        self._plans: list[tuple[bool, bool, int, int, int | None]] = []
        """The distinct kinds of attention layer, as (has sliding pages, has only output rows, KV heads, head size,
        window).
        """
        self._cache = borrowed or Cache(config, settings, np.int16 if quantized else np.float32)
        self._ahead = int(borrowed is not None)
        self.capacity = self._cache.capacity
        ropes = {(spec.rope, spec.head_dim): spec for spec in config.mixers() if isinstance(spec, AttentionSpec)}
        # A GGUF's frequency divisors apply to the model's main RoPE, not to that of the sliding layers.
        self._rotations = {
            key: Rotations(*key, self.capacity.max_model_len, weight_files if spec.rope is config.rope else None)
            for key, spec in ropes.items()
        }
        self._query_scales = cache(query_scales)
        self._input_hidden: Floats = np.empty((0, 0, COLUMNS), np.float32)  # [row, block, column]

    @property
    def cache(self) -> Cache:
        return self._cache

    def run(self, batch: Batch, spans: Sequence[tuple[int, int]] | None = None) -> None:
        """Runs the recorded program, or some spans of its operations."""
        for rotations in self._rotations.values():
            rotations.fill_to(batch.pages_stride * PAGE_SIZE + self._ahead)
        if (hidden := batch.input_hidden) is not None:
            self._input_hidden[: len(hidden)] = hidden.reshape(len(hidden), -1, COLUMNS)
        views = [batch.view(window=window, outputs_only=outputs_only) for window, outputs_only, *_ in self._plans]
        for first, end in spans or [(0, len(self._program))]:
            self._program.run(batch, first, end, views)

    def spans_for_timing(self) -> list[tuple[list[tuple[int, int]], float]]:
        """Divides the recorded layers into groups. Returns each group's spans for `run`, and its share of a pass.

        A group takes every nth layer, because a file's quantization types change with depth.
        """
        layers = [
            (first, end, after - before) for (first, before), (end, after) in pairwise(self._layer_marks.values())
        ]
        if not layers:
            return [([(0, len(self._program))], 1.0)]
        count = max(1, min(len(layers), self._weight_bytes // _PART_BYTES))
        embedding = 0, 1  # It runs first, so that the rows differ and are routed to different experts.
        return [
            (
                [embedding, *((first, end) for first, end, _ in group)],
                sum(size for *_, size in group) / self._weight_bytes,
            )
            for group in (layers[start::count] for start in range(count))
        ]

    def load_vector(self, values: NDArray[Any]) -> Floats:
        return padded_floats(values)

    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrices:
        matrices: list[Matrix] = []
        for _, run in groupby(map(narrowest, weights), lambda weight: weight.format):
            own_bias = None if bias is None else bias[sum(matrix.outputs for matrix in matrices) :]
            matrices.append(pack(list(run), own_bias, self._arena, self._program.lanes, self._threads))
        return tuple(matrices)

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrices:
        return self.load_matrix([gate]) + self.load_matrix([up])

    def load_experts(self, weights: Sequence[Weight], biases: NDArray[Any] | None) -> Matrices:
        narrowed = list(map(narrowest, weights))
        alike = narrowed if len({weight.format for weight in narrowed}) == 1 else weights
        return tuple(
            pack([weight], None if biases is None else biases[expert], self._arena, self._program.lanes, 1)
            for expert, weight in enumerate(alike)
        )

    def embed(self, table: Matrices) -> Rows:
        out = self._buffer("embed", self._config.hidden_size, False)
        self._program.embed(table[0], out, self._config.multipliers().embedding)
        return out

    def embed_per_layer(self, table: Matrices, projected: Rows, scale: Floats, size: int) -> Rows:
        out = self._buffer("per layer", projected.width, False)
        self._program.embed(table[0], out, size**0.5)
        # The model divides `projected` by sqrt(hidden_size). Scaling the norm's epsilon has the same effect.
        epsilon = self._config.rms_norm_eps * self._config.hidden_size
        self._program.rms_norm(projected, scale, epsilon, out, group=size, add=True, multiplier=0.5**0.5)
        return out

    def embed_with_hidden(self, table: Matrices, scale: Floats, weight: Matrices) -> Rows:
        size = self._config.hidden_size
        out = self._buffer("embed", size, False)
        self._multiply(self.group_norm(self.embed_beside_hidden(table, size), scale, size), weight[0], out)
        return out

    def embed_beside_hidden(self, table: Matrices, size: int) -> Rows:
        both = self._buffer("embed", 2 * size, False)
        self._program.embed(table[0], both.columns(0, size), self._config.multipliers().embedding)
        self._input_hidden = both.array[:, size // COLUMNS :]
        return both

    def input_hidden(self, width: int) -> Rows:
        rows = self._buffer("input", width, False)
        self._input_hidden = rows.array
        return rows

    def rms_norm(self, x: Rows, scale: Floats) -> Rows:
        return self.group_norm(x, scale, 0)

    def group_norm(self, x: Rows, scale: Floats, group: int) -> Rows:
        out = self._buffer("norm", x.width, x.outputs_only)
        self._program.rms_norm(x, scale, self._config.rms_norm_eps, out, group)
        return out

    def add_norm(self, residual: Rows, x: Rows, scale: Floats, multiplier: float = 1.0) -> None:
        self._program.rms_norm(x, scale, self._config.rms_norm_eps, residual, add=True, multiplier=multiplier)

    def columns(self, x: Rows, first: int, width: int) -> Rows:
        return x.columns(first, width)

    def gate(self, x: Rows, gate: Rows, activation: Activation) -> Rows:
        out = self._buffer("gate", x.width, x.outputs_only)
        self._program.gate(x, gate, activation, out)
        return out

    def linear(self, x: Rows, weight: Matrices) -> Rows:
        return self.capped_linear(x, weight, 0)

    def capped_linear(self, x: Rows, weight: Matrices, cap: float) -> Rows:
        *columns, width = accumulate((matrix.outputs for matrix in weight), initial=0)
        out = self._buffer("linear", width, x.outputs_only)
        # The matrices must run in order, because each one's last panel may overwrite the next one's first columns.
        for matrix, column in zip(weight, columns, strict=True):
            self._multiply(x, matrix, out.columns(column, matrix.outputs), cap=cap)
        return out

    def add_linear(self, residual: Rows, x: Rows, weight: Matrices) -> None:
        [matrix] = weight
        self._multiply(x, matrix, residual, add=True, multiplier=self._config.multipliers().residual)

    def gated_linear(self, x: Rows, weight: Matrices) -> Rows:
        gate, up = weight
        out = self._buffer("gated", gate.outputs, x.outputs_only)
        self._multiply(x, gate, out)
        self._multiply(x, up, out, activation=self._config.activation())
        return out

    def experts(
        self, x: Rows, router_logits: Rows, weights: ExpertWeights[Matrices, Floats], residual: Rows | None
    ) -> Rows:
        spec, program = weights.spec, self._program
        routing = Routing(spec.count, spec.active, spec.renormalize, self._max_rows, weights.scales)
        pairs = self._buffer("pairs", x.width, x.outputs_only, spec.active)
        gated = self._buffer("gated pairs", spec.intermediate_size, x.outputs_only, spec.active)
        results = self._buffer("expert results", x.width, x.outputs_only, spec.active)
        out = residual or self._buffer("experts", x.width, x.outputs_only)
        program.route(router_logits, routing, x, pairs)
        program.expert_linear(pairs, weights.gate, routing, gated)
        program.expert_linear(pairs, weights.up, routing, gated, self._config.activation())
        program.expert_linear(gated, weights.down, routing, results)
        program.combine(results, routing, out, residual is not None, self._config.multipliers().residual)
        self._weight_bytes += spec.active * sum(each[0].size_bytes for each in (weights.gate, weights.up, weights.down))
        return out

    def attention(self, qkv: Rows, layer: int, spec: AttentionSpec, heads: HeadWeights[Floats]) -> Rows:
        config, length = self._config, self.capacity.max_model_len
        out = self._buffer("attention", config.num_attention_heads * spec.head_dim, qkv.outputs_only)
        self._mark(layer)
        owner = layer if spec.reads_layer is None else spec.reads_layer
        plan = owner in self._cache.sliding_layers, qkv.outputs_only, spec.kv_heads, spec.head_dim, spec.window
        if plan not in self._plans:
            self._plans.append(plan)
        pages = self._cache.pages[owner]
        self._program.attention(
            qkv,
            out,
            plan=self._plans.index(plan),
            cache=pages.reshape(len(pages), spec.kv_heads, -1),
            rotations=self._rotations[spec.rope, spec.head_dim].table[self._ahead :],
            query_scales=self._query_scales(spec, length),
            heads=config.num_attention_heads,
            window=min(spec.window or length, length),
            reads_only=spec.reads_layer is not None,
            epsilon=config.rms_norm_eps,
            **vars(heads),
        )
        return out

    def convolve(self, x: Rows, layer: int, convolution: Convolution) -> Rows:
        out, key = self._buffer("convolution", x.width, False), (layer, "convolution")
        self._mark(layer)
        self._program.convolve(
            x,
            out,
            states=self._cache.states[key],
            nodes=self._cache.nodes[key],
            taps=convolution.weights.shape[1],
            weights=padded_floats(np.pad(convolution.weights.T, ((0, 0), (0, -x.width % COLUMNS))).ravel()),
            bias=None if convolution.bias is None else padded_floats(convolution.bias),
            activation=convolution.activation,
        )
        return out

    def gated_delta(self, qkv: Rows, gates: Rows, layer: int, weights: DeltaWeights[Floats]) -> Rows:
        spec, key = weights.spec, (layer, "delta")
        out, keys = self._buffer("delta", spec.value_heads * spec.value_dim, False), spec.key_heads * spec.key_dim
        # A norm with these scales gives each key the length 1, and each query the length 1 / sqrt(key_dim).
        both, scales = qkv.columns(0, 2 * keys), np.repeat([1 / spec.key_dim, spec.key_dim**-0.5], keys)
        self._program.rms_norm(both, padded_floats(scales), _L2_EPSILON / spec.key_dim, both, group=spec.key_dim)
        self._program.gated_delta(
            qkv,
            gates,
            out,
            states=self._cache.states[key],
            nodes=self._cache.nodes[key],
            heads=(spec.key_heads, spec.value_heads),
            dims=(spec.key_dim, spec.value_dim),
            tiled=weights.tiled,
            decay_rates=weights.decay_rates,
            step_bias=weights.step_bias,
        )
        return out

    def output_rows(self, *xs: Rows) -> tuple[Rows, ...]:
        outs = tuple(self._buffer(f"output {index}", x.width, True) for index, x in enumerate(xs))
        for x, out in zip(xs, outs, strict=True):
            self._program.select(x, out)
        return outs

    def keep(self, x: Rows, layer: int) -> Rows:
        # The program has no copy operation, but a multiplication by one is exact.
        out, ones = self._buffer(f"hidden {layer}", x.width, x.outputs_only), self._buffer("ones", 1, False)
        ones.array[:] = 1
        self._program.gate(x, ones, IDENTITY, out)
        return out

    def _mark(self, layer: int) -> None:
        self._layer_marks[layer] = len(self._program), self._weight_bytes

    def _buffer(self, role: str, width: int, outputs_only: bool, copies: int = 1) -> Rows:
        """Returns the buffer for a role and width, which every layer shares."""
        key, rows = (role, width, outputs_only, copies), self._max_rows * copies
        if key not in self._buffers:
            self._buffers[key] = new_rows(
                self._arena, rows, width, plain=role in _PLAIN_ROLES, outputs_only=outputs_only
            )
        return self._buffers[key]

    def _multiply(self, x: Rows, matrix: Matrix, out: Rows, **options: Any) -> None:
        self._program.linear(x, matrix, out, **options)
        self._weight_bytes += matrix.size_bytes
