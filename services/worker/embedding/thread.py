"""Runs the scheduler on its own thread, and carries requests to it and results back to the event loop."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial

from draftmesh.errors import DraftmeshError, context_overflow
from draftmesh.services.worker.core_share import CoreShare
from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.runner import EmbeddingRunner
from draftmesh.services.worker.embedding.scheduler import Scheduler
from draftmesh.services.worker.engine.queue_limit import QueueLimit
from draftmesh.services.worker.runners.cpu.embedding_support import QUEUE_BYTES
from draftmesh.shared.wire import PROTOCOL, EmbedRequest, EmbedResponse

THREAD_NAME = "engine"


class EmbeddingThread:
    _loop: asyncio.AbstractEventLoop
    _cores: CoreShare

    def __init__(self, runner: EmbeddingRunner, max_requests: int, max_bytes: int = QUEUE_BYTES) -> None:
        self._runner, self._max_bytes = runner, max_bytes
        self.queue, self._bytes = QueueLimit(max_requests), QueueLimit(max_bytes)
        self.scheduler = Scheduler(runner, self._on_end)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ends: dict[Job, asyncio.Future[DraftmeshError | None]] = {}
        self._rounds = 0
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def requests(self) -> int:
        return len(self._ends)

    def progress(self) -> object:
        """Returns a value that stays the same only while there is work and the thread does not get on with it."""
        return self._rounds if self._ends or self.scheduler.running else object()

    @asynccontextmanager
    async def running(self, cores: CoreShare) -> AsyncIterator[None]:
        self._loop, self._cores = asyncio.get_running_loop(), cores
        self._thread.start()
        try:
            yield
        finally:
            self._commands.put(None)
            await asyncio.to_thread(self._thread.join)

    async def embed(self, request: EmbedRequest) -> EmbedResponse:
        """Computes a request's results, or refuses it. If this is cancelled, no further pass works on the request."""
        size_bytes = Job.bytes_for(request, self._runner.width)
        if size_bytes > self._max_bytes:
            message = f"The inputs and their results take over {self._max_bytes >> 20} MiB; send fewer at a time."
            raise DraftmeshError(message, status=413)
        sender = request.tenant, request.priority
        with self.queue.holding(*sender), self._bytes.holding(*sender, size_bytes):
            _check(request, self._runner)
            job = Job(request, self._runner.width)
            del request  # Its lists are far larger than the job's arrays.
            end = self._ends[job] = self._loop.create_future()
            self._commands.put(partial(self.scheduler.add, job))
            try:
                if failure := await end:
                    raise failure
            finally:
                del self._ends[job]
                self._commands.put(partial(self.scheduler.cancel, job))
        return EmbedResponse(values=job.results.astype("<f4", copy=False).tobytes(), queued_s=job.queued_s or 0.0)

    def _on_end(self, job: Job, failure: DraftmeshError | None) -> None:
        def deliver() -> None:
            if (end := self._ends.get(job)) and not end.done():
                end.set_result(failure)

        self._loop.call_soon_threadsafe(deliver)

    def _run(self) -> None:
        with closing(self._cores) as cores:
            while self._run_commands():
                self._rounds += 1
                if not cores.pause(self.scheduler.has_only_background):
                    cores.claim()
                    self.scheduler.step()

    def _run_commands(self) -> bool:
        """Runs the queued commands, and waits for more until there is work. Returns False once it is told to stop."""
        while self.scheduler.idle or not self._commands.empty():
            if self._commands.empty():
                self._cores.leave()
            if not (command := self._commands.get()):
                return False
            command()
        return True


def _check(request: EmbedRequest, runner: EmbeddingRunner) -> None:
    """The kernels trust every length and id, so they are checked here."""
    if request.min_protocol > PROTOCOL:
        raise DraftmeshError("This worker is too old for the request; upgrade it.", status=503)
    if (longest := max(lengths := list(map(len, request.inputs)))) > runner.max_length:
        raise context_overflow(runner.max_length, f"an input has {longest}", "input")
    if min(map(min, request.inputs)) < 0 or max(map(max, request.inputs)) >= runner.vocab_size:
        raise DraftmeshError(f"Token ids must be from 0 to {runner.vocab_size - 1}.", param="input")
    if not (segments := request.second_segments):
        return
    if len(segments) != len(lengths) or any(start > length for start, length in zip(segments, lengths, strict=True)):
        raise DraftmeshError("second_segments must hold an index into each input.")
    if runner.token_types < 2 and segments != lengths:
        raise DraftmeshError("This model has only one token type, so an input cannot have a second segment.")
