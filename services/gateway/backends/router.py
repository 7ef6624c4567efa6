"""Weighing a cached prefix against load."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Literal

from draftmesh.services.gateway.backends.base import Backend

Reason = Literal["prefix", "spread", "load", "index_down", "round_robin", "only", "sibling", "retry"]

MARGIN_TOKENS = 64
"""Costs that differ by less tie. Otherwise the first backend to cache the chat preamble would get every prompt."""
MAX_LEAD = 8
"""The most requests by which a cached prompt lets a backend's load exceed another's."""


class Router:
    def __init__(self) -> None:
        self._turns = count(1)

    def in_turn(self, backends: Sequence[Backend]) -> Backend:
        """Picks by round-robin. Only ties advance the turn, so cache hits do not skew how new prefixes spread."""
        chosen = min(backends, key=lambda backend: backend.turn)
        if len(backends) > 1:
            chosen.turn = next(self._turns)
        return chosen

    def cheapest(
        self, backends: Sequence[Backend], prompt_tokens: int, cached: Mapping[str, int], priority: int = 0
    ) -> tuple[Backend, Reason]:
        """`cached` has the prompt's tokens that each pod holds. Costs are in tokens to prefill."""
        request_cost = max(MARGIN_TOKENS, prompt_tokens / MAX_LEAD)
        held = {backend: cached.get(backend.pod, 0) for backend in backends}
        costs = {backend: backend.load_for(priority) * request_cost - held[backend] for backend in backends}
        bound = min(costs.values()) + MARGIN_TOKENS
        chosen = self.in_turn([backend for backend, cost in costs.items() if cost < bound])
        if max(held.values()) - held[chosen] >= MARGIN_TOKENS:
            return chosen, "spread"
        return chosen, "prefix" if held[chosen] - min(held.values()) >= MARGIN_TOKENS else "load"
