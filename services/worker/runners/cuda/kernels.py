"""`Kernels` on Triton: the weights, the buffers, and which kernel runs on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from torch import Tensor

from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.models.kernels import HeadWeights, Kernels
from draftmesh.services.worker.models.rope import identity_table, rope_table
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.runners.cuda import attention, kv_cache, linear, packed, rowwise
from draftmesh.services.worker.runners.cuda.layout import DeviceBatch, Layout
from draftmesh.services.worker.runners.cuda.packed import Planes
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec

KERNEL_REVISION = 1  # The revision is part of the fingerprint. Raise it when a change to the kernels changes any bit.


@dataclass
class Rows:
    values: Tensor  # [padded row, width]
    count: Tensor  # [1]: the number of rows that are not padding
    addends: Tensor | None = None  # [part, padded row, width]: what the next norm has yet to add to `values`


@dataclass(frozen=True)
class Matrix:
    segments: list[Planes]
    """The parts of the matrix, stacked along its outputs. Each part has one format, and takes one launch."""
    bias: Tensor | None = None


def to_tensor(values: NDArray[Any]) -> Tensor:
    """Copies `values`, since a mapped file is read-only.

    bfloat16 goes through int16, because torch cannot take it from numpy.
    """
    is_bfloat16 = values.dtype == bfloat16
    return torch.tensor(values.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.tensor(values)


def _packed_format(weight: Weight) -> str | None:
    """Returns the weight's format if the kernels read it packed, or None if it is expanded at load."""
    return weight.format if weight.format in packed.FORMATS else None


def _planes(format: str | None, rows: Tensor, inputs: int) -> Planes:
    return packed.pack(format, rows, inputs) if format else Planes(None, inputs, rows)


