import itertools
import random
import statistics

import numpy as np
import pytest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.services.worker.draft.speculator import Speculator, choose_node_counts
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.runners.output import HostLogits
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.wire import GenerateRequest, Step
from tests.cython_ext.drafting_reference import ids

CHANCES = [0.6, 0.4, 0.3, 0.2, 0.1, 0.1, 0.05, 0.02]


def cpu_like():
    return StepCost({1: 10.0, 4: 10.5, 8: 14.0, 16: 28.0}, pair_s=1e-4)


def test_drafts_grow_where_rows_are_free_and_shrink_under_load():
    assert choose_node_counts([CHANCES], [100], StepCost({1: 5.0, 256: 5.5}, pair_s=0), 0, 999) == [8]
    assert choose_node_counts([CHANCES], [100], cpu_like(), 0, 999) == [4]
    assert choose_node_counts([CHANCES], [100], cpu_like(), 0, 2) == [2]
    assert choose_node_counts([CHANCES] * 32, [100] * 32, cpu_like(), 0, 999) == [0] * 32


def test_one_easy_request_does_not_take_every_row():
    easy = [0.99] * 32
    assert choose_node_counts([easy], [100], cpu_like(), 0, 999)[0] >= 7
    assert choose_node_counts([easy, [], [], []], [100] * 4, cpu_like(), 0, 999) == [3, 0, 0, 0]


@pytest.mark.parametrize(("requests", "recycled"), [(1, True), (32, False)])
def test_logits_are_recycled_only_while_a_guess_from_them_could_pay(requests, recycled):
    drafter, request = Drafter(), GenerateRequest(prompt_ids=[1], max_tokens=8)
    speculator = Speculator(drafter, 8, cpu_like())
    sequences = [Sequence(request, Sampler(request), lambda _: None, None) for _ in range(requests)]
    speculator.draft(sequences, 0, 999)
    speculator.accept(
        sequences[0], Tree(), HostLogits(30 * np.eye(1, 100, 7, np.float32)), Step(tokens=[], sources=[]), 0
    )
    assert (7 in drafter.open(ids([1])).propose(8).tokens) == recycled


def test_no_other_choice_of_nodes_is_faster():
    rng, cost = random.Random(0), cpu_like()
    for _ in range(50):
        chances = [sorted((rng.random() ** 2 for _ in range(5)), reverse=True) for _ in range(3)]

        def rate(counts, chances=chances):
            tokens = statistics.geometric_mean(1 + sum(own[:count]) for own, count in zip(chances, counts, strict=True))
            return tokens / (cost.rows_s(3 + sum(counts)) + cost.reading_s(1500) + sum(counts) * 500 * cost.pair_s)

        best = max(map(rate, itertools.product(range(6), repeat=3)))
        assert rate(choose_node_counts(chances, [500] * 3, cost, 0, 999)) == pytest.approx(best)


def test_costs_follow_the_steps_that_are_observed():
    rng, cost, truth = random.Random(0), cpu_like(), {1: 20.0, 4: 30.0, 8: 50.0}
    for _ in range(3000):
        rows = rng.choice(list(truth))
        cost.observe(rows, 0, truth[rows] * rng.uniform(0.9, 1.1))
    assert {rows: cost.rows_s(rows) for rows in truth} == pytest.approx(truth, rel=0.05)
    before = cost.rows_s(4)
    cost.observe(4, 0, 5000.0)  # One stall, as when the process was frozen.
    assert cost.rows_s(4) < 1.03 * before
