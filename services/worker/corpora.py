"""The corpora that a worker drafts from, kept in step with the store."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.base import (
    Manifest,
    Store,
    is_shared_with_tenants,
    not_found,
    readable,
    stored_name,
)
from draftmesh.shared.store.files import os_errors
from draftmesh.shared.store.library import Library, corpus_copies_folder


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


class CorpusLibrary(Library[Manifest, Corpus]):
    """Another thread may read `current` at any time: it is replaced whole, and only when a corpus has changed."""

    def __init__(self, store: Store, model_name: str, tokenizer_fingerprint: str, data_path: Path) -> None:
        super().__init__(store, model_name, corpus_copies_folder(data_path, model_name))
        self.current = CorpusSet()
        self._tokenizer_fingerprint = tokenizer_fingerprint

    def _offer(self) -> None:
        self.current = CorpusSet(dict(self._loaded.values()))

    def _log_fields(self, manifest: Manifest) -> dict[str, object]:
        return {"corpus": manifest.key.name, "version": manifest.version, "tokens": manifest.tokens}

    async def _open(self, manifest: Manifest, path: Path) -> Corpus:
        if manifest.tokenizer_fingerprint != self._tokenizer_fingerprint:
            raise DraftmeshError(
                f"The corpus {manifest.key.name!r} was built with another tokenizer; ingest it again with this --model."
            )
        try:
            return await asyncio.to_thread(self._map, path)
        except DraftmeshError:  # This host has no copy yet, or a damaged one.
            await self._store.fetch(manifest, path)
            return await asyncio.to_thread(self._map, path)

    def _map(self, path: Path) -> Corpus:
        with os_errors(f"map {path}"):
            return Corpus.open(path, self._tokenizer_fingerprint)
