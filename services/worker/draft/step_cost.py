"""What a step costs on this device: measured at start, and corrected by every step after."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, pages_for

ROW_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)
# Once a step costs this many times as much as one row, its cost is taken to grow in proportion to its rows.
_COMPUTE_BOUND = 4.0
_SMALL = 2.0  # A step is small if it costs less than this many times as much as one row.
_LEAST_SWEEPS, _MOST_SWEEPS, _SWEEPS_S = 2, 12, 3.0
_PAIRS_PER_KEY = 4  # Reading a cached key from memory takes about as long as this many rows take to attend to it.
_SPEED_RATE, _SHAPE_RATE, _MOST_ERROR = 0.05, 0.05, 0.25


class StepCost:
    """Predicts a step's seconds as a curve over its number of rows, plus `pair_s` for each (row, cached key) pair."""

    def __init__(self, curve: dict[int, float], pair_s: float) -> None:
        self._rows = list(curve)
        self._seconds = list(curve.values())
        self.pair_s = pair_s
        self._by_threads: dict[int, tuple[list[float], float]] = {}

    @property
    def curve(self) -> dict[int, float]:
        return dict(zip(self._rows, self._seconds, strict=True))

    def rows_s(self, rows: int) -> float:
        (below, lower), (above, upper) = self._weights(rows)
        return lower * self._seconds[below] + upper * self._seconds[above]

    def reading_s(self, context: int) -> float:
        """Returns the seconds that attention takes for a decoding request without a draft."""
        return (_PAIRS_PER_KEY + 1) * context * self.pair_s

    def attention_s(self, contexts: Sequence[int], nodes: Sequence[int] = ()) -> float:
        """The time of attention in a decode step, given each request's context length and number of draft nodes."""
        pairs = sum(context * count for context, count in zip(contexts, nodes, strict=True)) if nodes else 0
        return self.reading_s(sum(contexts)) + pairs * self.pair_s

    def decode_s(self, contexts: Sequence[int], nodes: Sequence[int] = ()) -> float:
        """The time of a whole decode step. Without `nodes`, no request has a draft."""
        return self.rows_s(len(contexts) + sum(nodes)) + self.attention_s(contexts, nodes)

    def cheapest_row_s(self, rows: int) -> float:
        """Returns the lowest marginal cost of a row that is added to a step of `rows`."""
        start = self.rows_s(rows)
        prices = [(cost - start) / (n - rows) for n, cost in zip(self._rows, self._seconds, strict=True) if n > rows]
        return min(prices, default=start / rows)

    def observe(self, rows: int, attention_s: float, seconds: float) -> None:
        """Corrects the costs from a step's measured time.

        Most of the error rescales the whole curve, so that sizes which were not measured recently stay comparable.
        For one row all of it does. Otherwise steps without drafts would make drafts look ever dearer.
        """
        predicted = self.rows_s(rows) + attention_s
        error = max(-_MOST_ERROR, min(_MOST_ERROR, seconds / predicted - 1))
        for knot, weight in self._weights(rows):
            if knot:
                self._seconds[knot] *= 1 + _SHAPE_RATE * error * weight * self._seconds[knot] / predicted
        self.pair_s *= 1 + _SHAPE_RATE * error * attention_s / predicted
        speed = 1 + _SPEED_RATE * error
        self._seconds = [cost * speed for cost in self._seconds]
        self.pair_s *= speed

    def change_threads(self, before: int, after: int) -> None:
        """Keeps the costs apart for each number of threads, so that steps beside a busy neighbour distort no others.

        Those of a new number start in inverse proportion to it.
        """
        self._by_threads[before] = self._seconds, self.pair_s
        scaled = [cost * before / after for cost in self._seconds], self.pair_s * before / after
        self._seconds, self.pair_s = self._by_threads.get(after, scaled)

    def _weights(self, rows: int) -> tuple[tuple[int, float], tuple[int, float]]:
        """Returns the two knots around `rows`, each with its weight."""
        above = bisect.bisect_right(self._rows, rows)
        if above == len(self._rows):
            return (above - 1, rows / self._rows[-1]), (above - 1, 0)
        share = (rows - self._rows[above - 1]) / (self._rows[above] - self._rows[above - 1])
        return (above - 1, 1 - share), (above, share)


def made_up_batch(runner: Runner, tokens: Iterable[int], context: int = 0) -> Batch:
    """Returns a root and its children. The `tokens` should differ, because in an MoE model each reads other experts."""
    root, *nodes = (token % runner.vocab_size for token in tokens)
    pages = range(pages_for(context + 1 + len(nodes)))
    batch = Batch(len(pages))
    batch.add(pages, context, [root], nodes, [-1] * len(nodes), outputs=1 + len(nodes))
    return batch


def measure_step_cost(runner: Runner, max_rows: int) -> StepCost:
    """Times the model on made-up trees. It overwrites pages, so it runs before the first request."""
    half = min(runner.capacity.max_model_len, (runner.capacity.window_pages or runner.capacity.pages) * PAGE_SIZE) // 2
    max_rows, tokens = min(max_rows, half), itertools.count(step=101)

    def seconds(rows: int, context: int = 0) -> float:
        return runner.time_pass(made_up_batch(runner, itertools.islice(tokens, rows), context))

    first = {1: min(seconds(1) for _ in range(3))}
    for rows in ROW_COUNTS[1:]:
        if rows <= max_rows and min(list(first.values())[-2:]) < _COMPUTE_BOUND * first[1]:
            first[rows] = seconds(rows)
    # Small sizes differ by a few percent, and those decide most drafts, so they are timed again while time allows.
    times: dict[int, list[float]] = {rows: [] for rows in first}
    for sweep in range(_MOST_SWEEPS):
        for rows in first:
            if sweep < _LEAST_SWEEPS or (first[rows] < _SMALL * first[1] and sum(map(sum, times.values())) < _SWEEPS_S):
                times[rows].append(seconds(rows))
    # Noise only adds time, so take the lower quartile. Then make the curve monotonic.
    curve = {rows: sorted(own)[len(own) // 4] for rows, own in times.items()}
    curve = {rows: min(cost for larger, cost in curve.items() if larger >= rows) for rows in curve}

    rows, context = max(n for n in curve if n <= 16), min(64 * PAGE_SIZE, half)
    attention_s = min(seconds(rows, context) for _ in range(3)) - curve[rows]
    return StepCost(curve, max(attention_s, 0.01 * curve[1]) / (rows * context))
