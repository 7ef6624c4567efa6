"""Deciding when a proposer is worth its time.

The drafter estimates how many tokens a pass would add at the best nodes of the draft so far, from what the proposer has
added lately. The pass runs if that outweighs its measured time, and then the draft is grown again. A proposer that
guesses badly is thus given up, and tried again now and then. The trained head goes last: where a stronger
proposer is worth running, the head adds too little to pay for going first.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from draftmesh.cython_ext.draft.drafter import DraftSession
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.draft.proposers import MAX_NODES, MAX_PATH, Path, Proposer
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import PROPOSER_ROWS

_HEAD = SOURCES.index("head")
_RANKING_S = 2e-5  # About what the drafter takes to read one row of logits.
_PAYBACK_STEPS = 4.0
_MOST_SAVED = 0.5  # After a pass, a request keeps at most this many tokens of `missed` gain toward the next catch-up.


class Prices(NamedTuple):
    """What a step's resources are worth, in output tokens."""

    node: float
    """Of verifying one more node."""
    second: float


@dataclass
class _Model:
    proposer: Proposer
    cost: StepCost | None
    missed: dict[Sequence, float] = field(default_factory=dict)
    """The tokens that the proposer would have gained lately, if it had caught up on a request's text."""
    askers: list[Sequence] = field(default_factory=list)
    """The requests for which it may still run in this step."""
    passes: int = 0
    """Its passes in this step."""
    seconds: float = 0.0
    """The time of those passes."""


class ModelBudget:
    """Runs the proposers where that pays. Unless they are `timed`, each runs a fixed number of times in a step."""

    def __init__(self, proposers: Iterable[Proposer], *, timed: bool) -> None:
        self.passes = 0
        head_last = sorted(proposers, key=lambda proposer: proposer.source == _HEAD)
        self._models = [_Model(each, each.measure_cost() if timed else None) for each in head_last]

    @property
    def costs(self) -> list[StepCost]:
        return [model.cost for model in self._models if model.cost]

    @property
    def seconds_by_source(self) -> dict[int, float]:
        """The time of each proposer's passes in the last `run`."""
        return {model.proposer.source: model.seconds for model in self._models if model.passes}

    def run(self, sessions: dict[Sequence, DraftSession], max_nodes: int, prices: Prices) -> None:
        """Gives the sessions the proposers' guesses for one step."""
        for model in self._models:
            model.askers, model.passes, model.seconds = list(filter(model.proposer.applies, sessions)), 0, 0.0
        while any(self._run_pass(model, sessions, max_nodes, prices) for model in self._models):
            self.passes += 1

    def close(self, sequence: Sequence) -> None:
        for model in self._models:
            model.missed.pop(sequence, None)
            model.proposer.close(sequence)

    def _run_pass(self, model: _Model, sessions: dict[Sequence, DraftSession], max_nodes: int, prices: Prices) -> bool:
        proposer, cost = model.proposer, model.cost
        if not model.askers or model.passes == (MAX_PATH if cost else proposer.fixed_passes):
            return False
        asked, rows = self._choose(model, sessions, max_nodes, prices)
        if not asked:
            return False
        started = time.perf_counter()
        logits = iter(proposer.logits(asked))
        if cost:
            cost.observe(rows, 0, time.perf_counter() - started)
        for sequence, paths in asked.items():
            for path in paths:
                values, ids = next(logits)
                sessions[sequence].guess(proposer.source, path, values.data, None if ids is None else ids.data)
            if model.missed.get(sequence, 0) > _MOST_SAVED:
                model.missed[sequence] = _MOST_SAVED
        model.askers, model.passes = list(asked), model.passes + 1
        model.seconds += time.perf_counter() - started
        return True

    def _choose(
        self, model: _Model, sessions: dict[Sequence, DraftSession], max_nodes: int, prices: Prices
    ) -> tuple[dict[Sequence, list[Path]], int]:
        """Returns the nodes of the next pass and its number of rows, or no nodes if it would not pay."""
        proposer, cost, count = model.proposer, model.cost, len(model.askers)
        pass_price = row_price = 0.0
        if cost:
            least_s = cost.rows_s(count)
            row_s = (cost.rows_s(count * MAX_NODES) - least_s) / (count * (MAX_NODES - 1))
            pass_price, row_price = prices.second * least_s / count, prices.second * (row_s + _RANKING_S)
        asked: dict[Sequence, list[Path]] = {}
        rows, nodes, gain = 0, 0, 0.0
        for sequence in model.askers:
            depth = min(MAX_PATH, sequence.request.max_tokens - sequence.output_length - 1)
            own_gain, paths = sessions[sequence].worth_asking(
                proposer.source, proposer.shape, max_nodes, depth, MAX_NODES, prices.node, pass_price, row_price
            )
            own_rows = proposer.rows(sequence, paths) if paths else 0
            if not 0 < own_rows <= PROPOSER_ROWS - rows:
                continue
            if cost and not model.passes:
                reading = prices.second * (cost.rows_s(own_rows) - cost.rows_s(len(paths)))
                if not _catches_up(model.missed, sequence, own_gain - pass_price, reading):
                    continue
            asked[sequence], rows, nodes, gain = paths, rows + own_rows, nodes + len(paths), gain + own_gain
        if asked and cost and gain < prices.second * cost.rows_s(rows if model.passes else nodes):
            return {}, 0
        return asked, rows


def _catches_up(missed: dict[Sequence, float], sequence: Sequence, net_gain: float, reading: float) -> bool:
    """Whether the gains of a few steps would cover the price of `reading` what a proposer has not read of the text."""
    before = missed.get(sequence, 0.0)
    missed[sequence] = before + net_gain if net_gain > 0 else before / 2
    return net_gain > 0 and reading <= _PAYBACK_STEPS * missed[sequence]
