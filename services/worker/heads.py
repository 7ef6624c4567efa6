"""The trained heads that a worker drafts from, kept in step with the store and within a budget of memory."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.shared.head_file import HeadFile, read_head
from draftmesh.shared.model_signature import ModelSignature
from draftmesh.shared.store.base import OPERATOR, CorpusKey, HeadManifest, Pointer, Store, is_shared_with_tenants
from draftmesh.shared.store.files import file_checksum
from draftmesh.shared.store.heads import copies_folder, head_key
from draftmesh.shared.store.library import Library
from draftmesh.shared.tasks import repeating
from draftmesh.shared.training_folders import TrainingFolders

IN_USE_S = 60.0
"""A head stays in memory for this long after a request for it, so that busy tenants do not evict each other in turn."""
_POLL_S = 0.5
_FIRST_LOAD_WAIT_S = 10.0
_REPORT_DELETION_S = 60.0

log = structlog.get_logger()


class SizedHead(Protocol):
    @property
    def size_bytes(self) -> int: ...


Head = TypeVar("Head", bound=SizedHead)


class HeadSet(Generic[Head]):
    """An immutable view of the heads that are in memory at one moment."""

    def __init__(self, by_tenant: Mapping[str, Head] | None = None, shared: Head | None = None) -> None:
        self._by_tenant, self._shared = dict(by_tenant or {}), shared

    def select(self, tenant: str) -> Head | None:
        """Returns the tenant's own head, or else the operator's if that is shared."""
        return self._by_tenant.get(tenant, self._shared)


@dataclass(eq=False)
class _Held(Generic[Head]):
    """A head of which this host has a copy on disk."""

    size_bytes: int
    """The memory that the head takes, or the size of its file until it has been loaded once."""
    head: Head | None = None
    """None while it is not in memory."""


class HeadLibrary(Library[HeadManifest, _Held[Head]]):
    """Follows the store's heads, and deletes what was kept to train those that have been deleted.

    Every head has a copy on disk, from which the store can be restored. Those that fit into `max_bytes` are in memory,
    and a request for another one brings it in. Any thread may read `current` and call `generation`.
    """

    def __init__(
        self,
        store: Store,
        model_name: str,
        signature: ModelSignature | None,
        data_path: Path,
        load: Callable[[HeadFile], Head] | None,
        max_bytes: int,
    ) -> None:
        """Without `load` or `signature` the worker cannot draft from heads, and only keeps their copies."""
        super().__init__(store.heads, model_name, copies_folder(data_path, model_name))
        self.current: HeadSet[Head] = HeadSet()
        self.signature = signature
        self.folders = TrainingFolders(data_path, model_name)
        self._load_head = load if signature else None
        self._max_bytes = max_bytes
        self._resident: dict[CorpusKey, _Held[Head]] = {}
        self._requested_s: dict[str, float] = {}
        self._generations: dict[str, str] | None = None
        """Each head's generation, by the id of its key."""
        self._swept_s: dict[str, float] = {}
        """For each generation, when this host was first clear of the files of earlier ones."""

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Follows the store while the block runs. The block starts once the heads are loaded, unless that is slow."""
        refreshed = asyncio.Event()

        async def refresh() -> None:
            try:
                await self.refresh()
            finally:
                refreshed.set()

        async with repeating("loading heads", refresh, _POLL_S):
            with suppress(TimeoutError):
                await asyncio.wait_for(refreshed.wait(), _FIRST_LOAD_WAIT_S)
            yield

    async def refresh(self) -> None:
        await super().refresh()
        await self._fill_memory()
        await self._sweep()

    def generation(self, tenant: str) -> str | None:
        """Returns the generation of the tenant's head, or None until the store has been read."""
        generations = self._generations
        return None if generations is None else generations.get(head_key(self._model_name, tenant).id, "")

    def note_request(self, tenant: str) -> None:
        """Keeps the head that the tenant drafts from in memory, or has the next refresh bring it in."""
        for owner in tenant, OPERATOR:
            if entry := self._loaded.get(head_key(self._model_name, owner)):
                if owner == tenant or is_shared_with_tenants(entry[0]):
                    self._requested_s[owner] = time.monotonic()
                if entry[1].head is not None:
                    return

    @property
    def memory_bytes(self) -> dict[HeadManifest, int | None]:
        """The memory that each head takes, or None for one that is only on disk."""
        return {manifest: None if held.head is None else held.size_bytes for manifest, held in self._loaded.values()}

    @property
    def recent_deletions(self) -> list[str]:
        """The generations for which this worker has recently finished deleting the files of earlier ones."""
        since_s = time.monotonic() - _REPORT_DELETION_S
        return [generation for generation, swept_s in self._swept_s.items() if generation and swept_s > since_s]

    async def _read_pointers(self) -> list[Pointer[HeadManifest]]:
        pointers = await super()._read_pointers()
        self._generations = {key.id: last.generation for key, last in self._last_seen.items()}
        return pointers

    async def _sweep(self) -> None:
        """Deletes the training folders of earlier generations, but none on the word of a store that does not answer."""
        if folders := await asyncio.to_thread(self.folders.existing):
            await self._read_pointers()
        generations = self._generations or {}
        if folders:
            await asyncio.to_thread(self.folders.sweep, folders, lambda key_id: generations.get(key_id, ""))
        self._swept_s = {each: self._swept_s.get(each, time.monotonic()) for each in generations.values()}

    async def _open(self, manifest: HeadManifest, path: Path) -> _Held[Head]:
        if not await asyncio.to_thread(lambda: path.exists() and file_checksum(path) == manifest.snapshot_checksum):
            await self._store.fetch(manifest, path)
        held: _Held[Head] = _Held(manifest.snapshot_bytes)
        if not await self._bring_in(manifest, held) and self._load_head:
            log.info("no room in memory for a head", **self._log_fields(manifest), bytes=held.size_bytes)
        return held

    async def _fill_memory(self) -> None:
        """Loads heads from disk as far as there is room for them, the most recently requested first."""
        for key in sorted(self._loaded, key=self._last_requested_s, reverse=True):
            manifest, held = self._loaded[key]
            if held.head is not None:
                continue
            try:
                if await self._bring_in(manifest, held):
                    self._offer()
            except DraftmeshError:
                del self._loaded[key]  # The next refresh fetches it again, or refuses it and logs the cause.
                self._announce()

    async def _bring_in(self, manifest: HeadManifest, held: _Held[Head]) -> bool:
        """Loads the head if there is room, or if it is in use and heads that are not can make room."""
        if not self._load_head or self._evictions(manifest.key, held.size_bytes) is None:
            return False
        head = await asyncio.to_thread(self._read, self._load_head, self._folder / manifest.version)
        held.size_bytes = head.size_bytes
        if (evicted := self._evictions(manifest.key, held.size_bytes)) is None:
            return False
        for other in evicted:
            other.head = None
        held.head = head
        return True

    def _read(self, load: Callable[[HeadFile], Head], path: Path) -> Head:
        try:
            return load(read_head(path, self.signature, subject="The head"))
        except DraftmeshError:
            raise
        except Exception as error:  # One tenant's file must not stop the others' heads, or deletions, being followed.
            raise DraftmeshError(f"The head cannot be loaded: {error!r}.") from None

    def _evictions(self, key: CorpusKey, size_bytes: int) -> list[_Held[Head]] | None:
        """Returns the heads that must leave memory for `key`'s to fit, or None if it has to stay on disk."""
        others = {other: held for other, held in self._resident.items() if other != key}
        excess = size_bytes + sum(held.size_bytes for held in others.values()) - self._max_bytes
        since_s, evicted = time.monotonic() - IN_USE_S, []
        if self._last_requested_s(key) > since_s:
            for other in sorted(others, key=self._last_requested_s):
                if excess > 0 and self._last_requested_s(other) <= since_s:
                    evicted.append(others[other])
                    excess -= others[other].size_bytes
        return evicted if excess <= 0 else None

    def _last_requested_s(self, key: CorpusKey) -> float:
        return self._requested_s.get(key.tenant, -math.inf)

    def _offer(self) -> None:
        self._resident = {key: held for key, (_, held) in self._loaded.items() if held.head is not None}
        heads = {manifest: held.head for manifest, held in self._loaded.values() if held.head is not None}
        shared = next((head for manifest, head in heads.items() if is_shared_with_tenants(manifest)), None)
        self.current = HeadSet({manifest.key.tenant: head for manifest, head in heads.items()}, shared)

    def _log_fields(self, manifest: HeadManifest) -> dict[str, object]:
        return {"tenant": manifest.key.tenant, "version": manifest.version, "hit_rate": round(manifest.hit_rate, 3)}
