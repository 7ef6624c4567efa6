"""The corpora that a worker drafts from, kept in step with the store."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog
from msgspec.structs import replace

from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.base import (
    CorpusKey,
    Manifest,
    Pointer,
    Store,
    is_shared_with_tenants,
    not_found,
    readable,
    safe_id,
    stored_name,
)
from draftmesh.shared.store.files import file_checksum, lock_folder, os_errors

_LOCK_TIMEOUT_S = 60
_FIRST_RETRY_S = 2.0
_LAST_RETRY_S = 600.0

log = structlog.get_logger()


@dataclass(frozen=True)
class _Retry:
    """The schedule for retrying a corpus version that failed to load."""

    version: str
    delay_s: float
    due: float


class CorpusSet:
    """An immutable view of the corpora that are loaded at one moment."""

    def __init__(self, corpora: Mapping[Manifest, Corpus] | None = None) -> None:
        loaded = {manifest.key: corpus for manifest, corpus in (corpora or {}).items()}
        manifests = {manifest.key: manifest for manifest in corpora or () if manifest.active}

        def view(tenant: str) -> dict[str, Corpus]:
            return {name: loaded[key] for name, key in readable(manifests, tenant).items()}

        self._views = {tenant: view(tenant) for tenant in {key.tenant for key in manifests}}
        self._shared = {
            key.name: loaded[key] for key, manifest in manifests.items() if is_shared_with_tenants(manifest)
        }

    def select(self, tenant: str, names: Sequence[str] | None) -> dict[str, Corpus]:
        """Returns the named corpora, or all that the tenant may read if `names` is None.

        A corpus that was deleted since `check` is left out.
        """
        view = self._views.get(tenant, self._shared)
        wanted = view if names is None else {stored_name(name, view) for name in names}
        return {name: corpus for name, corpus in view.items() if name in wanted}

    def check(self, tenant: str, names: Sequence[str] | None) -> None:
        view = self._views.get(tenant, self._shared)
        for name in names or ():
            if stored_name(name, view) not in view:
                raise not_found(name, param="corpora")


class CorpusLibrary:
    """Loads and drops corpora as the store changes.

    Another thread may read `current` at any time, because it is replaced whole, and only when a corpus has changed.
    """

    def __init__(self, store: Store, model_name: str, tokenizer_fingerprint: str, data_path: Path) -> None:
        self.current = CorpusSet()
        self.manifests: list[Manifest] = []
        self._store = store
        self._model_name = model_name
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._folder = data_path / "corpora" / safe_id(model_name)
        self._loaded: dict[CorpusKey, tuple[Manifest, Corpus]] = {}
        self._retries: dict[CorpusKey, _Retry] = {}
        self._restore_after_s: dict[str, float] = {}
        self._swept_for: set[str] | None = None
        """The versions that were current when stale local copies were last removed."""
        self._last_failure: str | None = None

    @property
    def versions(self) -> list[str]:
        return [manifest.version for manifest in self.manifests]

    async def refresh(self) -> None:
        """Brings the loaded corpora up to date with the store.

        A failure is logged once, and the loaded corpora stay in service.
        """
        try:
            pointers = await self._store.pointers(self._model_name)
            self._follow_flags(pointers)
            await self._restore_lost(pointers)
            if self._changes(pointers) or _current_versions(pointers) != self._swept_for:
                with os_errors(f"keep corpora in {self._folder}"):
                    await self._synchronize()
            self._last_failure = None
        except DraftmeshError as error:
            if str(error) != self._last_failure:
                log.warning("cannot refresh corpora; keeping those that are loaded", cause=str(error))
            self._last_failure = str(error)

    def _follow_flags(self, pointers: list[Pointer]) -> None:
        """Applies changes to the `shared` and `active` flags.

        This needs no disk, so sharing ends at once even if a newer version cannot be loaded.
        """
        for pointer in pointers:
            if pointer.key in self._loaded:
                (own, corpus), new = self._loaded[pointer.key], pointer.manifest
                if not new or new.version != own.version:
                    new = replace(own, shared=own.shared and bool(new and new.shared), active=bool(new and new.active))
                self._loaded[pointer.key] = new, corpus
        self._announce()

    async def _restore_lost(self, pointers: list[Pointer]) -> None:
        """Republishes corpora that the store has lost or damaged. Deleted ones have a tombstone, and stay deleted."""
        stored = {pointer.key: pointer.manifest for pointer in pointers}
        for key, (manifest, _) in self._loaded.items():
            is_lost = key not in stored or (stored[key] == manifest and manifest.damaged)
            if not is_lost or time.monotonic() < self._restore_after_s.get(manifest.version, 0):
                continue
            started_s, path = time.monotonic(), self._folder / manifest.version
            try:
                with os_errors(f"read {path}"):
                    if await asyncio.to_thread(file_checksum, path) != manifest.snapshot_checksum:
                        raise DraftmeshError(f"The copy in {path} is damaged too.")
                await self._store.publish(replace(manifest, damaged=False), path, replaces=manifest.version)
                log.warning("corpus restored to the store", corpus=key.name, version=manifest.version)
            except DraftmeshError as error:
                if manifest.version not in self._restore_after_s:
                    log.warning("cannot restore a corpus to the store", corpus=key.name, cause=str(error))
                now_s = time.monotonic()
                self._restore_after_s[manifest.version] = now_s + _FIRST_RETRY_S + 10 * (now_s - started_s)

    def _changes(self, pointers: list[Pointer]) -> dict[CorpusKey, Manifest | None]:
        """Returns the manifest to load for each changed corpus, or None to drop it.

        A corpus that is missing from the store, with no tombstone, stays loaded.
        """
        changes: dict[CorpusKey, Manifest | None] = {}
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
            for key, manifest in self._changes(await self._store.pointers(self._model_name)).items():
                if manifest:
                    await self._load(manifest)
                else:
                    old, _ = self._loaded.pop(key)
                    # The copy is deleted before the heartbeat reports that the corpus is gone.
                    (self._folder / old.version).unlink(missing_ok=True)
                    log.info("corpus dropped", corpus=key.name)
                self._announce()
            published = _current_versions(await self._store.pointers(self._model_name))
            await asyncio.to_thread(self._remove_copies, keep={"lock", *self.versions, *published})
            self._swept_for = published

    async def _load(self, manifest: Manifest) -> None:
        key, version = manifest.key, manifest.version
        try:
            self._loaded[key] = manifest, await self._open(manifest)
        except DraftmeshError as error:
            retry = self._retries.get(key)
            if retry and retry.version == version:
                delay_s = min(2 * retry.delay_s, _LAST_RETRY_S)
            else:
                delay_s = _FIRST_RETRY_S
                log.warning("corpus refused", corpus=key.name, version=version, cause=str(error))
            self._retries[key] = _Retry(version, delay_s, time.monotonic() + delay_s)
        else:
            log.info("corpus loaded", corpus=key.name, version=version, tokens=manifest.tokens)

    async def _open(self, manifest: Manifest) -> Corpus:
        if manifest.tokenizer_fingerprint != self._tokenizer_fingerprint:
            raise DraftmeshError(
                f"The corpus {manifest.key.name!r} was built with another tokenizer; ingest it again with this --model."
            )
        path = self._folder / manifest.version
        try:
            return await asyncio.to_thread(self._map, path)
        except DraftmeshError:  # This host has no copy yet, or a damaged one.
            await self._store.fetch(manifest, path)
            return await asyncio.to_thread(self._map, path)

    def _map(self, path: Path) -> Corpus:
        with os_errors(f"map {path}"):
            return Corpus.open(path, self._tokenizer_fingerprint)

    def _announce(self) -> None:
        manifests = [self._loaded[key][0] for key in sorted(self._loaded)]
        if manifests != self.manifests:
            self.current = CorpusSet(dict(self._loaded.values()))
            self.manifests = manifests

    def _remove_copies(self, keep: set[str]) -> None:
        """Deletes local snapshots other than `keep`.

        Another worker may still draft from one, because a mapping outlives its file's name.
        """
        for path in self._folder.iterdir():
            if path.name not in keep:
                path.unlink()


def _current_versions(pointers: list[Pointer]) -> set[str]:
    return {pointer.manifest.version for pointer in pointers if pointer.manifest and pointer.manifest.active}
