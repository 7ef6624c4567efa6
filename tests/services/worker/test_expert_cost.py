"""Pricing a mixture-of-experts model's nodes."""

import pytest
import torch
import transformers

from draftmesh.services.worker.draft.expert_cost import ExpertCost
from draftmesh.services.worker.draft.speculator import choose_node_counts
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.wire import GenerateRequest
from tests.harness.families import family_model
from tests.harness.models import load

TOKENS = [5, 17, 5, 40, 61, 33]


def run(runner, tokens):
    batch = Batch(1)
    batch.add([0], 0, tokens, outputs=1)
    runner.run(batch)
    return batch


def sequence_in(scope):
    request = GenerateRequest(prompt_ids=[1], max_tokens=8, scope=scope)
    return Sequence(request, Sampler(request), lambda _: None)


def test_a_pass_reports_the_experts_that_transformers_chooses(tiny_model):
    folder = family_model(tiny_model, "qwen3_moe")
    runner, reference = load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    run(runner, TOKENS)
    routers = reference(torch.tensor([TOKENS]), output_router_logits=True).router_logits[:-1]
    active = reference.config.num_experts_per_tok
    expected = torch.cat([each >= each.topk(active).values[:, -1:] for each in routers], 1)
    assert list(runner.chosen_experts(len(TOKENS))) == expected.flatten().tolist()
    assert 0 < runner.expert_share < 1
    assert load(tiny_model()).expert_share == 0


def test_a_scope_learns_what_its_tokens_will_read(tiny_model):
    runner = load(family_model(tiny_model, "qwen3_moe"))
    cost, ours, theirs = ExpertCost(runner, StepCost({1: 1.0, 16: 4.0}, 0)), sequence_in("a"), sequence_in("b")
    for _ in range(4):
        cost.learn([ours], run(runner, [5, 5, 5]))
    assert cost.last_surcharge_s < 0
    assert cost.surcharges_s([(ours, 5)] * 3)[2] == pytest.approx(cost.last_surcharge_s, rel=0.4)
    assert cost.surcharges_s([(theirs, 5)] * 3) == cost.surcharges_s([(theirs, 6)] * 3)
    assert cost.surcharges_s([(theirs, 5)] * 3)[2] > cost.last_surcharge_s / 2


def test_a_node_is_verified_or_not_by_the_experts_that_it_adds():
    def nodes(*surcharges):
        return choose_node_counts([[0.35, 0.2]], [0], StepCost({1: 10, 4: 19}, 0), 0, 9, 0, lambda _: list(surcharges))

    assert (nodes(), nodes(0, 2, 2), nodes(0, 0, -2)) == ([1], [0], [2])
