"""The store's records, and the interface that its back ends implement."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.store.files import file_checksum, os_errors
from draftmesh.shared.wire import WorkerInfo

LAYOUT = 1
"""Version of the arrangement of keys, files and records."""
OPERATOR = ""
"""The tenant whose corpora everybody may draft from."""
LEARNED = "learned"
"""The name of the corpus that `--learn` keeps for each tenant."""
CORPUS_CHANGED = "corpus_changed"
"""The code of the error that the loser of a race to publish gets."""
HEARTBEAT_TTL_S = 5.0
STAGING_TTL_S = 60.0
"""How long the unfinished snapshot of a silent publisher is kept."""
_MAX_NAME_CHARS = 128

Record = TypeVar("Record")


def safe_id(*names: str) -> str:
    """Stands for names in a path or a key, whatever characters they hold."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


class CorpusKey(msgspec.Struct, frozen=True, kw_only=True, order=True):
    model_name: str
    tenant: str = OPERATOR
    name: str

    def __post_init__(self) -> None:
        name = self.name
        if not (name.strip(". ") and len(name) <= _MAX_NAME_CHARS and name.isprintable() and "/" not in name):
            raise DraftmeshError(
                f"Invalid corpus name {name[:_MAX_NAME_CHARS]!r}: use 1 to {_MAX_NAME_CHARS} printable characters, "
                "no slash, and not dots alone.",
                param="name",
            )

    @property
    def id(self) -> str:
        return safe_id(self.tenant, self.name)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """One immutable version of a corpus."""

    key: CorpusKey
    version: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """Random, and chosen before the first write, so that a repeated write changes nothing."""
    created: int
    """Unix time in seconds."""
    documents: int
    tokens: int
    tokens_sha256: str
    tokenizer_fingerprint: str
    snapshot_bytes: int
    snapshot_checksum: str


class Pointer(msgspec.Struct, frozen=True):
    key: CorpusKey
    manifest: Manifest | None
    """None after a deletion, which tells a deleted corpus from one that a store without persistence forgot."""


class Store(ABC):
    """Every operation raises `DraftmeshError` with status 503 while the back end cannot be used."""

    @abstractmethod
    async def heartbeat(self, info: WorkerInfo) -> None:
        """Lists the worker for the next `HEARTBEAT_TTL_S` seconds."""

    @abstractmethod
    async def leave(self, info: WorkerInfo) -> None:
        """Unlists the worker at once."""

    @abstractmethod
    async def workers(self, model_name: str) -> list[WorkerInfo]:
        """The live workers, ordered by URL."""

    @abstractmethod
    async def pointers(self, model_name: str) -> list[Pointer]:
        """The state of every tenant's corpora, deleted ones included."""

    @abstractmethod
    async def publish(self, manifest: Manifest, snapshot: Path, *, replaces: str | None) -> None:
        """Makes `snapshot` current in one step, provided that the current version is still `replaces` (else 409)."""

    @abstractmethod
    async def delete(self, key: CorpusKey) -> bool:
        """Removes a corpus and its snapshot. False if there was none."""

    @abstractmethod
    async def aclose(self) -> None:
        """Releases connections."""

    @abstractmethod
    async def _download(self, manifest: Manifest, destination: Path) -> bool:
        """Copies the stored bytes, unchecked. False if they are gone."""

    async def manifests(self, model_name: str) -> dict[CorpusKey, Manifest]:
        """The current version of every tenant's corpora."""
        return {pointer.key: pointer.manifest for pointer in await self.pointers(model_name) if pointer.manifest}

    async def corpora(self, model_name: str, tenant: str = OPERATOR) -> list[Manifest]:
        """The current version of each corpus that a tenant may read, ordered by name."""
        manifests = await self.manifests(model_name)
        return [manifests[key] for key in readable(manifests, tenant).values()]

    async def current(self, key: CorpusKey) -> Manifest | None:
        return (await self.manifests(key.model_name)).get(key)

    async def current_version(self, key: CorpusKey) -> str | None:
        manifest = await self.current(key)
        return manifest.version if manifest else None

    async def fetch(self, manifest: Manifest, destination: Path) -> None:
        """Copies a snapshot to `destination`, which appears only if the copy is whole."""
        partial = destination.with_name(destination.name + ".partial")
        subject = f"Version {manifest.version} of the corpus {manifest.key.name!r}"
        with os_errors(f"write to {destination.parent}"):
            try:
                if not await self._download(manifest, partial):
                    raise DraftmeshError(f"{subject} is missing from the store, whole or in part.", status=404)
                if await asyncio.to_thread(file_checksum, partial) != manifest.snapshot_checksum:
                    raise DraftmeshError(f"{subject} is damaged in the store; ingest it again.", status=500)
                partial.replace(destination)
            finally:
                partial.unlink(missing_ok=True)


def readable(keys: Iterable[CorpusKey], tenant: str) -> dict[str, CorpusKey]:
    """By name, in order: the tenant's corpora, and the operator's that they do not hide. Outputs are never shared."""
    allowed = (key for key in keys if key.tenant == tenant or (key.tenant == OPERATOR and key.name != LEARNED))
    return {key.name: key for key in sorted(allowed, key=lambda key: (key.name, key.tenant == tenant))}


def not_found(name: str, param: str = "name") -> DraftmeshError:
    return DraftmeshError(f"There is no corpus {name!r}.", status=404, param=param, code="corpus_not_found")


def check_layout(stored: bytes | None, place: str) -> None:
    if stored is not None and stored.strip() != b"%d" % LAYOUT:
        raise DraftmeshError(
            f"The store at {place} has layout {stored.strip()[:20].decode(errors='replace')} and this release reads "
            f"layout {LAYOUT}; upgrade draftmesh or use another store.",
            status=503,
        )


def decode_record(data: bytes, kind: type[Record], place: str) -> Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DraftmeshError(f"The store's record {place} is damaged ({error}); remove it.", status=503) from None


def lost_race(key: CorpusKey) -> DraftmeshError:
    return DraftmeshError(
        f"The corpus {key.name!r} changed while this version was built; ingest again.",
        status=409,
        code=CORPUS_CHANGED,
    )
