"""How long a step may spend on prompts and on work that yields, so that it stalls neither streams nor a newcomer."""

from collections.abc import Sequence

from draftmesh.services.worker.draft.step_cost import StepCost

_GAP_FACTOR = 6.0  # A step that also prefills may take this many times as long as its decoding alone.
_IDLE_FACTOR = 40.0  # While nothing decodes, a step may take this many times as long as a step of one row.
_TURN_FACTOR = 10.0  # Work that yields may add this many times the decoding of those whom it yields to.
# A step of background work may take this many times as long as a step of one row, or these seconds if they are more.
# A newcomer then waits less than a short answer takes, while the step has enough rows to be bound by arithmetic.
_BACKGROUND_FACTOR, _UNNOTICED_S = 32.0, 0.1
_HORIZON_FACTOR = 100.0
_LEAST_TIMED_FACTOR = 8.0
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
        return (_GAP_FACTOR - 1) * self.decoding_s(decoding_contexts)

    def turn_s(self, decoding_contexts: Sequence[int]) -> float:
        return _TURN_FACTOR * max(self._cost.rows_s(1), self.decoding_s(decoding_contexts))

    def background_s(self) -> float:
        return max(_UNNOTICED_S, _BACKGROUND_FACTOR * self._cost.rows_s(1))

    def horizon_s(self) -> float:
        """The most time by which a tenant may get ahead of its share, or fall behind it."""
        return _HORIZON_FACTOR * self._cost.rows_s(1)

    def step_s(self, contexts: Sequence[int], nodes: Sequence[int], prefill_s: float) -> float:
        """Predicts a step in which requests of these contexts each yield output from so many draft nodes."""
        return self._cost.decode_s(contexts, nodes) + prefill_s if contexts else max(self._cost.rows_s(1), prefill_s)

    def row_s(self, context: int) -> float:
        return self._correction * (self._cost.rows_s(_TYPICAL_ROWS) / _TYPICAL_ROWS + context * self._cost.pair_s)

    def observe(self, decoding_contexts: Sequence[int], predicted_s: float, seconds: float) -> None:
        """Updates the correction from a step's measured time.

        `predicted_s` is the sum of `row_s` over the step's prompt rows. Short chunks are ignored, because their timings
        are too noisy.
        """
        if predicted_s > min(self.seconds(decoding_contexts) / 2, self._least_timed_s(decoding_contexts)):
            ratio = (seconds - self.decoding_s(decoding_contexts)) / predicted_s
            self._correction *= min(4.0, max(0.25, ratio)) ** _CORRECTION_RATE

    def _least_timed_s(self, contexts: Sequence[int]) -> float:
        return max(_LEAST_TIMED_FACTOR * self._cost.rows_s(1), self.decoding_s(contexts))

    def decoding_s(self, contexts: Sequence[int]) -> float:
        return self._cost.decode_s(contexts) if contexts else 0.0
