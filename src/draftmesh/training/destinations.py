"""Where `draftmesh train` puts its head: in the store, on a server, or in a file."""

import asyncio
import shutil
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from draftmesh.client.heads import ServerHeads, open_heads
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.training.candidate import copy_incumbent
from draftmesh.shared.head_api import HeadList
from draftmesh.shared.head_file import read_head, write_head
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.store.heads import TenantHeads, copies_folder
from draftmesh.shared.training_folders import TrainingFolders
from draftmesh.training.settings import TrainSettings


class Destination(ABC):
    """Opening one fails at once if it cannot take a head, and not after the training."""

    tenant: str
    """Whose head it will be, and so whose rows may be read from a log."""
    folder: Path
    """The private folder for the run's examples and checkpoint."""
    keeps_examples = False
    """Whether the examples stay after publishing. They do only if deleting the head from anywhere deletes them."""
    uncopied_hit_rate: float | None = None
    """The recorded hit rate of a head that has to be beaten, but of which `copy_incumbent` got no copy."""

    @abstractmethod
    def copy_incumbent(self, path: Path) -> None:
        """Copies the head that a new one has to beat to `path`, or removes `path` if there is none."""

    @abstractmethod
    def publish(self, path: Path) -> str:
        """Replaces the head that was last copied, and returns a sentence that says so."""

    def require_not_deleted(self) -> None:  # noqa: B027 - a file has no generations
        """Discards the examples and raises if the head has been deleted since the run began."""

    def discard_examples(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def open_destination(settings: TrainSettings, model: str) -> Destination:
    return _File(settings, settings.output) if settings.output else _Mesh(settings, model)


class _File(Destination):
    def __init__(self, settings: TrainSettings, path: Path) -> None:
        self._path, self.tenant = path, settings.tenant
        if path.exists() and path.stat().st_size:
            try:
                read_head(path)
            except DraftmeshError as error:
                raise DraftmeshError(f"--output would overwrite a file that is not a head. {error}") from None
        self.folder = TrainingFolders(settings.data_path, f"file {path.resolve()}").open(settings.tenant, "")

    def copy_incumbent(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        if self._path.exists() and self._path.stat().st_size:
            write_head(path, read_head(self._path))

    def publish(self, path: Path) -> str:
        write_head(self._path, read_head(path))
        return f"Wrote {self._path}; `draftmesh heads import` publishes it."


class _Mesh(Destination):
    def __init__(self, settings: TrainSettings, model: str) -> None:
        self._settings = settings
        self._model_name = settings.served_model_name or ("" if settings.url else model)
        self._heads = asyncio.run(self._list())
        self._generation, self.tenant = self._heads.generation, self._heads.tenant
        if settings.tenant not in (OPERATOR, self.tenant):
            raise DraftmeshError(f"The server does not know this key as {settings.tenant}'s; give that tenant's key.")
        # A deletion reaches this host through a folder store, or through a worker, which keeps copies of heads here.
        has_worker = copies_folder(settings.data_path, self._heads.model).exists()
        self.keeps_examples = not settings.url and (has_worker or not settings.redis_url)
        folders, tenant = TrainingFolders(settings.data_path, self._heads.model), settings.tenant
        if settings.url:
            folders = TrainingFolders.for_server(settings.data_path, settings.url, settings.api_key, self._heads.model)
            tenant = OPERATOR
        folders.sweep_tenant(tenant, self._generation)
        self.folder = folders.open(tenant, self._generation)

    def copy_incumbent(self, path: Path) -> None:
        self.require_not_deleted()
        path.unlink(missing_ok=True)
        asyncio.run(self._copy_incumbent(path))

    def require_not_deleted(self) -> None:
        self._heads = asyncio.run(self._list())
        if self._heads.generation != self._generation:
            self.discard_examples()
            raise DraftmeshError("The head was deleted during this run, and its examples with it.")

    def publish(self, path: Path) -> str:
        asyncio.run(self._publish(path))
        was_shared = self._heads.own and self._heads.own.shared
        sharing = " Other tenants no longer have a head; `draftmesh heads share` gives them this one."
        return f"Published the head for {self._heads.model}." + sharing * bool(was_shared and not self._settings.shared)

    async def _list(self) -> HeadList:
        async with self._open() as heads:
            return await heads.list()

    async def _copy_incumbent(self, path: Path) -> None:
        if not self._settings.url:
            async with open_store(self._settings) as store:
                await copy_incumbent(store, self._settings.tenant, self._heads, path)
            return
        if self._heads.data and not self._heads.data[0].damaged and not await self._download(path):
            self.uncopied_hit_rate = self._heads.data[0].hit_rate
            print("The server gives this key no copy of its head, so its recorded hit rate counts.", file=sys.stderr)

    async def _download(self, path: Path) -> bool:
        """Returns False for a head that is the operator's, or that the server made and so keeps from tenants."""
        try:
            async with self._open() as heads:
                await heads.download(path)
        except DraftmeshError as error:
            if error.status in (403, 404):
                return False
            raise
        return True

    async def _publish(self, path: Path) -> None:
        replaces = self._heads.own.version if self._heads.own else None
        async with self._open() as heads:
            await heads.publish(path, generation=self._generation, replaces=replaces, shared=self._settings.shared)

    def _open(self) -> AbstractAsyncContextManager[TenantHeads | ServerHeads]:
        settings = self._settings
        return open_heads(
            settings, model_name=self._model_name, tenant=settings.tenant, url=settings.url, api_key=settings.api_key
        )
