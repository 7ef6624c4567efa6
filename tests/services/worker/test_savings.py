"""The estimate of saved time, against whole runs that are priced step by step with and without drafts."""

import random

import pytest

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.services.worker.draft.savings import StepSavings
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.shared.wire import UNDRAFTED, Step

PROMPT, CORPUS, HEAD = map(SOURCES.index, ("prompt", "corpus", "head"))
COST = StepCost({1: 1.0, 4: 1.3, 16: 4.0}, 1e-4)


def step_of(drafted, accepted):
    return Step(tokens=[0] * (accepted + 1), sources=[*drafted[:accepted], UNDRAFTED], drafted=drafted)


@pytest.mark.parametrize("batch", [1, 3, 40])
def test_the_sum_is_the_time_without_drafts_less_the_time_with_them(batch):
    rng, contexts = random.Random(batch), [100 * (number + 1) for number in range(batch)]
    drafted_s = plain_s = estimate_s = 0.0
    for _ in range(50):
        accepted = rng.randrange(3)
        nodes = [accepted + rng.randrange(5) for _ in contexts]
        drafted_s += COST.decode_s(contexts, nodes) + 0.01
        plain_s += (accepted + 1) * COST.decode_s(contexts)
        savings = StepSavings(COST, nodes, 0, drafting_requests=batch, drafting_s=0.01, proposers_s={})
        for context, count in zip(contexts, nodes, strict=True):
            estimate_s += sum(savings.of(step_of([PROMPT] * count, accepted), context).values())
    assert estimate_s == pytest.approx(plain_s - drafted_s)


def test_each_source_pays_for_its_own_nodes_and_passes():
    savings = StepSavings(COST, [3], 0, drafting_requests=1, drafting_s=0.25, proposers_s={HEAD: 0.2})
    saved_s = savings.of(step_of([PROMPT | PREDICTED, CORPUS, HEAD], 1), 0, learning_s=0.01)
    assert saved_s == pytest.approx({"prompt": 0.9, "corpus": -0.1, "head": -0.3, "lookup": -0.06})


def test_an_accepted_end_token_saves_no_step():
    savings = StepSavings(COST, [1], 0, drafting_requests=1, drafting_s=0, proposers_s={})
    step = Step(tokens=[0], sources=[PROMPT], drafted=[PROMPT], finish_reason="stop")
    assert savings.of(step, 0)["prompt"] == pytest.approx(-0.1)
