"""Runs the engine on its own thread, and carries requests to it and frames back to the event loop."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial

from draftmesh.services.worker.core_share import CoreShare
from draftmesh.services.worker.corpora import CorpusLibrary
from draftmesh.services.worker.draft.trained_head import TrainedHead
from draftmesh.services.worker.engine.engine import Engine
from draftmesh.services.worker.engine.page_pool import Change
from draftmesh.services.worker.engine.queue_limit import QueueLimit
from draftmesh.services.worker.heads import HeadLibrary
from draftmesh.shared.priority import is_background
from draftmesh.shared.wire import Failure, Frame, GenerateRequest

_GRAMMAR_THREADS = 2
_IDLE_POLL_S = 1.0  # An idle engine still wakes to release replaced corpora and heads.


class EngineThread:
    def __init__(
        self,
        engine: Engine,
        corpora: CorpusLibrary,
        heads: HeadLibrary[TrainedHead],
        max_requests: int,
        publish: Callable[[list[Change]], None],
        cores: CoreShare,
    ) -> None:
        self.engine = engine
        self._cores = cores
        engine.pool.changes = []
        self._publish = publish
        self._corpora = corpora
        self._heads = heads
        self.queue = QueueLimit(max_requests)
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._rounds = 0
        self._outbox: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        # Grammars compile on threads of their own, so that a slow one delays no request without a grammar.
        self._compiling = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._compiling_background = ThreadPoolExecutor(1, "background grammar")
        self._thread = threading.Thread(target=self._run, name="engine")

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def progress(self) -> object:
        """Returns a value that changes at least once a second while the thread is healthy, even if it is idle."""
        return self._rounds, self.engine.counts.lap_started

    def fail_hung_request(self) -> None:
        """Fails the request that the engine hangs in, so that failover does not hang the next worker with it."""
        if sequence := self.engine.sampling:
            sequence.emit(Failure("The request's sampling or logit processor hung, and the worker had to stop."))
        _call_all(self._outbox.copy())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            for executor in self._compiling, self._compiling_background:
                executor.shutdown(wait=False, cancel_futures=True)
            self._commands.put(None)
            await asyncio.to_thread(self._thread.join)

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[asyncio.Queue[Frame]]:
        """Admits the request and yields the queue of its frames, or refuses it. Leaving the block cancels the request.

        The engine never waits for a reader. `max_tokens` bounds the frames that pile up for a stalled reader.
        """
        if not request.output_ids:  # A resumed request is not refused for a corpus that was deleted meanwhile.
            self._corpora.current.check(request.tenant, request.corpora)
        with self.queue.holding(request.tenant, request.priority):
            if request.speculation:
                self._heads.note_request(request.tenant)
            frames: asyncio.Queue[Frame] = asyncio.Queue()
            compiling = self._compiling_background if is_background(request.priority) else self._compiling
            sequence = await self._loop.run_in_executor(
                compiling if request.grammar else None,
                self.engine.admit,
                request,
                lambda frame: self._outbox.append(lambda: frames.put_nowait(frame)),
            )
            self._commands.put(lambda: self.engine.add(sequence))
            try:
                yield frames
            finally:
                self._commands.put(lambda: self.engine.end(sequence))

    async def flush(self) -> None:
        done = asyncio.Event()
        self._commands.put(self.engine.flush)
        self._commands.put(self._flush_outbox)
        self._commands.put(lambda: self._loop.call_soon_threadsafe(done.set))
        await done.wait()

    def _run(self) -> None:
        with closing(self._cores) as cores:
            while self._run_commands():
                self._rounds += 1
                self.engine.speculator.use_corpora(self._corpora.current)
                self.engine.speculator.use_heads(self._heads.current)
                if not self.engine.idle and not cores.pause(self.engine.has_only_background):
                    self.engine.use_threads(cores.claim())
                    self.engine.step()
                self._flush_outbox()
        self.engine.close()

    def _flush_outbox(self) -> None:
        if changes := self.engine.pool.changes:
            self._outbox.append(partial(self._publish, changes))
            self.engine.pool.changes = []
        if self._outbox:  # The event loop is woken once for the whole step.
            self._loop.call_soon_threadsafe(_call_all, self._outbox)
            self._outbox = []

    def _run_commands(self) -> bool:
        """Runs the queued commands, and waits for one if the engine is idle. Returns False once it is told to stop."""
        try:
            while command := self._next_command():
                command()
        except queue.Empty:
            return True
        return False

    def _next_command(self) -> Callable[[], object] | None:
        if is_idle := self.engine.idle:
            self._cores.leave()
        return self._commands.get(block=is_idle, timeout=_IDLE_POLL_S)


def _call_all(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()
