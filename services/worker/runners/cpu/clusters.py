"""An output matrix in clusters of tokens, of which a row reads only those with the best centroids."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, Matrix, Program, Rows
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.weights import Arena, round_up


class ClusteredOutput:
    """The chosen clusters differ by row, so each call records a short program that multiplies by those alone."""

    def __init__(
        self, clusters: Sequence[Matrix], token_ids: NDArray[np.int32], active: int, source: Rows, instruction_set: str
    ) -> None:
        """`token_ids` is [cluster, token]. Each row of `source` is multiplied by `active` clusters."""
        self._clusters, self._token_ids, self._active = clusters, token_ids, active
        self._source, self._instruction_set = source, instruction_set
        size = token_ids.shape[1]
        shape = len(source.array), active, round_up(size, COLUMNS)
        self._logits: Floats = Arena().zeros(shape, np.float32)  # [row, chosen cluster, padded token]
        self._outs: dict[int, list[Rows]] = {}
        self._one_row = Batch(1)
        self._one_row.add([0], 0, [0], outputs=1)

    def score(self, centroid_logits: Floats) -> tuple[Floats, NDArray[np.int32]]:
        """Returns the logits and the ids of each row's chosen tokens, as [row, token]."""
        rows, size = len(centroid_logits), self._token_ids.shape[1]
        chosen = np.argpartition(centroid_logits, -self._active)[:, -self._active :]
        # The work takes some tens of microseconds for a row, which is too little to share among threads.
        program = Program(self._instruction_set, 1, same_sums=False)
        for row, clusters in enumerate(chosen.tolist()):
            source = Rows(self._source.array[row : row + 1], self._source.width, False)
            for cluster, out in zip(clusters, self._outs_of(row), strict=True):
                program.linear(source, self._clusters[cluster], out)
        program.run(self._one_row, 0, len(program))
        return self._logits[:rows, :, :size].reshape(rows, -1), self._token_ids[chosen].reshape(rows, -1)

    def _outs_of(self, row: int) -> list[Rows]:
        if row not in self._outs:
            size = self._token_ids.shape[1]
            self._outs[row] = [Rows(each.reshape(1, -1, COLUMNS), size, False) for each in self._logits[row]]
        return self._outs[row]
