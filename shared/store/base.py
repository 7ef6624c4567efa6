"""The store's records, and the interface that the folder store and the Redis store implement."""

import asyncio
import hashlib
import re
import time
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Generic, TypeVar

import msgspec
import structlog
import xxhash

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.files import file_checksum, partial_file
from draftmesh.shared.wire import WorkerInfo

LAYOUT = 1
"""The version of the store's layout: its keys, files and records."""
OPERATOR = ""
"""The tenant who runs the mesh, and may share corpora and a head with all others."""
LEARNED = "learned"
"""The name of the corpus that `--learn` keeps for each tenant."""
CORPUS_CHANGED = "corpus_changed"
"""The error code that a publisher gets when another has published the same corpus first."""
HEAD_CHANGED = "head_changed"
"""The same, for a head."""
HEARTBEAT_TTL_S = 5.0
STAGING_TTL_S = 60.0
"""How long a staged snapshot is kept after its publisher has stopped writing to it."""
FORGET_WORKER_S = 3600
RESTORE_WAIT_S = 30.0
"""How long workers get to put back a corpus that the store has lost."""
GENERATION_PATTERN = r"\A([0-9a-f]{32})?\Z"
_MAX_NAME_CHARS = 128
_CHECKSUMMED = re.compile(rb'(.*),"checksum":"([0-9a-f]{16})"}', re.DOTALL)
_CHECK_SHARE = 0.01  # The largest share of the time that re-verifying one snapshot's checksum may take.

Record = TypeVar("Record")

log = structlog.get_logger()


def safe_id(*names: str) -> str:
    """A hash of names that is safe in a path or a Redis key."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


class CorpusKey(msgspec.Struct, frozen=True, kw_only=True, order=True):
    """Names a corpus. A tenant's head has such a key too, with a fixed name."""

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


class Artifact(msgspec.Struct, frozen=True, kw_only=True):
    """What the manifests of corpora and of heads have in common. Only the flags ever change."""

    noun: ClassVar[str]
    plural: ClassVar[str]
    remedy: ClassVar[str]
    """What a user does about an artifact that is damaged."""

    key: CorpusKey
    version: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """A random id, chosen before the first write, so that repeating a write changes nothing."""
    created: int
    """Unix time in seconds."""
    snapshot_bytes: int
    snapshot_checksum: str
    shared: bool = False
    """Whether every tenant may draft from the artifact. Only the operator's can be shared."""
    active: bool = True
    """False if the artifact is stored but not drafted from."""
    damaged: bool = False
    """The stored snapshot failed its checksum, so a worker that has an intact copy should put it back."""

    @property
    def title(self) -> str:
        """The artifact as a sentence names it."""
        return f"the {self.noun}"

    def lost_race(self) -> DraftmeshError:
        """The error for a publisher of this version whom another has overtaken."""
        raise NotImplementedError


class Manifest(Artifact, frozen=True, kw_only=True):
    """One version of a corpus."""

    noun = "corpus"
    plural = "corpora"
    remedy = "ingest it again"

    documents: int
    tokens: int
    tokens_sha256: str
    tokenizer_fingerprint: str
    from_up: bool = False
    """Whether `up --corpus` published this version."""

    @property
    def title(self) -> str:
        return f"the corpus {self.key.name!r}"

    def lost_race(self) -> DraftmeshError:
        return lost_race(self.key)


class HeadManifest(Artifact, frozen=True, kw_only=True):
    """One version of a trained head. Its snapshot is the head's file."""

    noun = "head"
    plural = "heads"
    remedy = "train or import it again"

    training_tokens: int
    hit_rate: float
    from_traffic: bool = False
    """Whether `up --train` published this version."""
    uploaded: bool = False
    """Whether this version came through the API, so that its tenant has had the file."""

    def lost_race(self) -> DraftmeshError:
        return DraftmeshError("Another head was published in the meantime.", status=409, code=HEAD_CHANGED)


Stored = TypeVar("Stored", bound=Artifact)


