"""Dividing the memory budget among models. A share is fixed at the start, so that a model's context never changes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from draftmesh.services.worker.footprint import Footprint, MemoryPlan
from draftmesh.shared.memory import MemoryBudget

_STEPS = 4096


@dataclass(frozen=True)
class Claim:
    """A model's demand on the budget. Each of its workers has its own weights and cache."""

    footprint: Footprint
    workers: int

    @property
    def fixed_bytes(self) -> int:
        return self.workers * self.footprint.fixed_bytes

    def plan(self, budget: MemoryBudget, share_bytes: int, name: str = "The model") -> MemoryPlan:
        """Returns each worker's plan, which exceeds the share if that is too small for a useful context."""
        own = replace(budget, target_bytes=share_bytes // self.workers, limit_bytes=budget.limit_bytes // self.workers)
        return self.footprint.plan(own, name if self.workers == 1 else f"Each of the {self.workers} workers of {name}")


def shares_together(claims: Sequence[Claim], budget: MemoryBudget) -> list[int]:
    """Returns the largest shares with which all the models can be loaded at once, or else their `share_alone`.

    Caches are in proportion to the models' sizes. What one model cannot use goes to the others.
    """
    if len(claims) < 2:
        return [budget.target_bytes] * len(claims)
    most = max(1.0, budget.target_bytes / min(claim.fixed_bytes for claim in claims))

    def shares(step: int) -> list[int]:
        return [int(claim.fixed_bytes * most ** (step / _STEPS)) for claim in claims]

    def is_too_much(step: int) -> bool:
        plans = (claim.plan(budget, share) for claim, share in zip(claims, shares(step), strict=True))
        return sum(c.workers * plan.total_bytes for c, plan in zip(claims, plans, strict=True)) > budget.target_bytes

    fitting = bisect_left(range(_STEPS + 1), True, key=is_too_much)
    return shares(fitting - 1) if fitting else [share_alone(claim, budget) for claim in claims]


def share_alone(claim: Claim, budget: MemoryBudget) -> int:
    """Returns a share for a model whose neighbours are unknown, or take turns with it.

    Its cache takes at most a third of what its weights leave, and less if the model is small. That keeps room for
    the usual three: a model for chat, one for completion and one for embeddings.
    """
    spare_bytes = max(0, budget.target_bytes - claim.fixed_bytes)
    return claim.fixed_bytes + min(spare_bytes // 3, max(claim.fixed_bytes * 3 // 2, budget.target_bytes // 8))
