"""The corpora that a worker drafts from, kept in step with the store."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

import structlog

from draftmesh.cython_ext.corpus import Corpus
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.store import OPERATOR, CorpusKey, Manifest, Store
from draftmesh.shared.store.base import safe_id
from draftmesh.shared.store.files import lock_folder, os_errors

_LOCK_TIMEOUT_S = 60
_FIRST_RETRY_S = 2.0
_LAST_RETRY_S = 600.0

log = structlog.get_logger()


@dataclass(frozen=True)
class _Retry:
    """When a version that failed to load gets another try."""

    version: str
    delay_s: float
    due: float


class CorpusLibrary:
    """Another thread may read `current` at any time: it is replaced whole, and only when a corpus has changed."""

    def __init__(self, store: Store, model_name: str, tokenizer_fingerprint: str, data_path: Path) -> None:
        self.current: tuple[Corpus, ...] = ()
        self.versions: list[str] = []
        self._store = store
        self._model_name = model_name
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._folder = data_path / "corpora" / safe_id(model_name)
        self._loaded: dict[CorpusKey, tuple[str, Corpus]] = {}
        self._retries: dict[CorpusKey, _Retry] = {}
        self._swept = False
        self._last_failure: str | None = None

    async def refresh(self) -> None:
        """Follows the store. A failure is logged once and leaves what is loaded in service."""
        try:
            if await self._changes() or not self._swept:
                with os_errors(f"keep corpora in {self._folder}"):
                    await self._synchronize()
            self._last_failure = None
        except DraftmeshError as error:
            if str(error) != self._last_failure:
                log.warning("cannot refresh corpora; keeping those that are loaded", cause=str(error))
            self._last_failure = str(error)

    async def _changes(self) -> dict[CorpusKey, Manifest | None]:
        """Versions to load, and None for corpora to drop. A corpus that the store has merely forgotten stays."""
        changes: dict[CorpusKey, Manifest | None] = {}
        for pointer in await self._store.pointers(self._model_name):
            key, manifest = pointer.key, pointer.manifest
            wanted = manifest.version if manifest else None
            loaded = self._loaded[key][0] if key in self._loaded else None
            retry = self._retries.get(key)
            postponed = retry is not None and retry.version == wanted and time.monotonic() < retry.due
            if key.tenant == OPERATOR and wanted != loaded and not postponed:
                changes[key] = manifest
        return changes

    async def _synchronize(self) -> None:
        # The host's workers take turns, so the first one downloads and the others find the file.
        with await asyncio.to_thread(lock_folder, self._folder, _LOCK_TIMEOUT_S):
            for key, manifest in (await self._changes()).items():
                if manifest:
                    await self._load(manifest)
                else:
                    del self._loaded[key]
                    log.info("corpus dropped", corpus=key.name)
                self._announce()
            published = [manifest.version for manifest in await self._store.corpora(self._model_name)]
            await asyncio.to_thread(self._remove_copies, keep={"lock", *self.versions, *published})
            self._swept = True

    async def _load(self, manifest: Manifest) -> None:
        key, version = manifest.key, manifest.version
        try:
            self._loaded[key] = version, await self._open(manifest)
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
        entries = [self._loaded[key] for key in sorted(self._loaded)]
        versions = [version for version, _ in entries]
        if versions != self.versions:
            self.current = tuple(corpus for _, corpus in entries)
            self.versions = versions

    def _remove_copies(self, keep: set[str]) -> None:
        """Safe while another worker still drafts from a copy: a mapping outlives its file's name."""
        for path in self._folder.iterdir():
            if path.name not in keep:
                path.unlink()
