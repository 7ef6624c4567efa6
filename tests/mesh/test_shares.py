"""Dividing the budget among models of the sizes that people run."""

import pytest

from draftmesh.mesh.shares import Claim, share_alone, shares_together
from draftmesh.services.worker.footprint import Footprint
from draftmesh.services.worker.runners.cache_plan import CacheShape
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.memory import GIB, MemoryBudget


def claim(weights_gb, token_kb=0, limit=0, workers=1):
    cache = CacheShape(token_kb << 10, limit) if limit else None
    sizes = {"weight_bytes": int(weights_gb * GIB), "overhead_bytes": GIB // 4}
    return Claim(Footprint(settings=EngineSettings(), cache=cache, **sizes), workers)


CHAT, COMPLETION, EMBEDDING, LARGE = claim(4.6, 128, 131072), claim(1, 28, 32768), claim(0.1), claim(18.4, 256, 40960)


def budget_of(size_gb):
    return MemoryBudget(target_bytes=size_gb * GIB, limit_bytes=size_gb * GIB, source="--memory-gb")


def plans(claims, shares, budget):
    found = [each.plan(budget, share) for each, share in zip(claims, shares, strict=True)]
    return found, sum(each.workers * plan.total_bytes for each, plan in zip(claims, found, strict=True)) / GIB


@pytest.mark.parametrize(("size_gb", "chat_context"), [(8, 8192), (12, 32768), (24, 100_000), (64, 131072)])
def test_named_models_fit_together_and_use_the_budget(size_gb, chat_context):
    claims, budget = [CHAT, COMPLETION, EMBEDDING], budget_of(size_gb)
    (chat, completion, _), total_gb = plans(claims, shares_together(claims, budget), budget)
    assert total_gb <= size_gb
    assert chat.context >= chat_context
    assert completion.context >= 8192


def test_each_worker_counts():
    claims, budget = [claim(1, 28, 32768, workers=3), CHAT], budget_of(16)
    assert 15.9 < plans(claims, shares_together(claims, budget), budget)[1] <= 16


@pytest.mark.parametrize("size_gb", [12, 24, 96])
def test_models_that_know_nothing_of_each_other_fit_together_too(size_gb):
    claims, budget = [CHAT, COMPLETION, EMBEDDING], budget_of(size_gb)
    (chat, *_), total_gb = plans(claims, [share_alone(each, budget) for each in claims], budget)
    assert total_gb <= size_gb
    assert chat.context >= 16384


def test_a_model_that_must_take_turns_leaves_the_others_together():
    claims, budget = [CHAT, COMPLETION, EMBEDDING, LARGE], budget_of(24)
    shares = shares_together(claims, budget)
    assert plans(claims[:3], shares[:3], budget)[1] <= 24
    assert plans(claims[3:], shares[3:], budget)[0][0].context >= 8192
