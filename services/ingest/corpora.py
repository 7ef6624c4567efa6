"""What the ingest service does with corpora, whichever route asks for it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
import structlog
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import uploads
from draftmesh.services.ingest.child import build_in_child
from draftmesh.services.ingest.models import IngestModels
from draftmesh.services.ingest.preconditions import Preconditions, precondition_failed
from draftmesh.services.ingest.publishing import (
    Mode,
    Publication,
    require_own,
    require_unreserved,
    scratch_folder,
    set_shared,
)
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.services.ingest.sources import Source
from draftmesh.shared.corpus_api import CorpusInfo, Deletion, Sharing
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import (
    LEARNED,
    CorpusKey,
    Manifest,
    Store,
    is_shared_with_tenants,
    not_found,
    require_shareable,
)
from draftmesh.shared.store.library import corpus_copies_folder, remove_stale_copies
from draftmesh.shared.tasks import repeating
from draftmesh.shared.tenants import tenant_from

MAX_UPLOADS = 8
WORKER_WAIT_S = 30.0
_POLL_S = 0.1

log = structlog.get_logger()


class Corpora:
    store: Store

    def __init__(self, settings: IngestSettings, models: IngestModels) -> None:
        self.settings = settings
        self.models = models
        self._upload_slots = asyncio.Semaphore(MAX_UPLOADS)
        # Builds run one at a time: each uses every core, and the token cap bounds the memory of only one.
        self.building = asyncio.Lock()
        self.store_failure: str | None = None
        self.secret = MeshSecret(settings)

    async def connect(self, app: web.Application) -> AsyncIterator[None]:
        async with (
            open_store(self.settings) as self.store,
            self.secret.following(self.store),
            repeating("store check", self._check_store, 1.0),
            self.models.learning(self.store),
        ):
            yield

    async def key(self, request: web.Request, name: str) -> CorpusKey:
        model = await self.models.of(request)
        given = CorpusKey(model_name=model.name, tenant=tenant_from(request.headers), name=name)
        return await self.store.resolved(given)

    async def readable(self, request: web.Request) -> list[CorpusInfo]:
        model, tenant = await self.models.of(request), tenant_from(request.headers)
        manifests = await self.store.corpora(model.name, tenant)
        return [CorpusInfo.of(await self.store.checked(manifest), tenant) for manifest in manifests]

    async def upload(self, request: web.Request, name: str | Callable[[Source], str], mode: Mode) -> CorpusInfo:
        """Builds and publishes the request's body as a corpus, and waits for the workers to load it.

        `name` may be a function that reads the name from the uploaded body, where SGLang's route has it.
        """
        model = await self.models.of(request)
        with model.metrics.upload():
            shared, preconditions = _requested_sharing(request), Preconditions.of(request.headers)
            if isinstance(name, str):
                key = await self.key(request, name)  # A bad name is refused before the body is read.
                if shared is True:
                    require_shareable(key)
                require_unreserved(key)
            # Finding the model may mean a download, so an upload that is too long is refused first.
            uploads.check_length(request, self.settings.max_upload_bytes)
            model_path = await self.models.path_of(model, tenant_from(request.headers))
            async with self.upload_slot() as scratch:
                source = await uploads.receive(request, scratch / "upload", self.settings.max_upload_bytes)
                async with self.building:
                    if not isinstance(name, str):
                        source = msgspec.structs.replace(source, format="document_list")
                        key = await self.key(request, await asyncio.to_thread(name, source))
                    publication = Publication(
                        key, mode, self.settings, scratch, shared=shared, preconditions=preconditions
                    )
                    manifest, warnings = await self._publish(publication, source, model_path)
        model.metrics.tokens.inc(manifest.tokens)
        log.info(
            "corpus published", model=model.name, corpus=key.name, version=manifest.version, tokens=manifest.tokens
        )
        corpus = msgspec.structs.replace(CorpusInfo.of(manifest), pending_workers=await self._until_loaded(manifest))
        return msgspec.structs.replace(corpus, warnings=warnings) if warnings else corpus

    async def share(self, key: CorpusKey, shared: bool, preconditions: Preconditions | None) -> CorpusInfo:
        """Shares the corpus with tenants or stops sharing it, and waits for the workers to apply the change."""
        manifest = await set_shared(self.store, key, shared, preconditions)

        async def count_pending() -> int:
            workers = await self.store.workers(key.model_name)
            return sum(
                (manifest.version in worker.shared_versions) != is_shared_with_tenants(manifest) for worker in workers
            )

        return msgspec.structs.replace(CorpusInfo.of(manifest), pending_workers=await await_workers(count_pending))

    async def delete(self, key: CorpusKey, preconditions: Preconditions | None = None) -> Deletion:
        """Deletes the corpus, and waits for the workers to unload it."""
        manifests = await self.store.manifests(key.model_name)
        require_own(key, manifests)
        if preconditions:
            preconditions.check(key, manifests.get(key))
        if key.name == LEARNED:
            self.models.forget_learned(key)
        if key not in manifests:
            await self.store.await_restoration(key)
        version = manifests[key].version if key in manifests else None
        only = version if preconditions else None
        if not await self.store.delete(key, only=only):
            raise precondition_failed(key) if only else not_found(key.name)
        log.info("corpus deleted", model=key.model_name, corpus=key.name)

        async def holders() -> int:
            return sum(version in worker.corpus_versions for worker in await self.store.workers(key.model_name))

        pending = await await_workers(holders)
        if not await self.store.workers(model := key.model_name):
            await remove_stale_copies(self.store, model, corpus_copies_folder(self.settings.data_path, model))
        return Deletion(id=key.name, pending_workers=pending)

    @asynccontextmanager
    async def upload_slot(self) -> AsyncIterator[Path]:
        if self._upload_slots.locked():
            raise DraftmeshError(f"{MAX_UPLOADS} uploads are in progress; try again shortly.", status=429)
        async with self._upload_slots:
            with scratch_folder(self.settings.data_path) as scratch:
                yield scratch

    async def _publish(self, publication: Publication, source: Source, model: Path) -> tuple[Manifest, list[str]]:
        warnings = []
        while True:
            manifest, found = await build_in_child(await publication.plan(self.store, [source], model))
            warnings += found  # Only the first build reads the upload.
            if published := await publication.commit(self.store, manifest):
                return published, warnings

    async def _until_loaded(self, manifest: Manifest) -> int | msgspec.UnsetType:
        # Later versions are added as they appear, since a worker may skip this one and load a newer one.
        versions = {manifest.version}

        async def count_pending() -> int:
            if not (current := await self.store.current_version(manifest.key)):
                return 0
            versions.add(current)
            workers = await self.store.workers(manifest.key.model_name)
            return sum(versions.isdisjoint(worker.corpus_versions) for worker in workers)

        return await await_workers(count_pending)

    async def _check_store(self) -> None:
        try:
            await self.store.pointers(self.settings.model_name)
            self.store_failure = None
        except DraftmeshError as error:
            self.store_failure = str(error)
            raise


def _requested_sharing(request: web.Request) -> Sharing:
    choices: dict[str | None, Sharing] = {None: None, "true": True, "false": False, "keep": "keep"}
    if (text := request.query.get("shared")) not in choices:
        raise DraftmeshError("The query parameter `shared` must be true, false or keep.", param="shared")
    return choices[text]


async def await_workers(workers_behind: Callable[[], Awaitable[int]]) -> int | msgspec.UnsetType:
    """Waits for workers to apply a committed change, and returns how many still have not."""
    pending: int | msgspec.UnsetType = msgspec.UNSET
    with suppress(TimeoutError, DraftmeshError):
        async with asyncio.timeout(WORKER_WAIT_S):
            while pending := await workers_behind():  # noqa: ASYNC110 - Other processes end this wait.
                await asyncio.sleep(_POLL_S)
    return pending


CORPORA = web.AppKey("corpora", Corpora)
