"""The ingest service: `/v1/corpora`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.services.ingest import uploads
from draftmesh.services.ingest.child import build_in_child
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.ingest.publishing import CorpusInfo, build_job, scratch_folder
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.model_files import model_folder
from draftmesh.shared.service import json_response, service_app
from draftmesh.shared.store import CorpusKey, Manifest, Store, open_store
from draftmesh.shared.tasks import repeating
from draftmesh.shared.tokenizer import load_tokenizer

MAX_UPLOADS = 8
WORKER_WAIT_S = 30.0
_POLL_S = 0.1

log = structlog.get_logger()


class _Corpora:
    _store: Store

    def __init__(self, settings: IngestSettings, metrics: IngestMetrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._model_folder = model_folder(settings.model)
        load_tokenizer(self._model_folder, control_tokens=False)  # A wrong --model shows now, not at the first upload.
        self._upload_slots = asyncio.Semaphore(MAX_UPLOADS)
        self._building = asyncio.Lock()  # One build already uses every core, and the token cap bounds only one.
        self.store_failure: str | None = None

    async def connect(self, app: web.Application) -> AsyncIterator[None]:
        async with open_store(self._settings) as self._store, repeating("store check", self._check_store, 1.0):
            yield

    async def list(self, request: web.Request) -> web.Response:
        self._check_model(request)
        manifests = await self._store.corpora(self._settings.model_name)
        return json_response({"object": "list", "data": [CorpusInfo.of(manifest) for manifest in manifests]})

    async def put(self, request: web.Request) -> web.Response:
        with self._metrics.upload():
            self._check_model(request)
            key = CorpusKey(model_name=self._settings.model_name, name=request.match_info["name"])
            if self._upload_slots.locked():
                raise DraftmeshError(f"{MAX_UPLOADS} uploads are in progress; try again shortly.", status=429)
            async with self._upload_slots:
                manifest = await self._publish(request, key)
        self._metrics.tokens.inc(manifest.tokens)
        log.info("corpus published", corpus=key.name, version=manifest.version, tokens=manifest.tokens)
        pending = await self._wait_for_workers(manifest)
        return json_response(msgspec.structs.replace(CorpusInfo.of(manifest), pending_workers=pending))

    async def _publish(self, request: web.Request, key: CorpusKey) -> Manifest:
        with scratch_folder(self._settings.data_path) as scratch:
            source = await uploads.receive(request, scratch / "upload", self._settings.max_upload_bytes)
            job = build_job([source], key, self._settings, self._model_folder, scratch)
            async with self._building:
                replaces = await self._store.current_version(key)
                manifest = await build_in_child(job)
                await self._store.publish(manifest, Path(job.snapshot), replaces=replaces)
        return manifest

    async def _wait_for_workers(self, manifest: Manifest) -> int | msgspec.UnsetType:
        """How many live workers lack the version in the end. It is published whatever happens here."""
        pending: int | msgspec.UnsetType = msgspec.UNSET
        with suppress(TimeoutError, DraftmeshError):
            async with asyncio.timeout(WORKER_WAIT_S):
                while True:
                    workers = await self._store.workers(manifest.key.model_name)
                    pending = sum(manifest.version not in worker.corpus_versions for worker in workers)
                    if not pending or await self._store.current_version(manifest.key) != manifest.version:
                        break
                    await asyncio.sleep(_POLL_S)
        return pending

    def _check_model(self, request: web.Request) -> None:
        served = self._settings.model_name
        if (model := request.query.get("model", served)) not in (served, self._settings.model):
            raise DraftmeshError(
                f"This server has the model {served!r}, not {model!r}.",
                status=404,
                param="model",
                code="model_not_found",
            )

    async def _check_store(self) -> None:
        try:
            await self._store.pointers(self._settings.model_name)
            self.store_failure = None
        except DraftmeshError as error:
            self.store_failure = str(error)
            raise


def create_app(settings: IngestSettings) -> web.Application:
    registry = CollectorRegistry()
    corpora = _Corpora(settings, IngestMetrics(registry, settings.model_name))
    app = service_app(registry, lambda: corpora.store_failure)
    app.cleanup_ctx.append(corpora.connect)
    app.router.add_get("/v1/corpora", corpora.list)
    app.router.add_put("/v1/corpora/{name:[^/]+}", corpora.put)
    return app
