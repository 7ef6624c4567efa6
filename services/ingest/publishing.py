"""Building a corpus and making it current: what the command and the service have in common."""

import asyncio
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from draftmesh.services.ingest.building import BuildJob, build_snapshot
from draftmesh.services.ingest.reading import Progress, Source
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.shared.model_files import model_folder
from draftmesh.shared.store import CorpusKey, Manifest, open_store
from draftmesh.shared.store.files import age_s, lock_folder, os_errors

_UNLOCKED_GRACE_S = 60


class CorpusInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A corpus as the API and `draftmesh ingest --json` show it."""

    id: str
    object: str = "corpus"
    version: str
    created: int
    documents: int
    tokens: int
    snapshot_bytes: int
    tokens_sha256: str
    pending_workers: int | msgspec.UnsetType = msgspec.UNSET
    """In the answer to an upload: live workers that had not loaded this version when the wait for them ended."""

    @classmethod
    def of(cls, manifest: Manifest) -> "CorpusInfo":
        return msgspec.convert({"id": manifest.key.name, **msgspec.structs.asdict(manifest)}, cls)


@contextmanager
def scratch_folder(data_path: Path) -> Iterator[Path]:
    """Room for an upload and a snapshot, outside /tmp, which is often memory. Clears what killed builds left."""
    parent = data_path / "scratch"
    with ExitStack() as stack:
        with os_errors(f"write to {parent}"):
            parent.mkdir(parents=True, exist_ok=True)
            for other in parent.iterdir():
                with suppress(OSError):  # Its owner lives, or has just removed it.
                    if age_s(other) > _UNLOCKED_GRACE_S:
                        with lock_folder(other, timeout_s=0):
                            shutil.rmtree(other)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)))
            stack.enter_context(lock_folder(folder, timeout_s=0))
        yield folder


def publish_directly(sources: list[Source], key: CorpusKey, settings: BuildSettings, progress: Progress) -> Manifest:
    """Builds in this process, outside any event loop, so that Ctrl-C takes effect at once."""

    async def current_version() -> str | None:
        async with open_store(settings) as store:
            return await store.current_version(key)

    async def publish(manifest: Manifest, snapshot: Path, replaces: str | None) -> None:
        async with open_store(settings) as store:
            await store.publish(manifest, snapshot, replaces=replaces)

    # Read before the build: a slow build must not overwrite a corpus that was published in the meantime.
    replaces = asyncio.run(current_version())
    with scratch_folder(settings.data_path) as scratch:
        job = build_job(sources, key, settings, model_folder(settings.model), scratch)
        manifest = build_snapshot(job, progress)
        asyncio.run(publish(manifest, Path(job.snapshot), replaces))
    return manifest


def build_job(sources: list[Source], key: CorpusKey, settings: BuildSettings, model: Path, scratch: Path) -> BuildJob:
    return BuildJob(
        key=key,
        sources=sources,
        model_folder=str(model),
        max_tokens=settings.max_corpus_tokens,
        snapshot=str(scratch / "snapshot"),
    )
