"""Resuming a choice on another backend when its own is lost."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Literal

import structlog
from aiohttp import ClientSession
from msgspec.structs import replace

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.base import Backend, BackendLostError
from draftmesh.services.gateway.backends.pool import Placement, Pool
from draftmesh.shared.wire import GenerateRequest, Step

Outcome = Literal["resumed", "no_backend", "over_budget"]

MAX_LOSSES = 2
"""The most backends that one request may lose, over all its choices."""
_TOKENS_PER_ANSWER = 0.2
_CAPACITY_WAIT_S = 10.0
_CAPACITY_POLL_S = 0.5

log = structlog.get_logger()


class RetryBudget:
    """Token bucket for retries. Each new choice adds a fraction of a token, so retries cannot multiply the load."""

    def __init__(self, burst: int) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self._burst = burst
        self._tokens = float(burst)

    def deposit(self) -> None:
        self._tokens = min(self._burst, self._tokens + _TOKENS_PER_ANSWER)

    def withdraw(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Failover:
    """Serves the choices of one request."""

    def __init__(self, pool: Pool, client: ClientSession, budget: RetryBudget) -> None:
        self._pool = pool
        self._client = client
        self._budget = budget
        self._lost: set[Backend] = set()

    async def steps(self, request: GenerateRequest, placement: Placement) -> AsyncGenerator[Step | None, None]:
        """Yields None once a backend has admitted the choice, and then its steps, as if all came from that backend."""
        self._budget.deposit()
        output_ids: list[int] = []
        lost: Backend | None = None
        losses, capacity_deadline_s, is_admitted = 0, 0.0, False
        while True:
            is_retrying = lost is not None
            try:
                async with self._pool.generate(self._client, request, placement, lost) as steps:
                    if is_retrying:
                        is_retrying = False
                        self._count("resumed", lost, output_ids)
                    if not is_admitted:
                        is_admitted = True
                        yield None
                    async for step in steps:
                        output_ids += step.tokens
                        if request.output_ids:
                            step.cached_tokens = 0  # Usage reports the cache hits of the first backend.
                        yield step
                    return
            except BackendLostError as loss:
                if is_retrying and loss.backend is lost:  # The lost backend is the only one, and is still exiting.
                    self._count("no_backend", lost, output_ids)
                    raise loss.final("no other could take over", status=503) from None
                lost, losses = loss.backend, losses + 1
                self._lost.add(lost)
                # Two backends lost at the same token point to the request itself as the cause.
                suspect = losses > 1 and output_ids == request.output_ids
                if suspect or max(losses, len(self._lost)) > MAX_LOSSES or not self._budget.withdraw():
                    self._count("over_budget", lost, output_ids)
                    raise loss.final("no retries are left", status=500, code="retries_exhausted") from None
                if output_ids:
                    request = replace(request, output_ids=output_ids.copy(), prompt_logprobs=False)
                capacity_deadline_s = time.monotonic() + _CAPACITY_WAIT_S
            except DraftmeshError as refusal:
                if not lost or not is_retrying:
                    raise
                if refusal.status == 429 and time.monotonic() < capacity_deadline_s:
                    await asyncio.sleep(_CAPACITY_POLL_S)
                    continue
                self._count("no_backend", lost, output_ids)
                raise BackendLostError(lost).final("no other could take over", status=503) from None

    def _count(self, outcome: Outcome, lost: Backend | None, output_ids: list[int]) -> None:
        self._budget.outcomes[outcome] += 1
        log.warning("failover", outcome=outcome, lost=str(lost), output_tokens=len(output_ids))
