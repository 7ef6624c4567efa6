"""How long a step may spend on prompts, so that a long one stalls neither the running streams nor a newcomer."""

from collections.abc import Sequence

from draftmesh.services.worker.draft.step_cost import StepCost

_GAP_FACTOR = 6.0  # A step that also prefills may take this many times as long as its decoding alone.
_IDLE_FACTOR = 40.0  # While nothing decodes, a step may take this many times as long as a step of one row.
_TYPICAL_ROWS = 64
_CORRECTION_RATE = 0.3


class PrefillBudget:
    """Predicts prefill time from the `StepCost`, with a correction that is learned from earlier prefill steps."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._correction = 1.0

    def seconds(self, decoding_contexts: Sequence[int]) -> float:
        if not decoding_contexts:
            return _IDLE_FACTOR * self._cost.rows_s(1)
        return (_GAP_FACTOR - 1) * self._decoding_s(decoding_contexts)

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
