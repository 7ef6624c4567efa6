"""A trained head on the integer kernels. `training/network.py` describes the network."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, Matrix, Program, Rows
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.buffers import new_rows
from draftmesh.services.worker.runners.cpu.loading import instruction_set_for
from draftmesh.services.worker.runners.cpu.weights import Arena, pack, padded_floats
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight
from draftmesh.services.worker.weights.quantizing import in_four_bits
from draftmesh.shared.head_arrays import BLOCK, BLOCK_BYTES
from draftmesh.shared.model_files.architecture.specs import SILU

NORM_EPSILON = 1e-6
_ROWS = 48  # More nodes than this take several passes, so that every tenant's head has small buffers.


def stored_matrix(values: Floats) -> NDArray[np.uint8]:
    """Rounds matrices to Q4_0, because a pass takes as long as reading them, and a guess need not be exact."""
    rows = np.pad(values.reshape(-1, values.shape[-1]), ((0, 0), (0, -values.shape[-1] % BLOCK)))
    return in_four_bits(Weight.of(rows)).blocks.reshape(*values.shape[:-1], -1)


class Node(NamedTuple):
    """What the head needs of a node to run at its children."""

    state: Floats
    lens: Floats
    """[layer, token]: the logits that the model's hidden states behind the root give."""


class HeadRunner:
    """Runs a head's network at some nodes of draft trees.

    The model's output matrix, `lens`, is most of the weights. It is linear, so it is applied to the hidden states once,
    at the root, and each node's logits are then its own `output` plus a weighted sum of those.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]], settings: EngineSettings) -> None:
        """`arrays` must have passed `check_arrays`."""
        self.size_bytes = 0
        self._arena = Arena()
        program = self._program = Program(instruction_set_for(settings), settings.thread_count, same_sums=True)
        width, inner = arrays["down"].shape[1], arrays["gate"].shape[1]
        embedding, from_model, from_parent, lens = (
            self._matrix(arrays[name]) for name in ("embedding", "from_model", "from_parent", "lens")
        )
        blocks = [[self._matrix(each) for each in arrays[name]] for name in ("gate", "up", "down")]
        output = self._matrix(arrays["output"], arrays["output_bias"])
        self._mean, self._scale = arrays["mean"].astype(np.float32), arrays["scale"].astype(np.float32)
        layers, hidden_size = self._mean.shape
        hidden, state, residual = self._rows(layers * hidden_size), self._rows(width), self._rows(width)
        gated, outputs = self._rows(inner), self._rows(output.outputs, plain=True)
        ones = padded_floats(np.ones(width))

        # The network is recorded twice: from the model's hidden states, and from the head's own state at the parent.
        starts = []
        for source, entry in (hidden, from_model), (state, from_parent):
            starts.append(len(program))
            program.embed(embedding, residual)
            program.linear(source, entry, residual, add=True)
            for gate, up, down in zip(*blocks, strict=True):
                program.rms_norm(residual, ones, NORM_EPSILON, state)
                program.linear(state, gate, gated)
                program.linear(state, up, gated, activation=SILU)
                program.linear(gated, down, residual, add=True)
            program.rms_norm(residual, ones, NORM_EPSILON, state)
            program.linear(state, output, outputs)
        starts.append(len(program))
        one_layer = self._rows(hidden_size)
        program.linear(one_layer, lens, outputs)
        self._root_span, self._child_span, self._lens_span = pairwise([*starts, len(program)])
        self._hidden, self._one_layer, self._state = hidden.array, one_layer.array, state.array
        self._outputs = outputs.array.reshape(_ROWS, -1)[:, : outputs.width]
        self._tokens = lens.outputs
        self._batch = cache(_batch_of)

    def run_roots(self, hidden: Floats, tokens: Sequence[int]) -> Iterator[tuple[Floats, Node]]:
        """Yields each root's logits. `tokens` index the embedding.

        `hidden` is [root, layer, hidden size]: the model's states from which each token was sampled.
        """
        mean_squares = np.einsum("...i,...i", hidden, hidden)[..., None] / hidden.shape[-1]
        hidden = (hidden / np.sqrt(mean_squares + NORM_EPSILON) - self._mean) * self._scale
        _, layers, size = hidden.shape
        for first in range(0, len(hidden), most := _ROWS // layers):
            part = hidden[first : first + most]
            _fill(self._one_layer, part.reshape(-1, size))
            self._program.run(self._batch(len(part) * layers), *self._lens_span)
            lenses = self._outputs[: len(part) * layers, : self._tokens].reshape(len(part), layers, -1).copy()
            _fill(self._hidden, part.reshape(len(part), -1))
            yield from self._run(self._root_span, tokens[first : first + most], lenses)

    def run_children(self, parents: Sequence[Node], tokens: Sequence[int]) -> Iterator[tuple[Floats, Node]]:
        """Yields the logits after a token at each of `parents`."""
        for first in range(0, len(parents), _ROWS):
            part = parents[first : first + _ROWS]
            for row, parent in enumerate(part):
                self._state[row] = parent.state
            yield from self._run(self._child_span, tokens[first : first + _ROWS], [parent.lens for parent in part])

    def _run(self, span: tuple[int, int], tokens: Sequence[int], lenses: Iterable[Floats]) -> list[tuple[Floats, Node]]:
        batch, results = self._batch(len(tokens)), []
        batch.tokens[:] = array("i", tokens)
        self._program.run(batch, *span)
        for outputs, state, lens in zip(self._outputs, self._state, lenses, strict=False):
            logits = outputs[self._tokens :] @ lens
            logits += outputs[: self._tokens]
            results.append((logits, Node(state.copy(), lens)))
        return results

    def _matrix(self, blocks: NDArray[np.uint8], bias: NDArray[Any] | None = None) -> Matrix:
        weight = Weight("Q4_0", (len(blocks), blocks.shape[1] // BLOCK_BYTES * BLOCK), blocks)
        matrix = pack([weight], bias, self._arena, self._program.lanes, 1)
        self.size_bytes += matrix.size_bytes
        return matrix

    def _rows(self, width: int, *, plain: bool = False) -> Rows:
        rows = new_rows(self._arena, _ROWS, width, plain=plain)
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