class Pointer(msgspec.Struct, Generic[Stored], frozen=True, omit_defaults=True):
    key: CorpusKey
    manifest: Stored | None
    """None is a tombstone, which distinguishes a deleted artifact from one that the store has lost."""
    generation: Annotated[str, msgspec.Meta(pattern=GENERATION_PATTERN)] = ""
    """The id of a head's last deletion, which later versions keep. It is empty before the first, and for a corpus."""


def encode_pointer(pointer: Pointer[Stored]) -> bytes:
    """Encodes a pointer as JSON that ends in a checksum, because JSON with a corrupted digit would still decode."""
    head = msgspec.json.encode(pointer).removesuffix(b"}")
    return b'%b,"checksum":"%016x"}' % (head, xxhash.xxh3_64_intdigest(head))


class Artifacts(ABC, Generic[Stored]):
    """The part of a store that holds one kind of artifact: a pointer to each current version, and its snapshot.

    Every operation raises `DraftmeshError` with status 503 while the store is unavailable.
    """

    def __init__(self, kind: type[Stored]) -> None:
        self.kind = kind
        self._pointer_type: type[Pointer[Stored]] = Pointer[kind]  # type: ignore[valid-type]
        self._logged: set[str] = set()
        self._damaged_pointers: set[str] = set()
        self._checks: dict[str, tuple[float, bool]] = {}
        """Maps a version to the time at which its last check expires, and to whether its snapshot was intact."""

    @abstractmethod
    async def pointers(self, model_name: str) -> list[Pointer[Stored]]:
        """The state of every tenant's artifacts, deleted ones included. Damaged records are logged and left out."""

    @abstractmethod
    async def every_key(self) -> list[CorpusKey]:
        """Returns the keys of all artifacts of this kind, for every model and tenant."""

    @abstractmethod
    async def publish(self, manifest: Stored, snapshot: Path, *, replaces: str | None, generation: str = "") -> None:
        """Makes `snapshot` current in one step, provided that the current version is still `replaces` (else 409).

        The pointer's generation must also still be `generation`. If `replaces` is the manifest's own version, a worker
        is restoring it. That also succeeds when the store has no record of the artifact.
        """

    @abstractmethod
    async def update_flags(self, manifest: Stored, **flags: bool) -> Stored | None:
        """Changes the current version's flags, and returns the new manifest, or None if `manifest` is not current."""

    @abstractmethod
    async def delete(self, key: CorpusKey, *, only: str | None = None, generation: str = "") -> bool:
        """Removes an artifact and its snapshot. Returns False if there is none, or if its version is not `only`.

        A new `generation` is recorded even if there is nothing to remove, unless `only` is given.
        """

    @abstractmethod
    async def restore_tombstone(self, tombstone: Pointer[Stored]) -> None:
        """Writes the tombstone, unless the store has an intact pointer for its key."""

    @abstractmethod
    async def _download(self, manifest: Stored, destination: Path) -> bool:
        """Copies the stored snapshot without verifying it. Returns False if the snapshot is missing."""

    @abstractmethod
    async def _checksum(self, manifest: Stored) -> str | None:
        """Computes the checksum of the stored snapshot, or returns None if the snapshot is missing."""

    async def manifests(self, model_name: str) -> dict[CorpusKey, Stored]:
        """The current version of every tenant's artifacts."""
        return {pointer.key: pointer.manifest for pointer in await self.pointers(model_name) if pointer.manifest}

    async def checked(self, manifest: Stored) -> Stored:
        """Verifies the snapshot's checksum and updates `damaged`, which makes workers restore it."""
        started_s = time.monotonic()
        self._checks = {version: check for version, check in self._checks.items() if check[0] > started_s}
        if manifest.version not in self._checks or self._checks[manifest.version][1] == manifest.damaged:
            intact = await self._checksum(manifest) == manifest.snapshot_checksum
            self._checks[manifest.version] = started_s + (time.monotonic() - started_s) / _CHECK_SHARE, intact
            if intact == manifest.damaged:
                with suppress(DraftmeshError):  # A read-only store cannot record the flag.
                    if not await self.update_flags(manifest, damaged=not intact):
                        return manifest  # The version has just been replaced.
                return msgspec.structs.replace(manifest, damaged=not intact)
        return manifest

    async def has_damaged_pointer(self, key: CorpusKey) -> bool:
        self._damaged_pointers.discard(key.id)
        await self.pointers(key.model_name)
        return key.id in self._damaged_pointers

    async def pointer(self, key: CorpusKey) -> Pointer[Stored] | None:
        return next((each for each in await self.pointers(key.model_name) if each.key == key), None)

    async def current(self, key: CorpusKey) -> Stored | None:
        return (await self.manifests(key.model_name)).get(key)

    async def current_version(self, key: CorpusKey) -> str | None:
        manifest = await self.current(key)
        return manifest.version if manifest else None

    async def fetch(self, manifest: Stored, destination: Path, *, damaged_too: bool = False) -> None:
        """Copies a snapshot to `destination`, which appears only if its checksum matches or `damaged_too` is set.

        A missing or damaged snapshot is flagged in the store, so that a worker restores it.
        """
        with partial_file(destination) as partial:
            found = await self._download(manifest, partial)
            if damaged_too or (found and await asyncio.to_thread(file_checksum, partial) == manifest.snapshot_checksum):
                partial.replace(destination)
                return
        with suppress(DraftmeshError):
            await self.update_flags(manifest, damaged=True)
        subject = f"Version {manifest.version} of {manifest.title}"
        if not found:
            raise DraftmeshError(f"{subject} is missing from the store, whole or in part.", status=404)
        raise DraftmeshError(f"{subject} is damaged in the store; {manifest.remedy}.", status=500)

    def _decode(self, data: bytes, kind: type[Record], place: str) -> Record | None:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, DraftmeshError):
            self._log_damage(place)
            return None

    def _decode_pointer(self, data: bytes, corpus_id: str, place: str) -> Pointer[Stored] | None:
        """Decodes a pointer, or returns None if it is damaged.

        A record may lack the checksum, so its key is also checked against the `corpus_id` that it is stored under.
        """
        pointer, parts = self._decode(data, self._pointer_type, place), _CHECKSUMMED.fullmatch(data)
        if (
            not pointer
            or (parts and xxhash.xxh3_64_intdigest(parts[1]) != int(parts[2], 16))
            or pointer.key.id != corpus_id
            or (pointer.manifest and pointer.manifest.key != pointer.key)
        ):
            self._log_damage(place)
            self._damaged_pointers.add(corpus_id)
            return None
        self._damaged_pointers.discard(corpus_id)
        return pointer

    def _log_damage(self, place: str) -> None:
        if place not in self._logged:
            self._logged.add(place)
            log.warning(f"skipping a damaged {self.kind.noun} record in the store; {self.kind.remedy}", record=place)


