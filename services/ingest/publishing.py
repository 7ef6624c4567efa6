"""Building a corpus and making it current: what the command and the service have in common."""

import asyncio
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from msgspec.structs import replace

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.building import BuildJob, build_snapshot
from draftmesh.services.ingest.preconditions import Preconditions, precondition_failed
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.services.ingest.sources import Progress, Source, Warn
from draftmesh.shared.corpus_api import Sharing
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import (
    CORPUS_CHANGED,
    LEARNED,
    CorpusKey,
    Manifest,
    Store,
    not_found,
    readable,
    require_shareable,
)
from draftmesh.shared.store.files import age_s, lock_folder, os_errors, private_folder

Mode = Literal["create", "replace", "append"]
Result = TypeVar("Result")

MAX_CORPORA = 64
"""The most corpora that a tenant may have, besides the learned one.

Every corpus that a request drafts from makes drafting slower.
"""
_APPEND_TRIES = 32
_UNLOCKED_GRACE_S = 60


@contextmanager
def scratch_folder(data_path: Path) -> Iterator[Path]:
    """Yields a temporary folder for an upload and a snapshot, after removing those that killed builds left.

    The folder is under `data_path` because /tmp is often held in memory.
    """
    parent = data_path / "scratch"
    with ExitStack() as stack:
        with os_errors(f"write to {parent}"):
            for other in private_folder(parent).iterdir():
                with suppress(OSError):  # Another process holds its lock, or has just removed it.
                    if age_s(other) > _UNLOCKED_GRACE_S:
                        with lock_folder(other, timeout_s=0):
                            shutil.rmtree(other)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)))
            stack.enter_context(lock_folder(folder, timeout_s=0))
        yield folder


class Publication:
    """One change to a corpus. Call `plan`, build its job, then `commit`; repeat while `commit` returns None."""

    def __init__(
        self,
        key: CorpusKey,
        mode: Mode,
        settings: BuildSettings,
        scratch: Path,
        *,
        shared: Sharing = None,
        from_up: bool = False,
        preconditions: Preconditions | None = None,
    ) -> None:
        """With `shared` None, a new or replaced corpus is not shared, and an append keeps the current sharing."""
        if shared is True:
            require_shareable(key)
        require_unreserved(key)
        self._key, self._mode, self._settings = key, mode, settings
        self._shared, self._from_up, self._preconditions = shared, from_up, preconditions
        self._snapshot, self._base = scratch / "snapshot", scratch / "base"
        self._replaces: Manifest | None = None
        self._overtaken: tuple[str, int] | None = None
        self._tries_left = _APPEND_TRIES if mode == "append" else 1

    async def plan(self, store: Store, sources: list[Source], model: Path) -> BuildJob:
        """Returns the job to build.

        It also records the corpus's current version, so that a slow build cannot overwrite a version that is published
        in the meantime.
        """
        if (self._mode != "replace" or self._preconditions) and not await store.await_restoration(self._key):
            message = f"The store has lost the corpus {self._key.name!r}, and the workers have yet to put it back."
            raise DraftmeshError(f"{message} Their logs have the cause.", status=503)
        if self._mode == "append" and await store.has_damaged_pointer(self._key):
            message = f"The store's record of the corpus {self._key.name!r} is damaged; ingest all of it again."
            raise DraftmeshError(message, status=409)
        manifests = await store.manifests(self._key.model_name)
        current = self._replaces = manifests.get(self._key)
        if self._preconditions:
            self._preconditions.check(self._key, current)
        max_tokens, flag = self._token_limit(manifests)
        if current and self._mode == "create":
            raise DraftmeshError(f"The corpus {self._key.name!r} already exists; remove it first.", status=409)
        if self._mode == "append":
            require_own(self._key, manifests)
        if base := current if self._mode == "append" else None:
            try:
                await store.fetch(base, self._base)
            except DraftmeshError:
                await store.await_restoration(self._key)
                if (now := await store.current(self._key)) and now.version == base.version:
                    await store.fetch(base, self._base)
                else:
                    return await self.plan(store, sources, model)  # The corpus was replaced during the copy.
        return BuildJob(
            key=self._key,
            sources=sources,
            model_path=str(model),
            max_tokens=max_tokens,
            limit_flag=flag,
            snapshot=str(self._snapshot),
            base=str(self._base) if base else None,
            overtaken=self._overtaken,
        )

    async def commit(self, store: Store, manifest: Manifest) -> Manifest | None:
        """Publishes the snapshot. Returns None if another writer got in first, and the append must be rebuilt."""
        manifests = await store.manifests(self._key.model_name)
        is_kept = self._shared == "keep" or (self._shared is None and self._mode == "append")
        shared = self._key in manifests and manifests[self._key].shared if is_kept else bool(self._shared)
        manifest = replace(manifest, shared=shared, from_up=self._from_up)
        max_tokens, flag = self._token_limit(manifests)
        if manifest.tokens > max_tokens:
            raise DraftmeshError(f"Other corpora have grown, and {flag} leaves no room for this one.", status=413)
        self._tries_left -= 1
        old = self._replaces
        try:
            await store.publish(manifest, self._snapshot, replaces=old.version if old else None)
        except DraftmeshError as error:
            if error.code == CORPUS_CHANGED and self._tries_left:
                # The retry reads the new documents from this snapshot, and overwrites it only afterwards.
                self._overtaken = str(self._snapshot), old.documents if old else 0
                return None
            if error.code == CORPUS_CHANGED and self._preconditions:
                raise precondition_failed(self._key) from None
            raise
        return manifest

    def _token_limit(self, manifests: Mapping[CorpusKey, Manifest]) -> tuple[int, str]:
        """Returns the most tokens that this corpus may have, and the flag that sets that limit."""
        own = self._key
        others = [m for key, m in manifests.items() if key.tenant == own.tenant and key.name not in (own.name, LEARNED)]
        if len(others) >= MAX_CORPORA and own not in manifests:
            raise DraftmeshError(f"There are already {MAX_CORPORA} corpora; delete one, or append to one.", status=413)
        limits = [(self._settings.max_corpus_tokens, "--max-corpus-tokens")]
        if total := self._settings.max_total_corpus_tokens:
            limits.append((max(0, total - sum(other.tokens for other in others)), "--max-total-corpus-tokens"))
        return min(limits)


