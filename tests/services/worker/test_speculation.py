import itertools
import random
import statistics

import numpy as np
import pytest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.worker.draft.proposers import Logits, Proposer, Shape
from draftmesh.services.worker.draft.replay import Recording, replay
from draftmesh.services.worker.draft.speculator import Speculator, choose_node_counts
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.runners.output import HostLogits
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.wire import GenerateRequest, Sampling, Step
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


def drafted(speculator, running, sequence):
    return speculator.draft(running, 0, 999)[running.index(sequence)].tokens


@pytest.mark.parametrize("others", [10, 20])
def test_running_requests_draft_from_each_other_only_within_a_scope(others):
    def started(scope, prompt, output=()):
        request = GenerateRequest(prompt_ids=prompt, output_ids=list(output), max_tokens=50, scope=scope)
        return Sequence(request, Sampler(request), lambda _: None)

    speculator = Speculator(Drafter(), 8, None)
    crowd = [started("a", [200 + number]) for number in range(others)]
    speculator.draft(crowd, 0, 999)
    ahead, behind, stranger = started("a", [1, 2], range(70, 80)), started("a", [1, 2]), started("b", [1, 2])
    running = [*crowd, ahead, behind, stranger]
    assert {70, 71, 72} <= set(drafted(speculator, running, behind))
    assert set(drafted(speculator, running, stranger)) <= {1, 2}
    speculator.close(running.pop(running.index(ahead)))
    speculator.flush()
    assert set(drafted(speculator, running, behind)) <= {1, 2}


class Oracle(Proposer):
    """Knows the next three tokens from the hidden state of the last row, which holds them."""

    source, shape, reads_prompts = SOURCES.index("head"), Shape.LEVELS, False

    def note(self, sequence, position, output, rows):
        self.coming = output.hidden(rows[-1:])[0].astype(np.int32)

    def logits(self, asked):
        [paths] = asked.values()
        return [Logits(np.zeros(1, np.float32), self.coming[len(path)][None]) for path in paths]


def test_a_replay_gives_proposers_the_right_rows_and_fills_the_history():
    tokens, drafter = list(range(100, 141)), Drafter()
    recording = Recording(tokens, {-1: np.array([range(token + 1, token + 4) for token in tokens])})
    request = GenerateRequest(prompt_ids=[1, 2], max_tokens=1, sampling=Sampling(temperature=0))
    steps = replay(Speculator(drafter, 5, None, [Oracle()]), request, recording)
    assert [step.tokens for step in steps] == [[100], *(tokens[first : first + 4] for first in range(1, 41, 4))]
    assert len(replay(Speculator(drafter, 5, None), request, recording)) == 7


def test_a_machine_that_was_busy_at_the_start_does_not_make_drafts_look_dear():
    cost = StepCost({1: 20.0, 2: 26.0, 8: 60.0}, pair_s=0)
    for _ in range(500):
        cost.observe(1, 0, 10.0)
    assert (cost.rows_s(1), cost.rows_s(2)) == pytest.approx((10, 13))
