"""Pricing the nodes of a mixture-of-experts model by the experts that they will read.

A pass reads each expert once, however many rows choose it. So a node whose token shares its experts with the other rows
is nearly free, and one that shares none costs most of a step. `StepCost` has the time of rows that read a typical
number of experts, and this module the surcharge for reading more or fewer.
"""

from collections.abc import Iterable

import numpy as np

from draftmesh.cython_ext.draft.expert_table import ExpertTable
from draftmesh.services.worker.draft.step_cost import StepCost, made_up_batch
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.sequence import Sequence

_MOST_ROWS = 16  # More rows than this read most experts, whatever their tokens.


class ExpertCost:
    def __init__(self, runner: Runner, cost: StepCost) -> None:
        """Runs the model once. That overwrites pages, so it comes before the first request."""
        self._runner, self._cost = runner, cost
        rows = min(_MOST_ROWS, runner.capacity.max_model_len)
        runner.run(made_up_batch(runner, (runner.vocab_size * row // rows for row in range(rows))))
        chosen = np.frombuffer(runner.chosen_experts(rows), np.uint8).reshape(rows, -1)
        unions = [np.maximum.accumulate(np.roll(chosen, first, 0)).sum(1) for first in range(rows)]
        self._typical: list[float] = np.mean(unions, 0).tolist()  # [rows - 1]: the experts that made-up tokens read
        self._table = ExpertTable(np.full(chosen.shape[1], chosen.mean(), np.float32).data)
        self.last_surcharge_s = 0.0
        """The surcharge of the pass that `learn` saw last."""

    def learn(self, sequences: list[Sequence], batch: Batch) -> None:
        """Notes the experts that the last pass read. Its `batch` had the rows of `sequences`."""
        rows, self.last_surcharge_s = len(batch.tokens), 0.0
        if not any(sequence.request.speculation for sequence in sequences):
            return
        chosen = self._runner.chosen_experts(rows)
        for sequence, first, end in zip(sequences, batch.starts, batch.starts[1:], strict=False):
            self._table.learn(hash(sequence.request.scope), batch.tokens[first:end], chosen, first)
        if 1 < rows <= len(self._typical):
            self.last_surcharge_s = self._expert_s() * (self._table.count(chosen) - self._typical[rows - 1])

    def surcharges_s(self, rows: Iterable[tuple[Sequence, int]]) -> list[float]:
        """Returns the expected surcharge for a pass of the first row, of the first two, and so on, for the first few.

        A row is a request and a token.
        """
        self._table.start()
        experts, expert_s, surcharges = 0.0, self._expert_s(), []
        for typical, (sequence, token) in zip(self._typical, rows, strict=False):
            experts += self._table.add(hash(sequence.request.scope), token)
            surcharges.append(expert_s * (experts - typical))
        return surcharges

    def _expert_s(self) -> float:
        """A pass of one row takes as long as reading its weights, of which the experts are a known share."""
        return self._cost.rows_s(1) * self._runner.expert_share / self._typical[0]
