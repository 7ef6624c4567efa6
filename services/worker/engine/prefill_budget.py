"""How long a step may spend on prompts, so that a long one stalls neither the running streams nor a newcomer."""

import math
from collections.abc import Sequence

from draftmesh.services.worker.draft.step_cost import StepCost

_GAP_FACTOR = 6.0  # A step that also prefills may take this many times as long as its decoding alone.
_IDLE_FACTOR = 40.0  # While nothing decodes, a step may take this many times as long as a step of one row.
_SHARING_S = 0.5  # While another worker waits for the cores, such a step should not take much longer than this.
_TYPICAL_ROWS = 64
_CORRECTION_RATE = 0.3


class PrefillBudget:
    """Predicts prefill time from the `StepCost`, with a correction that is learned from earlier prefill steps."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._correction = 1.0
        self.shares_cores = False

    def seconds(self, decoding_contexts: Sequence[int]) -> float:
        if decoding_contexts:
            return (_GAP_FACTOR - 1) * self._decoding_s(decoding_contexts)
        one_row_s = self._cost.rows_s(1)
        most_s = max(_SHARING_S, _GAP_FACTOR * one_row_s) if self.shares_cores else math.inf
        return min(_IDLE_FACTOR * one_row_s, most_s)

    def row_s(self, context: int) -> float:
        return self._correction * (self._cost.rows_s(_TYPICAL_ROWS) / _TYPICAL_ROWS + context * self._cost.pair_s)

    def observe(self, decoding_contexts: Sequence[int], predicted_s: float, seconds: float) -> None:
        """Updates the correction from a step's measured time.

        `predicted_s` is the sum of `row_s` over the step's prompt rows. Short chunks are ignored, because their timings
        are too noisy.
        """
        if predicted_s > self.seconds(decoding_contexts) / 2:
            ratio = (seconds - self._decoding_s(decoding_contexts)) / predicted_s
            self._correction *= min(4.0, max(0.25, ratio)) ** _CORRECTION_RATE

    def _decoding_s(self, contexts: Sequence[int]) -> float:
        return self._cost.decode_s(contexts) if contexts else 0.0
