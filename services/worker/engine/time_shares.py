"""Sharing a worker's time among tenants, and among each tenant's tiers of priority.

A lane is the work of one tenant in one tier. Each lane earns its share of every step's time as credit, and pays for its
part of the step. Lanes in debt sit out steps. That is deficit round robin, except that a step serves many lanes at
once. Batching thus leaves every lane better off than its share, and then none sits out.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

from draftmesh.shared.priority import LOWEST_PRIORITY, YIELDING_WEIGHT

_LEAST_CREDIT = 1e-9


class Lane(NamedTuple):
    """Priorities within a tier share steps. A lane for each number would end batching for clients that use many."""

    tenant: str
    tier: int
    """-1 for negative priorities, 0 for the default, 1 for background work, and 2 for the lowest priority."""

    @classmethod
    def of(cls, tenant: str, priority: int) -> "Lane":
        return cls(tenant, 2 if priority == LOWEST_PRIORITY else max(-1, min(priority, 1)))


class TimeShares:
    """Call `resting` before each step, and `charge` after it. Costs may have any one unit."""

    def __init__(self) -> None:
        self.levels: dict[Lane, int] = {}
        """For each lane that has work: 0, plus 1 if its tenant has a better tier, plus 1 if that is background too."""
        self._shares: dict[Lane, float] = {}
        self._credits: dict[Lane, float] = {}
        self._last_step = 0.0

    def resting(self, lanes: Collection[Lane], light: Container[Lane]) -> set[Lane]:
        """Takes the lanes that have work, and returns those that sit out the next step, which are never all.

        A lane in debt yields to any lane of a better level, and to those of its own level that have credit. A `light`
        lane adds too little to a step to yield to its equals.
        """
        if len(lanes) != len(self.levels) or not all(lane in self.levels for lane in lanes):
            self._divide(lanes)
        if len(lanes) < 2:
            return set()
        best = min(self.levels.values())
        is_owed = any(self._credits[lane] > 0 for lane in lanes if self.levels[lane] == best)
        return {
            lane
            for lane in lanes
            if self._credits[lane] < 0 and (self.levels[lane] > best or (is_owed and lane not in light))
        }

    def charge(self, step: float, parts: Mapping[Lane, float], horizon: float) -> None:
        """Books a step's cost, and each lane's part of it. No lane's credit or debt grows beyond `horizon`."""
        self._last_step = step
        for lane, credit in list(self._credits.items()):
            credit = max(-horizon, min(horizon, credit + self._shares[lane] * step - parts.get(lane, 0)))
            if lane not in self.levels and credit >= 0:
                del self._credits[lane], self._shares[lane]
            else:
                # A lane that is alone owes only its last step, which is what a newcomer may have waited for.
                self._credits[lane] = -step if len(self.levels) == 1 and lane in self.levels else credit

    def _divide(self, lanes: Collection[Lane]) -> None:
        """A tenant's weight is 1, or less if it has only background work. Its lanes divide that weight."""
        tiers = defaultdict[str, list[int]](list)
        for lane in lanes:
            tiers[lane.tenant].append(lane.tier)
        levels, weights = {}, {}
        for lane in lanes:
            own = tiers[lane.tenant]
            levels[lane] = (min(own) > 0) + (lane.tier > min(own))
            weights[lane] = YIELDING_WEIGHT ** levels[lane] / (1 + YIELDING_WEIGHT * (len(own) - 1))
        # Background lanes keep their debts while they have no work, or a request at a time would never have to yield.
        for lane in self.levels:
            if lane not in levels and not (self.levels[lane] and self._credits[lane] < 0):
                del self._credits[lane], self._shares[lane]
        total = sum(weights.values())
        for lane, weight in weights.items():
            self._shares[lane] = weight / total
            if lane not in self._credits or (not levels[lane] and self.levels.get(lane) != 0):
                self._credits[lane] = max(_LEAST_CREDIT, self._shares[lane] * self._last_step)
        self.levels = levels
