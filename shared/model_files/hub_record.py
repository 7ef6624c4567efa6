"""The record, in a repository's folder of the Hugging Face cache, of what we use there and what we fetched.

Other programs share the cache, and it does not say who fetched a file. So a file is claimed only after our download has
made it, together with its modification time. If it is deleted and another program fetches it again, the claim lapses.
"""

import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from draftmesh.errors import DraftmeshError

VERSION = 1
FILE_NAME = "draftmesh.json"
_PARTIAL = re.compile(r"(?P<blob>[^.]+)\.[0-9a-f]{8}\.incomplete")


class Usage(msgspec.Struct):
    """What one name, such as owner/repo:Q4_K_M, needs of the repository."""

    name: str
    files: dict[str, set[str]] = {}
    """The files by commit, whoever fetched them. They are noted before they are downloaded."""
    changed_at: float = 0.0
    unfinished_since: float | None = None
    """When the first download began that has not ended in an orderly way, and so may have left a partial file."""


class Record(msgspec.Struct):
    version: int = VERSION
    usages: dict[str, Usage] = {}
    """By `HubModel.key`."""
    fetched: dict[str, int] = {}
    """The links and blobs that we made, by their paths in the repository's folder, each with its `st_mtime_ns`."""


class _Versioned(msgspec.Struct):
    version: int


class RecordFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / FILE_NAME
        self._locks = folder.parent / ".locks" / folder.name

    def read(self) -> Record:
        try:
            data = self._path.read_bytes()
            if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
                raise DraftmeshError(f"{self._path} has version {version}, and needs a newer draftmesh.")
            return msgspec.json.decode(data, type=Record)
        except FileNotFoundError:
            return Record()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise DraftmeshError(
                f"Cannot read {self._path}, the record of what draftmesh fetched: {error}. If you delete it, the "
                "models stay usable, but `draftmesh rm` will leave their files."
            ) from None

    @contextmanager
    def editing(self) -> Iterator[Record]:
        with self._locked("draftmesh-record", fcntl.LOCK_EX):
            yield (record := self.read())
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, msgspec.json.encode(record, order="deterministic"), self._folder)

    def note_usage(self, key: str, name: str, commit: str, files: Iterable[str]) -> None:
        """A model must load even if the cache is read-only or the record unreadable. `rm` then removes less."""
        with suppress(OSError, DraftmeshError):
            if set(files) <= self.read().usages.get(key, Usage(name)).files.get(commit, set()):
                return
            with self.editing() as record:
                usage = record.usages.setdefault(key, Usage(name))
                usage.files.setdefault(commit, set()).update(files)
                usage.changed_at = time.time()

    @contextmanager
    def claiming(self, key: str, links: list[Path]) -> Iterator[None]:
        """Surrounds the download of `links`, which are missing, and claims what it made even if it fails."""
        blobs_before = {path.name for path in self._folder.glob("blobs/*")}
        being_fetched = {blob for blob in self.partial_files().values() if self.is_downloading(blob)}
        started_at = time.time()
        with suppress(OSError, DraftmeshError, KeyError), self.editing() as record:
            record.usages[key].unfinished_since = record.usages[key].unfinished_since or started_at
        is_finished = False
        try:
            yield
            is_finished = True
        finally:
            with suppress(OSError, DraftmeshError), self.editing() as record:
                for link in filter(Path.is_file, links):
                    if (blob := blob_of(link)).name not in being_fetched:
                        for path in (link,) if blob.name in blobs_before else (link, blob):
                            record.fetched[self._relative(path)] = path.lstat().st_mtime_ns
                if is_finished and (usage := record.usages.get(key)) and usage.unfinished_since == started_at:
                    usage.unfinished_since = None

    def owned(self, record: Record) -> set[Path]:
        """The links and blobs that are still as we fetched them."""
        paths = (path for pattern in ("snapshots/*/**/*", "blobs/*") for path in self._folder.glob(pattern))
        return {path for path in paths if record.fetched.get(self._relative(path)) == path.lstat().st_mtime_ns}

    def partial_files(self) -> dict[Path, str]:
        """Maps each partial download to the name of its blob. The hub's client never resumes these."""
        paths = self._folder.glob("blobs/*.incomplete")
        return {path: match["blob"] for path in paths if (match := _PARTIAL.fullmatch(path.name))}

    def is_downloading(self, blob: str) -> bool:
        """Whether any program holds the lock that the hub's client takes for a blob."""
        try:
            with (self._locks / f"{blob}.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Keeps `removing` out. Any number of processes may fetch at once."""
        with ExitStack() as stack:
            with suppress(OSError):  # The cache is read-only.
                stack.enter_context(self._locked("draftmesh-files", fcntl.LOCK_SH))
            yield

    @contextmanager
    def removing(self) -> Iterator[None]:
        """Raises `BlockingIOError` while a process is `fetching`."""
        with self._locked("draftmesh-files", fcntl.LOCK_EX | fcntl.LOCK_NB):
            yield

    @contextmanager
    def _locked(self, name: str, operation: int) -> Iterator[None]:
        self._locks.mkdir(parents=True, exist_ok=True)
        with (self._locks / f"{name}.lock").open("a+b") as file:
            fcntl.flock(file, operation)
            yield

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def blob_of(link: Path) -> Path:
    """Follows one link, since a blob may link on to a store that repositories share.

    On a file system without links, a snapshot holds the file itself.
    """
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def write_whole(path: Path, data: bytes, staging_folder: Path) -> None:
    """Replaces a file in one step, so that a full disk leaves the old one. All users of the cache may read it."""
    staged = staging_folder / f".staged-{secrets.token_hex(8)}"
    try:
        staged.write_bytes(data)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
