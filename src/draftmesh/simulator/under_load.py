"""A log replayed as a worker would run it: in batches, with the worker's own cost model, on a simulated clock."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from draftmesh.cython_ext.draft.drafter import Drafter, DraftSession
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.services.worker.draft.speculator import break_even, choose_node_counts
from draftmesh.services.worker.draft.step_cost import ROW_COUNTS, StepCost, measure_step_cost
from draftmesh.services.worker.runners.base import Runner
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.settings import DraftSettings
from draftmesh.simulator.overlap import Timeline, timelines
from draftmesh.simulator.replay import Request, matching_path
from draftmesh.simulator.request_log import Served

_MEASURING_S, _LEAST_MEASUREMENTS, _MOST_MEASUREMENTS = 10.0, 3, 30


@dataclass(frozen=True, kw_only=True)
class Load:
    concurrency: int
    """The requests in flight. If they are taken from the log, the size of a token's batch, on average."""
    tokens_per_step: float
    decode_speedup: float | None
    """One client's decode speed with drafts over its speed without, as in `bench`. None if costs were assumed."""
    served_tokens_per_step: float | None = None
    """What the server reached, if the concurrency is taken from its log."""


@dataclass
class _Running:
    session: DraftSession
    output: "array[int]"
    prompt_tokens: int
    done: int = 0
    first_token_s: float = 0.0


def assumed_cost(free_rows: int) -> StepCost:
    """Assumes that a step costs about the same up to `free_rows` rows, and grows in proportion beyond that."""
    return StepCost({1: 1.0, free_rows + 1: 1.25, 2 * free_rows + 1: 2.25}, 0.0)


def typical_cost(model: Runner) -> StepCost:
    """Returns the median of several measurements, since the simulator cannot correct its costs as a worker does."""
    deadline_s, costs = time.monotonic() + _MEASURING_S, list[StepCost]()
    while len(costs) < _LEAST_MEASUREMENTS or (time.monotonic() < deadline_s and len(costs) < _MOST_MEASUREMENTS):
        costs.append(measure_step_cost(model, model.default_batch.tokens))
    curve = {rows: median(cost.rows_s(rows) for cost in costs) for rows in ROW_COUNTS}
    return StepCost(curve, median(cost.pair_s for cost in costs))


def replay_under_load(
    requests: Sequence[Request],
    corpora: Sequence[Corpus],
    settings: DraftSettings,
    concurrency: int | Sequence[Served | None],
    cost: StepCost,
    *,
    max_rows: int,
    is_measured: bool,
) -> Load:
    """`concurrency` is the number of requests to keep in flight, or else how the log says that each was served."""
    tokens, served = sum(len(each.output_ids) for each in requests), None
    if isinstance(concurrency, int):
        workers, most_running, mean = [Timeline(list(requests), [0] * len(requests))], concurrency, concurrency
    else:
        workers, most_running = timelines(requests, concurrency), max_rows
        mean = round(sum(worker.tokens_times_batch for worker in workers) / tokens)
        if rows := list(filter(None, concurrency)):
            served = sum(row.output_tokens for row in rows) / sum(row.steps for row in rows)

    def run(max_nodes: int) -> _Simulation:
        simulation = _Simulation(corpora, cost, max_nodes, max_rows, most_running, is_measured)
        for worker in workers:
            simulation.run(worker, new_drafter(settings))
        return simulation

    drafted = run(settings.draft_tokens)
    speedup = drafted.speed / run(0).speed if is_measured and drafted.speed else None
    return Load(
        concurrency=mean, tokens_per_step=tokens / drafted.steps, decode_speedup=speedup, served_tokens_per_step=served
    )


@dataclass
class _Simulation:
    corpora: Sequence[Corpus]
    cost: StepCost
    max_nodes: int
    max_rows: int
    most_running: int
    is_measured: bool
    steps: int = 0
    _now_s: float = 0.0
    _decode_s: float = 0.0
    _decoded: int = 0

    @property
    def speed(self) -> float:
        """One client's tokens per second after its first step."""
        return self._decoded / self._decode_s if self._decoded else 0.0

    def run(self, timeline: Timeline, drafter: Drafter) -> None:
        waiting, generated = deque(zip(timeline.requests, timeline.tokens_before, strict=True)), 0
        running: list[_Running] = []
        while waiting or running:
            while waiting and len(running) < self.most_running and (not running or waiting[0][1] <= generated):
                (prompt, output), _ = waiting.popleft()
                if output:
                    session = drafter.open(array("i", prompt), corpora=self.corpora)
                    running.append(_Running(session, array("i", output), len(prompt)))
                    self._now_s += self.cost.rows_s(max(1, len(prompt)))
            if running:
                generated += self._step(running)
                running = [each for each in running if each.done < len(each.output)]

    def _step(self, running: list[_Running]) -> int:
        """Returns the number of tokens that the step generated."""
        cost, tokens = self.cost, 0
        started_s, contexts = time.perf_counter(), [each.prompt_tokens + each.done for each in running]
        least, _ = break_even(cost, contexts)
        drafts = [each.session.propose(self.max_nodes, min_score=least) for each in running]
        counts = choose_node_counts(
            [each.scores for each in drafts], contexts, cost, 0, max(0, self.max_rows - len(running))
        )
        self._now_s += cost.decode_s(contexts, counts) + (time.perf_counter() - started_s) * self.is_measured
        for each, draft, count in zip(running, drafts, counts, strict=True):
            upcoming = each.output[each.done : each.done + count + 1]
            kept = upcoming[: sum(node < count for node in matching_path(draft, upcoming)) + 1]
            each.session.extend(kept)
            if each.done:
                self._decoded += len(kept)
            else:
                each.first_token_s = self._now_s
            each.done += len(kept)
            tokens += len(kept)
            if each.done == len(each.output):
                self._decode_s += self._now_s - each.first_token_s
                each.session.close()
        self.steps += len(running)
        return tokens
