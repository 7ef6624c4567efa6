"""The worker's HTTP front. `shared.wire` has the protocol."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from functools import partial

import msgspec
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.corpora import CorpusLibrary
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
from draftmesh.services.worker.runners.select import open_servable_model
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.services.worker.training.idle import IdleTrainer
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.identity import weights_id
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.responses import json_response
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import OWN_URL, service_app
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import Store, is_shared_with_tenants
from draftmesh.shared.tasks import repeating
from draftmesh.shared.wire import MSGPACK, Failure, GenerateRequest, WorkerInfo, encode_frame

_HEARTBEAT_S = 1.0
_CORPUS_POLL_S = 0.5
_EXIT_DELAY_S = 1.0  # This delay lets the last frames reach their clients.
_MAX_BODY_BYTES = 32 << 20
_HEADS_BYTES = 1 << 30

log = structlog.get_logger()


class Worker:
    _url: str
    _corpora: CorpusLibrary
    _heads: HeadLibrary[TrainedHead]
    _thread: EngineThread
    _trainer: IdleTrainer | None = None
    _publisher: KvPublisher

    def __init__(self, settings: WorkerSettings) -> None:
        files = self._files = open_servable_model(settings.model, settings)
        self._settings = settings
        self._tokenizer_fingerprint = files.tokenizer_fingerprint
        self._weights_id = weights_id(files, settings.quantize, settings.data_path)
        _require_expected(files, "weights", self._weights_id, settings.weights_id)
        _require_expected(files, "tokenizer", self._tokenizer_fingerprint, settings.tokenizer_fingerprint)
        self._engine = load_engine(files, settings)
        if settings.train and not self._engine.runner.head_layers:
            raise DraftmeshError(
                "--train needs the fast path, but this model runs on the generic one. "
                "If the fast path has its family, give --device cpu or --implementation fast."
            )
        self._signature = _signature_of(files)
        # The files may have been replaced while they were read.
        _require_expected(files, "weights", weights_id(files, settings.quantize, settings.data_path), self._weights_id)
        self._max_requests = self._engine.sizes.sequences + settings.max_waiting
        self._fingerprint = f"{self._engine.runner.fingerprint}/{self._weights_id}"
        self._failure: str | None = None
        self.secret = MeshSecret(settings)
        self.metrics = WorkerMetrics(
            self._info, lambda: self._corpora.manifests, lambda: self._heads.memory_bytes, self._engine.counts
        )
        limit = self._engine.runner.capacity.max_model_len
        log.info("model loaded", fingerprint=self._fingerprint, weights_id=self._weights_id, max_model_len=limit)

    async def lifetime(self, app: web.Application) -> AsyncIterator[None]:
        settings = self._settings
        self._url = app[OWN_URL]
        self._publisher = KvPublisher(settings, self._url)
        async with open_store(settings) as store, self.secret.following(store), self._publisher.running():
            self._corpora = CorpusLibrary(store, settings.model_name, self._tokenizer_fingerprint, settings.data_path)
            proposer = self._engine.speculator.head_proposer
            load = partial(proposer.load, settings=settings) if proposer else None
            self._heads = HeadLibrary(
                store, settings.model_name, self._signature, settings.data_path, load, _HEADS_BYTES
            )
            self._thread = EngineThread(
                self._engine, self._corpora, self._heads, self._max_requests, self._publisher.publish
            )
            with contextlib.suppress(DraftmeshError):  # A worker serves without its store; the polls below log why.
                await self._corpora.refresh()
            watchdog = Watchdog(self._thread.progress, lambda: self._engine.in_forward, settings.step_timeout_s)
            starvation = Starvation("engine")
            async with (
                self._heads.following(),
                self._training(store),
                self._thread.running(),
                repeating("watching the engine", lambda: self._exit_if_stuck(watchdog, starvation), TICK_S),
                repeating("loading corpora", self._corpora.refresh, _CORPUS_POLL_S),
                repeating("heartbeat", lambda: store.heartbeat(self._info()), _HEARTBEAT_S),
            ):
                yield
            with contextlib.suppress(DraftmeshError):  # If this fails, the worker's heartbeat expires anyway.
                await store.leave(self._info())

    def _training(self, store: Store) -> contextlib.AbstractAsyncContextManager[None]:
        if not self._settings.train:
            return contextlib.nullcontext()
        self._trainer = IdleTrainer(self._settings, self._files, self._weights_id, store, self._heads.generation)
        self._engine.recorder = self._trainer.traffic.recorder
        return self._trainer.running()

    def unready_reason(self) -> str | None:
        return self._failure

    async def _exit_if_stuck(self, watchdog: Watchdog, starvation: Starvation) -> None:
        """Exits if the engine has died or hangs.

        Python cannot stop a thread from outside, so the whole process ends, and its supervisor starts another.
        """
        if self._thread.alive and (starvation.excuses(TICK_S) or not watchdog.tick()):
            return
        self._failure = "The engine is past --step-timeout-s." if self._thread.alive else "The engine has stopped."
        log.error("exiting", cause=self._failure)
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

    async def info(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.msgpack.encode(self._info()), content_type=MSGPACK)

    async def flush_cache(self, request: web.Request) -> web.Response:
        await self._thread.flush()
        return json_response({"status": "ok"})

    def _info(self) -> WorkerInfo:
        runner, pool, scheduler = self._engine.runner, self._engine.pool, self._engine.scheduler
        held = [*self._corpora.manifests, *self._heads.manifests]
        return WorkerInfo(
            url=self._url,
            model_name=self._settings.model_name,
            tokenizer_fingerprint=self._tokenizer_fingerprint,
            fingerprint=self._fingerprint,
            weights_id=self._weights_id,
            max_model_len=runner.capacity.max_model_len,
            vocab_size=runner.vocab_size,
            page_size=PAGE_SIZE,
            total_pages=pool.total,
            max_requests=self._max_requests,
            used_pages=pool.total - pool.available,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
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


def _require_expected(files: ModelFiles, part: str, found: str, expected: str | None) -> None:
    """Refuses to start with other files than the mesh expects, since the gateway would never use this worker.

    The supervisor keeps restarting the worker, so it recovers once the files are repaired.
    """
    if expected and found != expected:
        raise DraftmeshError(
            f"The {part} in {files.path} changed: the mesh expects {expected[:16]}, but this worker found "
            f"{found[:16]}. Put the earlier files back, or restart the mesh to serve these."
        )


def create_app(settings: WorkerSettings) -> web.Application:
    worker = Worker(settings)
    registry = CollectorRegistry()
    registry.register(worker.metrics)
    app = service_app(settings, registry, worker.unready_reason, max_body_bytes=_MAX_BODY_BYTES)
    worker.secret.guard(app, lambda: app[OWN_URL])
    app.cleanup_ctx.append(worker.lifetime)
    app.router.add_post("/generate", worker.generate)
    app.router.add_post("/flush_cache", worker.flush_cache)
    app.router.add_get("/info", worker.info)
    return app