def require_unreserved(key: CorpusKey) -> None:
    if key.name == LEARNED:
        raise DraftmeshError(f"The name {LEARNED!r} is reserved for --learn; choose another.", param="name")


def require_own(key: CorpusKey, manifests: Mapping[CorpusKey, Manifest]) -> None:
    if readable(manifests, key.tenant).get(key.name, key) != key:
        raise DraftmeshError(
            f"The corpus {key.name!r} belongs to the operator, and only they may change it.", status=403
        )


async def set_shared(
    store: Store, key: CorpusKey, shared: bool, preconditions: Preconditions | None = None
) -> Manifest:
    manifests = await store.manifests(key.model_name)
    require_own(key, manifests)
    if key not in manifests:
        raise not_found(key.name)
    if preconditions:
        preconditions.check(key, manifests[key])
    if shared:
        require_shareable(key)
    if not (amended := await store.update_flags(manifests[key], shared=shared)):
        raise DraftmeshError(f"The corpus {key.name!r} has just been replaced; try again.", status=409)
    return amended


def publish_directly(
    sources: list[Source],
    key: CorpusKey,
    settings: BuildSettings,
    progress: Progress,
    *,
    append: bool = False,
    shared: Sharing = None,
    from_up: bool = False,
    warn: Warn = lambda _: None,
) -> Manifest:
    """Builds in this process, outside any event loop, so that Ctrl-C takes effect at once."""

    async def with_store(step: Callable[[Store], Awaitable[Result]]) -> Result:
        async with open_store(settings) as store:
            return await step(store)

    model, given = open_model(settings.model).path, key
    key = asyncio.run(with_store(lambda store: store.resolved(given)))
    with scratch_folder(settings.data_path) as scratch:
        publication = Publication(
            key, "append" if append else "replace", settings, scratch, shared=shared, from_up=from_up
        )
        while True:
            job = asyncio.run(with_store(partial(publication.plan, sources=sources, model=model)))
            manifest = build_snapshot(job, progress, warn)
            if published := asyncio.run(with_store(partial(publication.commit, manifest=manifest))):
                return published
