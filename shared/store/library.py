"""Following one kind of artifact in the store: loading new versions, dropping deleted ones, and restoring lost ones."""

import asyncio
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import structlog
from msgspec.structs import replace

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.base import Artifacts, CorpusKey, Pointer, Stored, safe_id
from draftmesh.shared.store.files import file_checksum, lock_folder, os_errors

Loaded = TypeVar("Loaded")

_LOCK_TIMEOUT_S = 60
_FIRST_RETRY_S = 2.0
_LAST_RETRY_S = 600.0

log = structlog.get_logger()


@dataclass(frozen=True)
class _Retry:
    """The schedule for retrying a version that failed to load."""

    version: str
    delay_s: float
    due: float


class Library(ABC, Generic[Stored, Loaded]):
    """Loads and drops artifacts as the store changes. The workers of a host share one copy of each, in `folder`."""

    def __init__(self, store: Artifacts[Stored], model_name: str, folder: Path) -> None:
        self.manifests: list[Stored] = []
        self._store = store
        self._noun = store.kind.noun
        self._model_name = model_name
        self._folder = folder
        self._last_seen: dict[CorpusKey, Pointer[Stored]] = {}
        """Each key's latest pointer, which stays here when the store loses it."""
        self._loaded: dict[CorpusKey, tuple[Stored, Loaded]] = {}
        self._retries: dict[CorpusKey, _Retry] = {}
        self._restore_after_s: dict[str, float] = {}
        self._swept_for: set[str] | None = None
        """The versions that were current when stale local copies were last removed."""
        self._last_failure: str | None = None

    @property
    def versions(self) -> list[str]:
        return [manifest.version for manifest in self.manifests]

    async def refresh(self) -> None:
        """Brings the loaded artifacts up to date with the store.

        A failure is logged once, and the loaded artifacts stay in service.
        """
        try:
            pointers = await self._read_pointers()
            await self._restore_lost(pointers)
            if self._changes(pointers) or _current_versions(pointers) != self._swept_for:
                with os_errors(f"keep copies in {self._folder}"):
                    await self._synchronize()
            self._last_failure = None
        except DraftmeshError as error:
            if str(error) != self._last_failure:
                log.warning(
                    f"cannot refresh {self._store.kind.plural}; keeping those that are loaded", cause=str(error)
                )
            self._last_failure = str(error)

    @abstractmethod
    async def _open(self, manifest: Stored, path: Path) -> Loaded:
        """Loads the local copy at `path`, after fetching it if it is missing or damaged."""

    @abstractmethod
    def _offer(self) -> None:
        """Is called after each change to the loaded artifacts or to their flags."""

    @abstractmethod
    def _log_fields(self, manifest: Stored) -> dict[str, object]: ...

    async def _read_pointers(self) -> list[Pointer[Stored]]:
        """Reads the pointers, and applies their flags and generations.

        This needs no disk, so sharing ends and a deleted head goes at once, even if a newer version cannot be loaded.
        """
        pointers = await self._store.pointers(self._model_name)
        for pointer in pointers:
            if pointer.key in self._loaded and pointer.generation != self._last_seen[pointer.key].generation:
                self._drop(pointer.key)
            self._last_seen[pointer.key] = pointer
            if pointer.key in self._loaded:
                (own, loaded), new = self._loaded[pointer.key], pointer.manifest
                if not new or new.version != own.version:
                    new = replace(own, shared=own.shared and bool(new and new.shared), active=bool(new and new.active))
                self._loaded[pointer.key] = new, loaded
        self._announce()
        return pointers

    async def _restore_lost(self, pointers: list[Pointer[Stored]]) -> None:
        """Republishes artifacts that the store has lost or damaged. Deleted ones have a tombstone, and stay deleted."""
        stored = {pointer.key: pointer.manifest for pointer in pointers}
        for key, last in self._last_seen.items():
            if key not in stored and last.generation and not last.manifest:  # Workers that are down have yet to see it.
                with suppress(DraftmeshError):  # A store that cannot be written must still be followed.
                    await self._store.restore_tombstone(last)
        for key, (manifest, _) in self._loaded.items():
            is_lost = key not in stored or (stored[key] == manifest and manifest.damaged)
            if not is_lost or time.monotonic() < self._restore_after_s.get(manifest.version, 0):
                continue
            started_s, path = time.monotonic(), self._folder / manifest.version
            try:
                with os_errors(f"read {path}"):
                    if await asyncio.to_thread(file_checksum, path) != manifest.snapshot_checksum:
                        raise DraftmeshError(f"The copy in {path} is damaged too.")
                intact, generation = replace(manifest, damaged=False), self._last_seen[key].generation
                await self._store.publish(intact, path, replaces=manifest.version, generation=generation)
                log.warning(f"{self._noun} restored to the store", **self._log_fields(manifest))
            except DraftmeshError as error:
                if manifest.version not in self._restore_after_s:
                    fields = self._log_fields(manifest)
                    log.warning(f"cannot restore a {self._noun} to the store", **fields, cause=str(error))
                now_s = time.monotonic()
                self._restore_after_s[manifest.version] = now_s + _FIRST_RETRY_S + 10 * (now_s - started_s)

    def _changes(self, pointers: list[Pointer[Stored]]) -> dict[CorpusKey, Stored | None]:
        """Returns the manifest to load for each changed artifact, or None to drop it.

        An artifact that is missing from the store, with no tombstone, stays loaded.
        """
        changes: dict[CorpusKey, Stored | None] = {}
        for pointer in pointers:
            key, manifest = pointer.key, pointer.manifest if pointer.manifest and pointer.manifest.active else None
            wanted = manifest.version if manifest else None
            loaded = self._loaded[key][0].version if key in self._loaded else None
            retry = self._retries.get(key)
            postponed = retry is not None and retry.version == wanted and time.monotonic() < retry.due
            if wanted != loaded and not postponed:
                changes[key] = manifest
        return changes

    async def _synchronize(self) -> None:
        # The host's workers take turns, so the first one downloads and the others find the file.
        with await asyncio.to_thread(lock_folder, self._folder, _LOCK_TIMEOUT_S):
            for key, manifest in self._changes(await self._read_pointers()).items():
                if manifest:
                    await self._load(manifest)
                else:
                    self._drop(key)
                self._announce()
            published = _current_versions(await self._store.pointers(self._model_name))
            await asyncio.to_thread(_remove_copies, self._folder, keep={*self.versions, *published})
            self._swept_for = published

    def _drop(self, key: CorpusKey) -> None:
        old, _ = self._loaded.pop(key)
        # The copy is deleted before the heartbeat reports that the artifact is gone.
        with suppress(OSError):  # `_remove_copies` tries again, and reports the error.
            (self._folder / old.version).unlink()
        log.info(f"{self._noun} dropped", **self._log_fields(old))

    async def _load(self, manifest: Stored) -> None:
        key, version = manifest.key, manifest.version
        try:
            self._loaded[key] = manifest, await self._open(manifest, self._folder / version)
        except DraftmeshError as error:
            retry = self._retries.get(key)
            if retry and retry.version == version:
                delay_s = min(2 * retry.delay_s, _LAST_RETRY_S)
            else:
                delay_s = _FIRST_RETRY_S
                log.warning(f"{self._noun} refused", **self._log_fields(manifest), cause=str(error))
            self._retries[key] = _Retry(version, delay_s, time.monotonic() + delay_s)
        else:
            log.info(f"{self._noun} loaded", **self._log_fields(manifest))

    def _announce(self) -> None:
        manifests = [self._loaded[key][0] for key in sorted(self._loaded)]
        if manifests != self.manifests:
            self._offer()
            self.manifests = manifests


def corpus_copies_folder(data_path: Path, model_name: str) -> Path:
    """Where the workers of a host keep their copies of corpora, each named by its version."""
    return data_path / "corpora" / safe_id(model_name)


async def remove_stale_copies(store: Artifacts[Stored], model_name: str, folder: Path) -> None:
    """Cleans the folder of a `Library` whose model has no worker. An unloaded model may never load again to do it."""
    with os_errors(f"delete copies in {folder}"):
        if await asyncio.to_thread(folder.is_dir):
            with await asyncio.to_thread(lock_folder, folder, _LOCK_TIMEOUT_S):
                published = _current_versions(await store.pointers(model_name))
                await asyncio.to_thread(_remove_copies, folder, keep=published)


def _remove_copies(folder: Path, keep: set[str]) -> None:
    """Deletes local snapshots other than `keep`.

    Another worker may still draft from one, because a mapping outlives its file's name.
    """
    for path in folder.iterdir():
        if path.name != "lock" and path.name not in keep:
            path.unlink()


def _current_versions(pointers: list[Pointer[Stored]]) -> set[str]:
    return {pointer.manifest.version for pointer in pointers if pointer.manifest and pointer.manifest.active}
