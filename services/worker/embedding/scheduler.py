"""Filling passes from many requests, so that each tenant, and within it each request, gets an equal share."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.runner import EmbeddingRunner, Piece

Member = TypeVar("Member", bound=Hashable)

_TURN_TOKENS = 64

log = structlog.get_logger()


class _RoundRobin(Generic[Member]):
    """Deficit round robin: a turn is worth `_TURN_TOKENS`, and a member that takes more sits out the next turns."""

    def __init__(self) -> None:
        self._credits: OrderedDict[Member, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._credits)

    def __contains__(self, member: Member) -> bool:
        return member in self._credits

    def add(self, member: Member) -> None:
        self._credits.setdefault(member, _TURN_TOKENS)

    def remove(self, member: Member) -> None:
        del self._credits[member]

    def first(self) -> Member:
        while self._credits[member := next(iter(self._credits))] <= 0:
            self._credits[member] += _TURN_TOKENS
            self._credits.move_to_end(member)
        return member

    def charge(self, member: Member, tokens: int) -> None:
        self._credits[member] -= tokens


@dataclass
class PassCounts:
    """Plain numbers that the scheduler's thread adds to and a scrape reads."""

    passes: int = 0
    failures: int = 0
    rows: int = 0
    inputs: int = 0
    forward_s: float = 0.0


class Scheduler:
    """Only one thread may call its methods. `on_end` gets each job that is complete or has failed."""

    def __init__(self, runner: EmbeddingRunner, on_end: Callable[[Job, DraftmeshError | None], None]) -> None:
        self._runner, self._on_end = runner, on_end
        self._tenants: _RoundRobin[str] = _RoundRobin()
        self._jobs: dict[str, _RoundRobin[Job]] = {}
        self.counts = PassCounts()
        self.running = 0
        """The number of jobs in the pass that is being computed."""

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, job: Job) -> None:
        self._tenants.add(job.tenant)
        self._jobs.setdefault(job.tenant, _RoundRobin()).add(job)

    def cancel(self, job: Job) -> None:
        """Drops a job's remaining inputs. This does nothing for a job that has ended."""
        self._dequeue(job)
        self._runner.release(job)

    def step(self) -> None:
        """Fills one pass and computes it."""
        jobs, outputs = self._fill()
        self.running, started_s = len(jobs), time.monotonic()
        for job in jobs:
            if job.queued_s is None:
                job.queued_s = started_s - job.arrived_s
        failures: dict[Job, str] = {}
        try:
            for (job, index), result in zip(outputs, self._runner.run(), strict=True):
                job.results[index] = result
                if not np.isfinite(result).all():
                    failures[job] = "The model's output is not finite; its weights may be damaged."
        except Exception:
            log.exception("a pass failed")
            self.counts.failures += 1
            failures = dict.fromkeys(jobs, "The worker failed in a forward pass.")
        self.running = 0
        self.counts.passes += 1
        self.counts.inputs += len(outputs)
        self.counts.forward_s += time.monotonic() - started_s
        for job in jobs:
            if job in failures or job.taken == len(job):
                self.cancel(job)
                self._on_end(job, DraftmeshError(failures[job], status=500) if job in failures else None)

    def _fill(self) -> tuple[set[Job], list[tuple[Job, int]]]:
        """Returns the jobs in the pass, and the input that each of its results belongs to."""
        jobs: set[Job] = set()
        outputs: list[tuple[Job, int]] = []
        while self._jobs and (piece := self._runner.add(self._jobs[self._tenants.first()].first())):
            jobs.add(job := piece.job)
            self._charge(piece)
            if piece.is_last:
                outputs.append((job, job.taken))
                job.taken += 1
            if job.taken == len(job):
                self._dequeue(job)
        return jobs, outputs

    def _charge(self, piece: Piece) -> None:
        self._tenants.charge(piece.job.tenant, piece.tokens)
        self._jobs[piece.job.tenant].charge(piece.job, piece.tokens)
        self.counts.rows += piece.tokens

    def _dequeue(self, job: Job) -> None:
        if (jobs := self._jobs.get(job.tenant)) is None or job not in jobs:
            return
        jobs.remove(job)
        if not jobs:
            del self._jobs[job.tenant]
            self._tenants.remove(job.tenant)
