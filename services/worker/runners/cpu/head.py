"""A trained head on the integer kernels. `training/network.py` describes the network."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, Matrix, Program, Rows
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.buffers import new_rows
from draftmesh.services.worker.runners.cpu.loading import instruction_set_for
from draftmesh.services.worker.runners.cpu.weights import Arena, pack, padded_floats
from draftmesh.services.worker.settings import PROPOSER_ROWS, EngineSettings
from draftmesh.services.worker.weights.base import Weight
from draftmesh.services.worker.weights.quantizing import in_four_bits
from draftmesh.shared.model_files.architecture.specs import SILU

NORM_EPSILON = 1e-6


class HeadRunner:
    """Runs up to `PROPOSER_ROWS` nodes in a pass.

    The weights are rounded to 4 bits, because a pass takes as long as reading them, and a guess need not be exact.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]], settings: EngineSettings) -> None:
        """`arrays` must have passed `check_arrays`."""
        self.size_bytes = 0
        self._arena = Arena()
        program = self._program = Program(instruction_set_for(settings), settings.thread_count, same_sums=True)
        _, width, inner = arrays["down"].shape
        embedding, from_model, from_parent = (
            self._matrix(arrays[name]) for name in ("embedding", "from_model", "from_parent")
        )
        blocks = [[self._matrix(each) for each in arrays[name]] for name in ("gate", "up", "down")]
        to_model, output = (self._matrix(arrays[name], arrays[f"{name}_bias"]) for name in ("to_model", "output"))
        self._mean, self._scale = arrays["mean"].astype(np.float32), arrays["scale"].astype(np.float32)
        hidden, state, estimate = self._rows(self._mean.size), self._rows(width), self._rows(self._mean.shape[1])
        residual, gated, ones = self._rows(width), self._rows(inner), padded_floats(np.ones(width))
        terms, logits = self._rows(to_model.outputs, plain=True), self._rows(output.outputs, plain=True)

        # The network is recorded twice: from the model's hidden states, and from the head's own state at the parent.
        self._spans: list[tuple[int, int]] = []
        for source, entry in (hidden, from_model), (state, from_parent):
            first = len(program)
            program.embed(embedding, residual)
            program.linear(source, entry, residual, add=True)
            for gate, up, down in zip(*blocks, strict=True):
                program.rms_norm(residual, ones, NORM_EPSILON, state)
                program.linear(state, gate, gated)
                program.linear(state, up, gated, activation=SILU)
                program.linear(gated, down, residual, add=True)
            program.rms_norm(residual, ones, NORM_EPSILON, state)
            program.linear(state, to_model, terms)
            self._spans.append((first, len(program)))
        program.linear(estimate, output, logits)
        self._output_span = self._spans[-1][1], len(program)
        self._hidden, self._state, self._estimate = hidden.array, state.array, estimate.array
        self._terms, self._logits = (each.array.reshape(PROPOSER_ROWS, -1)[:, : each.width] for each in (terms, logits))
        self._batch = cache(_batch_of)

    def standardized(self, hidden: Floats) -> Floats:
        """Converts the model's hidden states, [row, layer, hidden size], to the form that `run` takes."""
        mean_squares = np.einsum("...i,...i", hidden, hidden)[..., None] / hidden.shape[-1]
        result: Floats = (hidden / np.sqrt(mean_squares + NORM_EPSILON) - self._mean) * self._scale
        return result

    def run(self, hidden: Floats, tokens: Sequence[int], parents: Sequence[Floats] = ()) -> tuple[Floats, Floats]:
        """Returns each node's logits, which are valid until the next pass, and its state.

        `hidden` has the hidden states behind each node's root, and `tokens` index the embedding. The nodes are roots,
        unless `parents` has the states that an earlier pass returned for their parents.
        """
        rows, size = len(tokens), hidden.shape[2]
        batch = self._batch(rows)
        for row, token in enumerate(tokens):
            batch.tokens[row] = token
        for row, state in enumerate(parents):
            self._state[row] = state
        if not len(parents):
            _fill(self._hidden, hidden.reshape(rows, -1))
        self._program.run(batch, *self._spans[bool(len(parents))])
        _fill(self._estimate, self._terms[:rows, :size] + (self._terms[:rows, None, size:] @ hidden)[:, 0])
        self._program.run(batch, *self._output_span)
        return self._logits[:rows], self._state[:rows].copy()

    def _matrix(self, values: NDArray[Any], bias: NDArray[Any] | None = None) -> Matrix:
        matrix = pack([in_four_bits(Weight.of(values))], bias, self._arena, self._program.lanes, 1)
        self.size_bytes += matrix.size_bytes
        return matrix

    def _rows(self, width: int, *, plain: bool = False) -> Rows:
        rows = new_rows(self._arena, PROPOSER_ROWS, width, plain=plain)
        self.size_bytes += rows.array.nbytes
        return rows


def _batch_of(rows: int) -> Batch:
    """A head has no cache, so the kernels read only a batch's tokens."""
    batch = Batch(0)
    batch.tokens.extend([0] * rows)
    return batch


def _fill(blocks: Floats, values: Floats) -> None:
    """Copies `values`, [row, column], to the first rows of a buffer, [row, block, column]."""
    if padding := -values.shape[1] % COLUMNS:
        values = np.pad(values, ((0, 0), (0, padding)))
    blocks[: len(values)] = values.reshape(len(values), -1, COLUMNS)
