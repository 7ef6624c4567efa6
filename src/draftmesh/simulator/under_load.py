"""A log replayed as a worker would run it: in batches, with the worker's own cost model, on a simulated clock."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from draftmesh.cython_ext.draft.drafter import DraftSession
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.services.worker.draft.speculator import break_even, choose_node_counts
from draftmesh.services.worker.draft.step_cost import ROW_COUNTS, StepCost, measure_step_cost
from draftmesh.services.worker.runners.base import Runner
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.settings import DraftSettings
from draftmesh.simulator.replay import Request, matching_path

_MEASURING_S, _LEAST_MEASUREMENTS, _MOST_MEASUREMENTS = 10.0, 3, 30


@dataclass(frozen=True, kw_only=True)
class Load:
    concurrency: int
    tokens_per_step: float
    decode_speedup: float | None
    """One client's decode speed with drafts over its speed without, as in `bench`. None if costs were assumed."""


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
    concurrency: int,
    cost: StepCost,
    *,
    max_rows: int,
    is_measured: bool,
) -> Load:
    def run(max_nodes: int) -> tuple[float, float]:
        """Returns the tokens per step, and one client's tokens per second after its first step."""
        drafter, waiting = new_drafter(settings), deque(requests)
        running: list[_Running] = []
        now_s = decode_s = 0.0
        steps = decoded = 0
        while waiting or running:
            while waiting and len(running) < concurrency:
                prompt, output = waiting.popleft()
                if output:
                    session = drafter.open(array("i", prompt), corpora=corpora)
                    running.append(_Running(session, array("i", output), len(prompt)))
                    now_s += cost.rows_s(max(1, len(prompt)))
            if not running:
                break
            started_s, contexts = time.perf_counter(), [each.prompt_tokens + each.done for each in running]
            least, _ = break_even(cost, contexts)
            drafts = [each.session.propose(max_nodes, min_score=least) for each in running]
            counts = choose_node_counts(
                [each.scores for each in drafts], contexts, cost, 0, max(0, max_rows - len(running))
            )
            now_s += cost.decode_s(contexts, counts)
            now_s += (time.perf_counter() - started_s) * is_measured
            for each, draft, count in zip(running, drafts, counts, strict=True):
                upcoming = each.output[each.done : each.done + count + 1]
                kept = upcoming[: sum(node < count for node in matching_path(draft, upcoming)) + 1]
                each.session.extend(kept)
                if each.done:
                    decoded += len(kept)
                else:
                    each.first_token_s = now_s
                each.done += len(kept)
                if each.done == len(each.output):
                    decode_s += now_s - each.first_token_s
                    each.session.close()
            steps += len(running)
            running = [each for each in running if each.done < len(each.output)]
        return sum(len(each.output_ids) for each in requests) / steps, decoded / decode_s if decoded else 0.0

    tokens_per_step, speed = run(settings.draft_tokens)
    speedup = speed / run(0)[1] if is_measured and speed else None
    return Load(concurrency=concurrency, tokens_per_step=tokens_per_step, decode_speedup=speedup)
