"""BERT and its relatives, recorded as a program for the CPU kernels."""

from dataclasses import dataclass

import numpy as np

from draftmesh.cython_ext.cpu.program import COLUMNS, Matrix, Program, Rows, head_page_bytes
from draftmesh.services.worker.embedding.encoder_weights import EncoderNames
from draftmesh.services.worker.embedding.projections import read_floats
from draftmesh.services.worker.runners.batch import Batch, Floats, pages_for
from draftmesh.services.worker.runners.cpu.buffers import new_rows
from draftmesh.services.worker.runners.cpu.rotations import Rotations
from draftmesh.services.worker.runners.cpu.weights import Arena, narrowest, pack, packing_ahead, padded_floats, round_up
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.services.worker.weights.quantizing import quantized
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.architecture.specs import EXACT_GELU, GELU, SILU
from draftmesh.shared.model_task import Pooling

_ACTIVATIONS = {"gelu": EXACT_GELU, "gelu_new": GELU, "gelu_pytorch_tanh": GELU, "silu": SILU}


@dataclass(frozen=True, kw_only=True)
class EncoderLimits:
    rows: int
    texts: int
    length: int
    """The most tokens in one text."""


class Encoder:
    """A pass takes whole texts, which lie end to end without padding, and leaves one row for each in `pooled`.

    Keys and values are needed only within their layer, so all layers share one layer's pages. Each text starts a page.
    """

    def __init__(
        self,
        config: EncoderConfig,
        pooling: Pooling,
        weight_files: WeightFiles,
        names: EncoderNames,
        limits: EncoderLimits,
        settings: EngineSettings,
        instruction_set: str,
    ) -> None:
        self._config, self._files, self._names, self._limits = config, weight_files, names, limits
        self._quantize, self._threads = settings.quantized_type, settings.thread_count
        is_quantized = bool(self._quantize or weight_files.quantized_formats)
        self._program = Program(instruction_set, self._threads, same_sums=is_quantized)
        self._arena = Arena()
        self.type_ids, self.position_ids = np.zeros((2, limits.rows), np.int32)
        """[row]: the rows of the two tables that are added to the embeddings. The caller fills them before `run`."""
        self.refined = np.zeros(limits.rows, np.int32)
        """[row]: whether its quantized activations get 15 bits in place of 8. The caller fills this too."""

        dtype = np.dtype(np.int16 if is_quantized else np.float32)
        page = config.num_attention_heads, head_page_bytes(config.head_dim, dtype.itemsize) // dtype.itemsize
        self._pages = Arena().zeros((pages_for(limits.rows) + limits.texts, *page), dtype)
        self._rotations = Rotations(config.rope, config.head_dim, limits.length, None)
        self._rotations.fill_to(limits.length)
        self._query_scales = np.full(limits.length, config.head_dim**-0.5, np.float32)
        self._qkv = new_rows(self._arena, limits.rows, 3 * config.hidden_size, plain=True)
        with packing_ahead(self._threads):
            self.pooled = self._record(pooling)
        weight_files.check_all_read()

    def run(self, batch: Batch) -> None:
        """Each text has one output row: the token that is pooled, or the first of those that are averaged."""
        self._program.run(batch, 0, len(self._program), [batch])

    def _record(self, pooling: Pooling) -> Rows:
        config, program = self._config, self._program
        widths = config.hidden_size, config.hidden_size, config.intermediate_size
        hidden, attended, inner = (self._buffer(width) for width in widths)
        self._embed(hidden)
        program.refine(self.refined)
        for index in range(config.num_hidden_layers):
            layer = f"{self._names.layer}.{index}"
            self._attend(layer, hidden, attended)
            if index == config.num_hidden_layers - 1 and pooling != "mean":  # The other rows are of no more use.
                hidden, attended = self._output_rows(hidden), self._output_rows(attended)
                inner = self._buffer(inner.width, outputs_only=True)
                program.refine(np.ones(self._limits.texts, np.int32))
            self._finish(layer, hidden, attended, inner)
        if pooling != "mean":
            return hidden
        means = self._buffer(hidden.width, outputs_only=True)
        program.mean(hidden, means)
        return means

    def _embed(self, hidden: Rows) -> None:
        config, names = self._config, self._names
        words = self._files.read(f"{names.words}.weight", config.vocab_size, hidden.width)
        # As for a decoder, --quantize leaves the vocabulary 8 bits.
        self._program.embed(self._pack(quantized(words, "Q8_0") if self._quantize else words), hidden)
        self._program.add_lookup(self._table(names.types, config.type_vocab_size), self.type_ids, hidden)
        if not config.rope:
            positions = self._table(names.positions, config.max_position_embeddings)
            self._program.add_lookup(positions, self.position_ids, hidden)
        self._normalize(names.embedding_norm, hidden)

    def _attend(self, layer: str, hidden: Rows, attended: Rows) -> None:
        names, size = self._names, hidden.width
        if f"{layer}.{names.fused_qkv}.weight" in self._files:
            self._program.linear(hidden, self._matrix(f"{layer}.{names.fused_qkv}", 3 * size, size), self._qkv)
        else:  # They must run in order, because each one's last panel may overwrite the next one's first columns.
            for index, name in enumerate(names.separate_qkv):
                out = self._qkv.columns(index * size, size)
                self._program.linear(hidden, self._matrix(f"{layer}.{name}", size, size), out)
        self._program.attention(
            self._qkv,
            attended,
            plan=0,
            cache=self._pages,
            rotations=self._rotations.table,
            query_scales=self._query_scales,
            heads=self._config.num_attention_heads,
            window=self._limits.length,
            query_norm=None,
            key_norm=None,
            value_norm=None,
            sinks=None,
            reads_only=False,
            epsilon=0,
            bidirectional=True,
        )

    def _finish(self, layer: str, hidden: Rows, attended: Rows, inner: Rows) -> None:
        """Records the rest of a layer, which treats each row by itself."""
        program, names, activation = self._program, self._names, _ACTIVATIONS[self._config.hidden_act]

        def matrix(name: str, source: Rows, out: Rows) -> Matrix:
            return self._matrix(f"{layer}.{name}", out.width, source.width)

        program.linear(attended, matrix(names.attention_output, attended, hidden), hidden, add=True)
        self._normalize(f"{layer}.{names.attention_norm}", hidden)
        if self._config.is_gated:
            program.linear(hidden, matrix(names.gate, hidden, inner), inner)
            program.linear(hidden, matrix(names.up, hidden, inner), inner, activation=activation)
        else:
            program.activated_linear(hidden, matrix(names.up, hidden, inner), activation, inner)
        program.linear(inner, matrix(names.down, inner, hidden), hidden, add=True)
        self._normalize(f"{layer}.{names.output_norm}", hidden)

    def _normalize(self, module: str, hidden: Rows) -> None:
        scale, shift = (
            padded_floats(read_floats(self._files, f"{module}.{name}", hidden.width)) for name in ("weight", "bias")
        )
        self._program.layer_norm(hidden, scale, shift, self._config.layer_norm_eps, hidden)

    def _output_rows(self, source: Rows) -> Rows:
        out = self._buffer(source.width, outputs_only=True)
        self._program.select(source, out)
        return out

    def _buffer(self, width: int, *, outputs_only: bool = False) -> Rows:
        rows = self._limits.texts if outputs_only else self._limits.rows
        return new_rows(self._arena, rows, width, plain=False, outputs_only=outputs_only)

    def _table(self, module: str, rows: int) -> Rows:
        width = self._config.hidden_size
        table = np.zeros((rows, round_up(width, COLUMNS)), np.float32)
        table[:, :width] = read_floats(self._files, f"{module}.weight", rows, width)
        return Rows(table.reshape(rows, -1, COLUMNS), width, False)

    def _matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        weight = self._files.read(f"{module}.weight", outputs, inputs)
        bias = read_floats(self._files, f"{module}.bias", outputs) if self._config.has_bias else None
        return self._pack(quantized(weight, self._quantize) if self._quantize else weight, bias)

    def _pack(self, weight: Weight, bias: Floats | None = None) -> Matrix:
        return pack([narrowest(weight)], bias, self._arena, self._program.lanes, self._threads)
