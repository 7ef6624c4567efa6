"""Carrying an answer on at another back end when its own is lost, within budgets."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Literal

import structlog
from aiohttp import ClientSession
from msgspec.structs import replace

from draftmesh.services.gateway.backends.base import Backend, BackendLostError
from draftmesh.services.gateway.backends.pool import Placement, Pool
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.wire import GenerateRequest, Step

Outcome = Literal["resumed", "no_backend", "over_budget"]

MAX_LOSSES = 2
"""The most back ends that one request outlives, over all its choices."""
_EARNED_PER_ANSWER = 0.2
_ROOM_WAIT_S = 10.0
_ROOM_POLL_S = 0.5

log = structlog.get_logger()


class RetryBudget:
    """The moves left to the whole gateway. Each new answer earns a fraction of one, so retries cannot multiply load."""

    def __init__(self, burst: int) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self._burst = burst
        self._left = float(burst)

    def earn(self) -> None:
        self._left = min(self._burst, self._left + _EARNED_PER_ANSWER)

    def spend(self) -> bool:
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Failover:
    """Serves the choices of one request."""

    def __init__(self, pool: Pool, client: ClientSession, budget: RetryBudget) -> None:
        self._pool = pool
        self._client = client
        self._budget = budget
        self._lost: set[Backend] = set()

    async def steps(
        self, job: GenerateRequest, placement: Placement, admitted: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[Step, None]:
        """One choice's steps, as if from one back end. `admitted` is awaited once, before the first."""
        self._budget.earn()
        output_ids: list[int] = []
        lost: Backend | None = None
        losses, room_deadline_s, announced = 0, 0.0, False
        while True:
            seeking = lost is not None
            try:
                async with self._pool.generate(self._client, job, placement, lost) as steps:
                    if seeking:
                        seeking = False
                        self._count("resumed", lost, output_ids)
                    if not announced:
                        announced = True
                        await admitted()
                    async for step in steps:
                        output_ids += step.tokens
                        if job.output_ids:
                            step.cached_tokens = 0  # Usage tells of the prompt's first reading.
                        yield step
                    return
            except BackendLostError as loss:
                lost, losses = loss.backend, losses + 1
                self._lost.add(lost)
                # Two back ends lost at the same token point to the request itself as the cause.
                suspect = losses > 1 and output_ids == job.output_ids
                if suspect or max(losses, len(self._lost)) > MAX_LOSSES or not self._budget.spend():
                    self._count("over_budget", lost, output_ids)
                    raise loss.final("no retries are left", status=500, code="retries_exhausted") from None
                if output_ids:
                    job = replace(job, output_ids=output_ids.copy(), prompt_logprobs=False)
                room_deadline_s = time.monotonic() + _ROOM_WAIT_S
            except DraftmeshError as refusal:
                if not lost or not seeking:
                    raise
                if refusal.status == 429 and time.monotonic() < room_deadline_s:
                    await asyncio.sleep(_ROOM_POLL_S)
                    continue
                self._count("no_backend", lost, output_ids)
                raise BackendLostError(lost).final("no other could take over", status=503) from None

    def _count(self, outcome: Outcome, lost: Backend | None, output_ids: list[int]) -> None:
        self._budget.outcomes[outcome] += 1
        log.warning("failover", outcome=outcome, lost=str(lost), output_tokens=len(output_ids))
