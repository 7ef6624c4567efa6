"""The HTTP front of an embedding or reranking model's worker. `shared.wire` has the protocol."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.base import BaseWorker
from draftmesh.services.worker.core_share import CoreShare
from draftmesh.services.worker.embedding.loading import load_embedding_model
from draftmesh.services.worker.embedding.metrics import EmbeddingMetrics
from draftmesh.services.worker.embedding.thread import THREAD_NAME, EmbeddingThread
from draftmesh.services.worker.engine.starvation import Starvation
from draftmesh.services.worker.engine.watchdog import TICK_S, Watchdog
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.store.base import Store
from draftmesh.shared.tasks import repeating
from draftmesh.shared.traffic import note_priority
from draftmesh.shared.wire import MSGPACK, EmbedRequest, WorkerInfo

_EXIT_DELAY_S = 1.0  # This delay lets finished results reach their clients.

log = structlog.get_logger()


class EmbeddingWorker(BaseWorker):
    def __init__(self, files: ModelFiles, settings: WorkerSettings) -> None:
        super().__init__(files, settings)
        with self.identifying():
            self._runner = load_embedding_model(files, settings)
        self._max_requests = settings.batch().sequences + settings.max_waiting
        self._thread = EmbeddingThread(self._runner, self._max_requests)
        fingerprint, limit = f"{self._runner.fingerprint}/{self.weights_id}", self._runner.max_length
        log.info("model loaded", fingerprint=fingerprint, weights_id=self.weights_id, max_model_len=limit)

    def attach(self, app: web.Application, registry: CollectorRegistry) -> None:
        registry.register(EmbeddingMetrics(self.info, self._thread.scheduler.counts))
        app.router.add_post("/embed", self._embed)

    @asynccontextmanager
    async def running(self, store: Store) -> AsyncIterator[None]:
        thread, settings = self._thread, self.settings
        watchdog = Watchdog(thread.progress, lambda: thread.scheduler.running > 0, settings.step_timeout_s)
        starvation = Starvation(THREAD_NAME)
        async with (
            thread.running(CoreShare(settings.data_path, settings.thread_count)),
            repeating("watching the engine", lambda: self._exit_if_stuck(watchdog, starvation), TICK_S),
        ):
            yield

    def info(self) -> WorkerInfo:
        running = min(self._thread.scheduler.running, self._thread.requests)
        return self.info_with(
            arithmetic=self._runner.fingerprint,
            max_model_len=self._runner.max_length,
            vocab_size=self._runner.vocab_size,
            page_size=PAGE_SIZE,
            total_pages=0,
            max_requests=self._max_requests,
            running=running,
            waiting=self._thread.requests - running,
            background=self._thread.queue.background,
        )

    async def _embed(self, request: web.Request) -> web.Response:
        if request.content_type != MSGPACK:
            raise DraftmeshError(f"The body must be {MSGPACK}.", status=415)
        response = await self._thread.embed(_decoded(request, await request.read()))
        return web.Response(body=msgspec.msgpack.encode(response), content_type=MSGPACK)

    async def _exit_if_stuck(self, watchdog: Watchdog, starvation: Starvation) -> None:
        """Python cannot stop a thread from outside, so the whole process ends, and its supervisor starts another."""
        if self._thread.alive and (starvation.excuses(TICK_S) or not watchdog.tick()):
            return
        self.failure = "The engine is past --step-timeout-s." if self._thread.alive else "The engine has stopped."
        log.error("exiting", cause=self.failure)
        await asyncio.sleep(_EXIT_DELAY_S)
        os._exit(1)


def _decoded(request: web.Request, body: bytes) -> EmbedRequest:
    try:
        decoded = msgspec.msgpack.decode(body, type=EmbedRequest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DraftmeshError(f"Malformed request: {error}.") from None
    note_priority(request, decoded.priority)
    return decoded
