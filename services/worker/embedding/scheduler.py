"""Filling passes from many requests.

`TimeShares` keeps work that yields out of most passes. The other lanes get equal shares of a pass. Within a lane, the
best priority goes first, and its requests get equal shares.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.runner import EmbeddingRunner, Piece
from draftmesh.services.worker.engine.time_shares import Lane, TimeShares

Member = TypeVar("Member", bound=Hashable)

_TURN_TOKENS = 64
_PRIORITY_TURNS = 16  # One in this many passes takes a lane's priorities in turn, so that none starves.
_HORIZON_PASSES = 4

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

    def first(self, resting: Container[Member] = ()) -> Member:
        while (member := next(iter(self._credits))) in resting or self._credits[member] <= 0:
            self._credits[member] += _TURN_TOKENS * (member not in resting)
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
        self._shares = TimeShares()
        self._largest_pass = 0
        self._lanes: _RoundRobin[Lane] = _RoundRobin()
        self._jobs: dict[Lane, dict[int, _RoundRobin[Job]]] = {}
        """Each lane's jobs, by their priority."""
        self.counts = PassCounts()
        self.running = 0
        """The number of jobs in the pass that is being computed."""

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def has_only_background(self) -> bool:
        return all(lane.tier > 0 for lane in self._jobs)

    def add(self, job: Job) -> None:
        self._lanes.add(lane := _lane_of(job))
        self._jobs.setdefault(lane, {}).setdefault(job.priority, _RoundRobin()).add(job)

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

    def _fill(self) -> tuple[list[Job], list[tuple[Job, int]]]:
        """Returns the jobs in the pass, in their order, and the input that each of its results belongs to."""
        jobs: list[Job] = []
        outputs: list[tuple[Job, int]] = []
        resting, tokens = self._shares.resting(self._jobs, light=self._jobs), Counter[Lane]()
        while not self._jobs.keys() <= resting and (piece := self._runner.add(self._next_job(resting))):
            jobs.append(job := piece.job)
            tokens[_lane_of(job)] += piece.tokens
            self._charge(piece)
            if piece.is_last:
                outputs.append((job, job.taken))
                job.taken += 1
            if job.taken == len(job):
                self._dequeue(job)
        self._largest_pass = max(self._largest_pass, tokens.total())
        self._shares.charge(tokens.total(), tokens, _HORIZON_PASSES * self._largest_pass)
        return list(dict.fromkeys(jobs)), outputs

    def _next_job(self, resting: Container[Lane]) -> Job:
        by_priority = self._jobs[self._lanes.first(resting)]
        turn, phase = divmod(self.counts.passes + 1, _PRIORITY_TURNS)
        return by_priority[min(by_priority) if phase else sorted(by_priority)[turn % len(by_priority)]].first()

    def _charge(self, piece: Piece) -> None:
        self._lanes.charge(lane := _lane_of(piece.job), piece.tokens)
        self._jobs[lane][piece.job.priority].charge(piece.job, piece.tokens)
        self.counts.rows += piece.tokens

    def _dequeue(self, job: Job) -> None:
        by_priority = self._jobs.get(lane := _lane_of(job), {})
        if (jobs := by_priority.get(job.priority)) is None or job not in jobs:
            return
        jobs.remove(job)
        if not jobs:
            del by_priority[job.priority]
        if not by_priority:
            del self._jobs[lane]
            self._lanes.remove(lane)


def _lane_of(job: Job) -> Lane:
    return Lane.of(job.tenant, job.priority)
