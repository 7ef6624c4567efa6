"""The thread that writes cached prefixes to disk.

It holds no page, so a slow disk never takes room from a request. It copies a part, and then asks whether the prefix
cache still has it. A part leaves the cache before its memory is reused, so if it is still there, the copy is whole.
"""

import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.engine.disk.files import Chain, RecordBuffer, file_bytes
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.page_pool import Part
from draftmesh.services.worker.metrics import DiskCounts
from draftmesh.shared.prefix_folder import NotKeptError, mark_used

_MOST_WAITING_PARTS = 1 << 17
_WARNING_INTERVAL_S = 300.0

log = structlog.get_logger()


@dataclass(eq=False)
class Trail:
    """What one request leaves on disk. Only the writer extends its chain."""

    chain: Chain
    arrived_ns: int
    is_closed: bool = False
    """Whether nothing more is written. After a page that is missing, the later ones would be useless."""


@dataclass(frozen=True)
class Job:
    trail: Trail
    tokens: bytes
    """The tokens that the chain does not have yet."""
    parts: list[Part]


class Writer:
    def __init__(self, shelf: Shelf, is_cached: Callable[[Part], bool], counts: DiskCounts) -> None:
        self._shelf, self._is_cached, self._counts = shelf, is_cached, counts
        self._jobs: queue.SimpleQueue[Job | threading.Event | None] = queue.SimpleQueue()
        self._buffer = RecordBuffer()
        self._warned_s = -math.inf
        # The thread is a daemon, so that a disk that hangs cannot keep the worker from ending.
        threading.Thread(target=self._run, name="disk writer", daemon=True).start()

    def submit(self, job: Job) -> None:
        if self._counts.submitted_parts - self._counts.finished_parts > _MOST_WAITING_PARTS:
            job.trail.is_closed = True
        elif not job.trail.is_closed:
            self._counts.submitted_parts += len(job.parts)
            self._jobs.put(job)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether all that has been submitted was dealt with in time."""
        self._jobs.put(done := threading.Event())
        return done.wait(timeout_s)

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        try:
            self._shelf.folder.tidy(self._shelf.cap_bytes)
        except (OSError, DraftmeshError) as error:
            self._failed(error)
        while job := self._jobs.get():
            if isinstance(job, threading.Event):
                job.set()
                continue
            job.trail.chain.extend(job.tokens)
            for part in job.parts:
                if not job.trail.is_closed:
                    self._keep(job.trail, part)
                self._counts.finished_parts += 1

    def _keep(self, trail: Trail, part: Part) -> None:
        try:
            self._write(trail, part)
        except NotKeptError:
            self._counts.skipped_writes += 1
            trail.is_closed |= part.kind == "page"
        except (OSError, DraftmeshError) as error:
            trail.is_closed = True
            self._failed(error)

    def _write(self, trail: Trail, part: Part) -> None:
        shelf, chain, is_page = self._shelf, trail.chain, part.kind == "page"
        path = shelf.path / chain.name(part.kind, part.depth)
        if mark_used(path, trail.arrived_ns):
            return

        def check() -> None:
            if not self._is_cached(part):
                raise NotKeptError

        check()
        content, parent_depth = shelf.memory_of(part), part.depth - is_page
        with shelf.folder.adding(
            path,
            size := file_bytes(len(content)),
            model_name=shelf.model_name,
            parent=shelf.path / chain.name("page", parent_depth) if parent_depth else None,
            used_ns=trail.arrived_ns,
            cap_bytes=shelf.cap_bytes,
        ) as temporary:
            self._buffer.write(temporary, path, content, chain.label(part.depth) if is_page else None, check)
        self._counts.written_bytes += size

    def _failed(self, error: Exception) -> None:
        self._counts.failures["write"] += 1
        if time.monotonic() - self._warned_s > _WARNING_INTERVAL_S:
            self._warned_s = time.monotonic()
            log.warning("cannot write to --cache-dir; prompts will be computed again", cause=str(error))
