"""The part of --cache-dir that runs on the worker's event loop: setting it up, announcing it and erasing it."""

import asyncio
import contextlib

import structlog

from draftmesh.services.worker.engine.disk.catalog import Catalog
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.engine import Engine
from draftmesh.services.worker.kv_publisher import KvPublisher
from draftmesh.services.worker.metrics import DiskCounts
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.prefix_folder import PrefixFolder
from draftmesh.shared.tasks import repeating

_POLL_S = 1.0

log = structlog.get_logger()


class DiskKeeper:
    """Without --cache-dir, it does nothing."""

    def __init__(self, settings: WorkerSettings) -> None:
        """Refuses a folder that cannot be used, which should not have to wait for the model to load."""
        self._settings = settings
        self._folder = PrefixFolder(settings.cache_dir) if settings.cache_dir else None
        self._catalog: Catalog | None = None
        self._counts = DiskCounts()
        self._listing = asyncio.Lock()
        if self._folder:
            self._folder.prepare()

    def attach(self, engine: Engine, weights_id: str) -> None:
        settings, runner = self._settings, engine.runner
        if self._folder and runner.cache_memory:
            shelf = Shelf(
                self._folder, settings.disk_cache_gb, settings.model_name, weights_id, runner, runner.cache_memory
            )
            engine.use_disk(shelf, settings.thread_count)
            self._catalog, self._counts = Catalog(shelf), engine.counts.disk
        elif self._folder:
            log.warning("--cache-dir keeps nothing of this model, since it does not run on the CPU kernels")

    def announcing(self, publisher: KvPublisher) -> contextlib.AbstractAsyncContextManager[None]:
        if not self._catalog:
            return contextlib.nullcontext()
        return repeating("listing --cache-dir", lambda: self._announce(publisher, at_once=False), _POLL_S)

    async def erase(self, publisher: KvPublisher) -> None:
        if self._folder:
            await asyncio.to_thread(self._folder.erase, self._settings.model_name)
            await self._announce(publisher, at_once=True)

    async def _announce(self, publisher: KvPublisher, *, at_once: bool) -> None:
        if self._folder and self._catalog:
            async with self._listing:
                if (blocks := await asyncio.to_thread(self._catalog.changed_blocks, at_once=at_once)) is not None:
                    publisher.publish_disk(blocks)
                self._counts.size_bytes = await asyncio.to_thread(self._folder.size_bytes)