class Store(Artifacts[Manifest]):
    """The whole store. Its own artifacts are the corpora."""

    heads: Artifacts[HeadManifest]
    """Heads are kept apart, where a release that does not know them never looks."""
    reconnect_s = 0.0
    """How long live workers may take to register again after the store has lost all its data."""

    @abstractmethod
    async def secret(self, offered: str) -> str:
        """Returns the mesh's secret. If the store has none, it stores `offered` and returns that."""

    @abstractmethod
    async def replace_secret(self, secret: str) -> None: ...

    @abstractmethod
    async def heartbeat(self, info: WorkerInfo) -> None:
        """Lists the worker for the next `HEARTBEAT_TTL_S` seconds."""

    @abstractmethod
    async def leave(self, info: WorkerInfo) -> None:
        """Removes the worker from the live workers at once, without waiting for its heartbeat to expire."""

    @abstractmethod
    async def workers(self, model_name: str) -> list[WorkerInfo]:
        """The live workers, ordered by URL."""

    @abstractmethod
    async def every_worker(self) -> list[WorkerInfo]:
        """The live workers of all models, ordered by URL. In a very large Redis, a new model takes several calls."""

    @abstractmethod
    async def last_worker_urls(self, model_name: str) -> list[str]:
        """Returns the URLs of live and recently live workers.

        These may still be running while the store cannot record their heartbeats.
        """

    @abstractmethod
    async def aclose(self) -> None:
        """Releases connections."""

    async def corpora(self, model_name: str, tenant: str = OPERATOR) -> list[Manifest]:
        """The current version of each corpus that a tenant may read, ordered by name."""
        manifests = await self.manifests(model_name)
        return [manifests[key] for key in readable(manifests, tenant).values()]

    async def resolved(self, key: CorpusKey) -> CorpusKey:
        """Returns `key` with its name spelled as the store has it, or normalized if the corpus is new."""
        names = readable(await self.manifests(key.model_name), key.tenant)
        return msgspec.structs.replace(key, name=stored_name(key.name, names))

    async def is_being_restored(self, key: CorpusKey) -> bool:
        """Whether the store has lost a corpus, or its snapshot, while a worker still has it and will put it back."""

        async def is_lost() -> bool:
            pointer = await self.pointer(key)
            return pointer is None or bool(pointer.manifest and pointer.manifest.damaged)

        if not await is_lost():
            return False
        if not await self.workers(key.model_name):
            await asyncio.sleep(self.reconnect_s)
        return any(key.id in worker.corpus_ids for worker in await self.workers(key.model_name)) and await is_lost()

    async def await_restoration(self, key: CorpusKey) -> bool:
        """Waits while workers restore a lost corpus, and returns False on a timeout.

        Call it before building on a corpus's current version.
        """
        deadline_s = time.monotonic() + RESTORE_WAIT_S
        while await self.is_being_restored(key):
            if time.monotonic() > deadline_s:
                return False
            await asyncio.sleep(0.2)
        return True


