"""The worker of a model that generates."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.base import BaseWorker
from draftmesh.services.worker.core_share import CoreShare
from draftmesh.services.worker.corpora import CorpusLibrary
from draftmesh.services.worker.disk_keeper import DiskKeeper
from draftmesh.services.worker.draft.trained_head import TrainedHead
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.engine.starvation import Starvation
from draftmesh.services.worker.engine.thread import EngineThread
from draftmesh.services.worker.engine.watchdog import TICK_S, Watchdog
from draftmesh.services.worker.heads import HeadLibrary
from draftmesh.services.worker.kv_publisher import KvPublisher
from draftmesh.services.worker.metrics import WorkerMetrics
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.responses import json_response
from draftmesh.shared.store.base import Store, is_shared_with_tenants
from draftmesh.shared.tasks import repeating
from draftmesh.shared.traffic import note_priority
from draftmesh.shared.wire import MSGPACK, Failure, GenerateRequest, WorkerInfo, encode_frame

if TYPE_CHECKING:
    from draftmesh.services.worker.training.idle import IdleTrainer

_CORPUS_POLL_S = 0.5
_EXIT_DELAY_S = 1.0  # This delay lets the last frames reach their clients.
_HEADS_BYTES = 1 << 30

log = structlog.get_logger()


class GeneratingWorker(BaseWorker):
    _corpora: CorpusLibrary
    _heads: HeadLibrary[TrainedHead]
    _thread: EngineThread
    _trainer: "IdleTrainer | None" = None
    _publisher: KvPublisher

    def __init__(self, files: ModelFiles, settings: WorkerSettings) -> None:
        super().__init__(files, settings)
        self._disk = DiskKeeper(settings)
        self._cores = CoreShare(settings.data_path, settings.thread_count)
        _ = files.end_token_ids  # This reads the vocabulary, which both threads below would otherwise do.
        with self.identifying(), ThreadPoolExecutor(1, "signature") as thread:
            signature = thread.submit(_signature_of, files)
            self._engine = load_engine(files, settings, self._cores, settings.data_path)
        self._signature = signature.result()
        runner = self._engine.runner
        if settings.train and not runner.head_layers:
            raise DraftmeshError(
                "--train needs the fast path, but this model runs on the generic one. "
                "If the fast path has its family, give --device cpu or --implementation fast."
            )
        self._disk.attach(self._engine, self.weights_id)
        self._max_requests = self._engine.sizes.sequences + settings.max_waiting
        fingerprint, limit = f"{runner.fingerprint}/{self.weights_id}", runner.capacity.max_model_len
        log.info("model loaded", fingerprint=fingerprint, weights_id=self.weights_id, max_model_len=limit)

    def attach(self, app: web.Application, registry: CollectorRegistry) -> None:
        counts = self._engine.counts
        registry.register(
            WorkerMetrics(self.info, lambda: self._corpora.manifests, lambda: self._heads.memory_bytes, counts)
        )
        app.router.add_post("/generate", self.generate)
        app.router.add_post("/flush_cache", self.flush_cache)

    @contextlib.asynccontextmanager
    async def running(self, store: Store) -> AsyncIterator[None]:
        settings, name = self.settings, self.settings.model_name
        self._publisher = KvPublisher(settings, lambda: self.url)
        self._corpora = CorpusLibrary(store, name, self.files.tokenizer_fingerprint, settings.data_path)
        proposer = self._engine.speculator.head_proposer
        load = partial(proposer.load, settings=settings) if proposer else None
        self._heads = HeadLibrary(store, name, self._signature, settings.data_path, load, _HEADS_BYTES)
        self._thread = EngineThread(
            self._engine, self._corpora, self._heads, self._max_requests, self._publisher.publish, self._cores
        )
        watchdog = Watchdog(self._thread.progress, lambda: self._engine.in_forward, settings.step_timeout_s)
        starvation = Starvation("engine")
        async with self._publisher.running():
            with contextlib.suppress(DraftmeshError):  # A worker serves without its store; the polls below log why.
                await self._corpora.refresh()
            async with (
                self._heads.following(),
                self._training(store),
                self._thread.running(),
                self._disk.announcing(self._publisher),
                repeating("watching the engine", lambda: self._exit_if_stuck(watchdog, starvation), TICK_S),
                repeating("loading corpora", self._corpora.refresh, _CORPUS_POLL_S),
            ):
                yield

    def _training(self, store: Store) -> contextlib.AbstractAsyncContextManager[None]:
        if not self.settings.train:
            return contextlib.nullcontext()
        from draftmesh.services.worker.training.idle import IdleTrainer  # Importing it would slow every start.

        self._trainer = IdleTrainer(self.settings, self.files, self.weights_id, store, self._heads.generation)
        self._engine.recorder = self._trainer.traffic.recorder
        return self._trainer.running()

    async def _exit_if_stuck(self, watchdog: Watchdog, starvation: Starvation) -> None:
        """Exits if the engine has died or hangs.

        Python cannot stop a thread from outside, so the whole process ends, and its supervisor starts another.
        """
        if self._thread.alive and (starvation.excuses(TICK_S) or not watchdog.tick()):
            return
        self.failure = "The engine is past --step-timeout-s." if self._thread.alive else "The engine has stopped."
        log.error("exiting", cause=self.failure)
        self._thread.fail_hung_request()
        await asyncio.sleep(_EXIT_DELAY_S)
        os._exit(1)

    async def generate(self, request: web.Request) -> web.StreamResponse:
        with self._trainer.serving() if self._trainer else contextlib.nullcontext():
            return await self._generate(request)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        if request.content_type != MSGPACK:
            raise DraftmeshError(f"The body must be {MSGPACK}.", status=415)
        try:
            generation = msgspec.msgpack.decode(await request.read(), type=GenerateRequest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DraftmeshError(f"Malformed request: {error}.") from None
        note_priority(request, generation.priority)
        async with self._thread.generate(generation) as frames:
            response = web.StreamResponse(headers={"Content-Type": MSGPACK})
            await response.prepare(request)
            while True:
                frame = await frames.get()
                if generation.known_sources < len(SOURCES) and not isinstance(frame, Failure):
                    frame.limit_sources(generation.known_sources)
                if isinstance(frame, Failure) or frame.finish_reason:
                    # The last frame is sent together with the end of the body. Otherwise the gateway could not reuse
                    # the connection.
                    await response.write_eof(encode_frame(frame))
                    return response
                await response.write(encode_frame(frame))

    async def flush_cache(self, request: web.Request) -> web.Response:
        try:
            await self._disk.erase(self._publisher)
        finally:
            await self._thread.flush()
        return json_response({"status": "ok"})

    def info(self) -> WorkerInfo:
        runner, pool, scheduler = self._engine.runner, self._engine.pool, self._engine.scheduler
        held = [*self._corpora.manifests, *self._heads.manifests]
        return self.info_with(
            arithmetic=runner.fingerprint,
            max_model_len=runner.capacity.max_model_len,
            vocab_size=runner.vocab_size,
            page_size=PAGE_SIZE,
            total_pages=pool.total,
            max_requests=self._max_requests,
            used_pages=pool.total - pool.available,
            running=len(scheduler.running),
            waiting=self._engine.waiting,
            background=self._thread.queue.background,
            preemptions=scheduler.preemptions,
            corpus_versions=self._corpora.versions,
            shared_versions=[manifest.version for manifest in held if is_shared_with_tenants(manifest)],
            corpus_ids=[manifest.key.id for manifest in self._corpora.manifests],
            signature=self._signature,
            head_versions=self._heads.versions,
            head_deletions=self._heads.recent_deletions,
            kv_keys=self._publisher.keys,
            kv_events=self._publisher.events_endpoint,
            kv_replay=self._publisher.replay_endpoint,
        )


def _signature_of(files: ModelFiles) -> ModelSignature | None:
    """Returns None for a model that only transformers can read, which can have no head."""
    try:
        return model_signature(files)
    except DraftmeshError:
        return None