class CudaKernels(Kernels[Rows, Matrix, Tensor]):
    """The Triton kernels. The caller creates them, loads a `Decoder` with them, and then calls `allocate_cache`.

    For a step, put what `layout.fill` wrote into `inputs`, and call `begin` and `Decoder.forward`, whose `values` are
    the float32 logits. Neither allocates nor waits, and their launches depend on the padded row count alone, so a CUDA
    graph of them serves every batch of at most that many rows. Run them once before capturing, to compile.
    """

    layout: Layout
    inputs: Tensor  # int32 [layout.size]
    batch: DeviceBatch  # views of `inputs`
    cache: Tensor  # [layer, (keys, values), slot, KV head, dim]

    def __init__(
        self,
        config: DecoderConfig,
        max_rows: int,
        device: torch.device,
        dtype: torch.dtype = torch.bfloat16,
        rope_divisors: NDArray[Any] | None = None,
    ) -> None:
        self._rope_divisors = rope_divisors
        heads, dim, hidden = config.num_attention_heads, config.head_dim, config.hidden_size
        self._group = heads // config.num_key_value_heads
        if not attention.supports(dim, self._group, dtype):
            raise UnsupportedModelError(f"The CUDA kernels cannot run heads of size {dim} in groups of {self._group}.")
        self._config, self._device, self._dtype = config, device, dtype
        self._rows = self._max_rows = max_rows
        self.token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * dim * dtype.itemsize

        def buffer(width: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(max_rows, width, dtype=dtype, device=device)

        # The residual stream, and whatever is still to be rotated, added or sampled from, stay in float32.
        self._hidden = buffer(hidden, torch.float32)
        self._normed = buffer(hidden)
        self._qkv = buffer((heads + 2 * config.num_key_value_heads) * dim, torch.float32)
        self._queries, self._attended = buffer(heads * dim), buffer(heads * dim)
        self._partials = attention.new_partials(max_rows, heads, dim, device)
        self._gated = buffer(config.intermediate_size)
        self._addends = torch.zeros(linear.parts_for(hidden), max_rows, hidden, dtype=torch.float32, device=device)
        self._kept = buffer(hidden, torch.float32), buffer(heads * dim)
        self._hidden_states: dict[int, Tensor] = {}
        self.logits = buffer(config.vocab_size, torch.float32)

    def allocate_cache(self, capacity: Capacity, max_sequences: int) -> None:
        """Allocates the KV cache.

        This is a separate step, so that the cache can take the memory that the weights and buffers leave.
        """
        config, length = self._config, capacity.max_model_len
        self.layout = Layout(
            max_rows=self._max_rows, max_sequences=max_sequences, max_model_len=length, group=self._group
        )
        self.inputs = torch.zeros(self.layout.size, dtype=torch.int32, device=self._device)
        self.batch = self.layout.view(self.inputs)
        tables = {
            rope: rope_table(rope, config.head_dim, range(length), length, self._rope_divisors)
            if rope
            else identity_table(config.head_dim, length)
            for rope in {spec.rope for spec in config.mixers() if isinstance(spec, AttentionSpec)}
        }
        self._rotations = {rope: torch.from_numpy(table).to(self._device) for rope, table in tables.items()}
        shape = config.num_hidden_layers, 2, capacity.pages * PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self.cache = torch.empty(shape, dtype=self._dtype, device=self._device)

    def begin(self, padded_rows: int) -> None:
        """Sets the size of the launches that follow: any number from the batch's rows up to `max_rows`."""
        self._rows = padded_rows

    def _upload(self, values: NDArray[Any], dtype: torch.dtype) -> Tensor:
        return to_tensor(values).to(self._device, dtype).contiguous()

    def load_vector(self, values: NDArray[Any]) -> Tensor:
        return self._upload(values, torch.float32)

    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        segments = []
        for format, run in groupby(weights, _packed_format):
            parts = list(run)
            rows = [self._rows_of(weight, format) for weight in parts]
            segments.append(_planes(format, rows[0] if len(rows) == 1 else torch.cat(rows), parts[0].shape[1]))
        return Matrix(segments, None if bias is None else self.load_vector(bias))

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        format = _packed_format(gate) if gate.format == up.format else None
        rows = torch.stack([self._rows_of(half, format) for half in (gate, up)], 1).flatten(0, 1)
        return Matrix([_planes(format, rows, gate.shape[1])])

    def _rows_of(self, weight: Weight, format: str | None) -> Tensor:
        return self._upload(weight.blocks, torch.uint8) if format else self._upload(weight.values(), self._dtype)

    def _multiply(self, x: Rows, weight: Matrix, out: Tensor) -> None:
        first = 0
        for segment in weight.segments:
            columns = slice(first, first := first + len(segment.codes))
            bias = None if weight.bias is None else weight.bias[columns]
            linear.linear(x.values, segment, bias, x.count, out[..., columns])

    def embed(self, table: Matrix) -> Rows:
        out, [planes] = Rows(self._hidden[: self._rows], self.batch.row_count), table.segments
        if planes.format:
            packed.gather(planes, self.batch.tokens, out.count, out.values)
        else:
            rowwise.gather(planes.codes, self.batch.tokens, out.count, out.values)
        return out

    def rms_norm(self, x: Rows, scale: Tensor) -> Rows:
        out = Rows(self._normed[: self._rows], x.count)
        rowwise.add_and_norm(x.values, x.addends, scale, self._config.rms_norm_eps, x.count, out.values)
        x.addends = None
        return out

    def linear(self, x: Rows, weight: Matrix) -> Rows:
        out = (self.logits if x.count is self.batch.output_count else self._qkv)[: self._rows]
        self._multiply(x, weight, out[None])
        return Rows(out, x.count)

    def add_linear(self, residual: Rows, x: Rows, weight: Matrix) -> None:
        """Leaves the addition to `rms_norm`, which must be the next to read `residual`."""
        assert residual.addends is None
        residual.addends = self._addends[:, : self._rows]
        self._multiply(x, weight, residual.addends)

    def gated_linear(self, x: Rows, weight: Matrix) -> Rows:
        out = self._gated[: self._rows]
        linear.linear(x.values, weight.segments[0], None, x.count, out[None], gated=True)
        return Rows(out, x.count)

    def attention(self, qkv: Rows, layer: int, spec: AttentionSpec, heads: HeadWeights[Tensor]) -> Rows:
        config, batch, (keys, values) = self._config, self.batch, self.cache[layer]
        if layer == 0:
            kv_cache.move(self.cache.flatten(0, 1), batch)
        queries = self._queries[: self._rows].view(self._rows, -1, config.head_dim)
        kv_cache.rotate_and_store(
            qkv.values,
            self._rotations[spec.rope],
            heads.query_norm,
            heads.key_norm,
            config.rms_norm_eps,
            batch,
            queries,
            keys,
            values,
        )
        out = self._attended[: self._rows]
        attention.attend(queries, keys, values, batch, self._partials, out, scale=spec.scale, window=spec.window)
        return Rows(out, qkv.count)

    def keep(self, x: Rows, layer: int) -> Rows:
        assert x.addends is None
        if layer not in self._hidden_states:  # The launch that precedes a graph's capture allocates the buffer.
            self._hidden_states[layer] = torch.zeros_like(self._hidden)
        return Rows(self._hidden_states[layer][: self._rows].copy_(x.values), x.count)

    def hidden_states(self, layer: int) -> Tensor:
        """The whole buffer that `keep` fills for `layer`, whichever graph ran last."""
        return self._hidden_states[layer]

    def output_rows(self, *xs: Rows) -> tuple[Rows, ...]:
        outs = tuple(Rows(kept[: self._rows], self.batch.output_count) for kept in self._kept[: len(xs)])
        for x, out in zip(xs, outs, strict=True):
            assert x.addends is None
            rowwise.gather(x.values, self.batch.output_rows, out.count, out.values)
        return outs