def normal_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def stored_name(name: str, stored: Collection[str]) -> str:
    """Returns the name in `stored` that equals `name` after normalization, or else `name` normalized.

    The stored names are normalized for the comparison too, since a store may hold some that are not.
    """
    if name in stored:
        return name
    normal = normal_name(name)
    return normal if normal in stored else next((each for each in stored if normal_name(each) == normal), normal)


def readable(manifests: Mapping[CorpusKey, Manifest], tenant: str) -> dict[str, CorpusKey]:
    """Returns the corpora that a tenant may read, sorted by name.

    The tenant's own corpus hides a shared one of the same name.
    """
    allowed = (key for key, manifest in manifests.items() if key.tenant == tenant or is_shared_with_tenants(manifest))
    return {key.name: key for key in sorted(allowed, key=lambda key: (key.name, key.tenant == tenant))}


def is_shared_with_tenants(manifest: Artifact) -> bool:
    """Whether every tenant may draft from the corpus or head."""
    return manifest.shared and manifest.active and manifest.key.tenant == OPERATOR and manifest.key.name != LEARNED


def require_shareable(key: CorpusKey) -> None:
    if key.tenant != OPERATOR:
        raise DraftmeshError("Only the operator's corpora can be shared.", status=403, param="shared")
    if key.name == LEARNED:
        raise DraftmeshError("Learned outputs are never shared.", param="shared")


def read_secret(stored: bytes | None) -> str | None:
    """Decodes a stored secret, or returns None if it is missing or damaged."""
    return stored.decode() if stored and re.fullmatch(rb"[0-9a-f]{64}", stored) else None


def not_found(name: str, param: str = "name") -> DraftmeshError:
    return DraftmeshError(f"There is no corpus {name!r}.", status=404, param=param, code="corpus_not_found")


def check_layout(stored: bytes | None, place: str) -> None:
    if stored is not None and stored.strip() != b"%d" % LAYOUT:
        raise DraftmeshError(
            f"The store at {place} has layout {stored.strip()[:20].decode(errors='replace')} and this release reads "
            f"layout {LAYOUT}; upgrade draftmesh or use another store.",
            status=503,
        )


def lost_race(key: CorpusKey) -> DraftmeshError:
    return DraftmeshError(
        f"The corpus {key.name!r} changed while this version was built; ingest again.",
        status=409,
        code=CORPUS_CHANGED,
    )
