"""The folder of --cache-dir, in which a host's workers keep cached prefixes under one size cap.

    prefixes-1/                 Private to its owner. Nothing beside it is touched. Another layout takes another number.
        lock                    Held for every change but a file's time, so reading needs no lock.
        ledger                  The bytes in all parts, and the time of the last erasure in ns, as two little-endian
                                int64. The size may be too high after a crash, until the next count.
        writing                 The part that the lock's holder is writing.
        MODEL-FINGERPRINT/      A shelf, named by a hash of the model's name and one of all that its bits depend on.
            name                The model's name.
            DEPTH-KEY.KIND      A part, whose content the worker's `engine/disk/files.py` describes.

A part's modification time is the arrival of the last request that used it. A request marks its whole prefix, and among
equal times the deepest part is evicted first. So a prefix never goes before its continuations.

Only files with these names are ever deleted.
"""

import hashlib
import os
import re
import shutil
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.files import is_disk_full, lock_folder, os_errors

PART_NAME = re.compile(r"([0-9]+)-([0-9a-f]{64})\.(page|window|state)")
_SHELF_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}")
_LEDGER = struct.Struct("<qq")
_LOCK_TIMEOUT_S = 20.0
_EVICTED_SHARE = 0.05  # Eviction lists the whole folder, so it frees this much more than is needed.
_SPARED_BYTES, _SPARED_SHARE = 1 << 30, 0.05  # The cache leaves the lesser of these free on its disk.

open_private = partial(os.open, mode=0o600)


@dataclass(frozen=True, kw_only=True)
class DiskCacheSettings:
    cache_dir: str | None = None
    """Keep long prompts and their KV cache in this folder, so that they outlast a restart, unload or eviction."""
    disk_cache_gb: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 20.0
    """The most disk space in --cache-dir, for all models and workers together."""


class NotKeptError(Exception):
    """A part was left out on purpose: it does not fit, its prefix is gone, or its request preceded an erasure."""


class Usage(NamedTuple):
    model_name: str
    pages: int
    size_bytes: int
    used_s: float


class _Stored(NamedTuple):
    """The fields are in the order of eviction."""

    used_ns: int
    height: int
    is_page: bool
    size: int
    path: str


class PrefixFolder:
    def __init__(self, cache_dir: str) -> None:
        self.root = Path(cache_dir).expanduser().absolute() / "prefixes-1"

    def prepare(self) -> None:
        """Creates the folder, or refuses one that cannot be used. A full disk is no reason, since that may pass."""
        with os_errors(f"use --cache-dir {self.root.parent}"):
            try:
                self._make_private()
                os.close(open_private(self.root / "lock", os.O_WRONLY | os.O_CREAT))
            except OSError as error:
                if not is_disk_full(error):
                    raise

    def shelf(self, model_name: str, fingerprint: str) -> Path:
        return self.root / f"{_digest(model_name)[:16]}-{_digest(fingerprint)[:32]}"

    def size_bytes(self) -> int:
        return max(0, self._read_ledger()[0])

    def usage(self) -> list[Usage]:
        """Describes each shelf that has parts, most recently used first."""
        found = []
        with os_errors(f"read {self.root}"):
            for shelf in self._shelves():
                name = "?"
                with suppress(FileNotFoundError):
                    name = (shelf / "name").read_text("utf-8", "replace")
                if parts := list(_parts(shelf)):
                    pages, size = sum(part.is_page for part in parts), sum(part.size for part in parts)
                    found.append(Usage(name, pages, size, max(parts).used_ns / 1e9))
        return sorted(found, key=lambda usage: -usage.used_s)

    @contextmanager
    def adding(
        self, path: Path, size: int, *, model_name: str, parent: Path | None, used_ns: int, cap_bytes: int
    ) -> Iterator[Path]:
        """Makes room for a part, and yields the file to write. It becomes `path` if the block ends without an error."""
        self._make_private()
        with lock_folder(self.root, _LOCK_TIMEOUT_S):
            total, erased_ns = self._read_ledger()
            if used_ns <= erased_ns <= time.time_ns() or (parent and not parent.exists()):
                raise NotKeptError
            disk = shutil.disk_usage(self.root)
            free = disk.free - min(_SPARED_BYTES, int(_SPARED_SHARE * disk.total)) if disk.total else cap_bytes
            if total < 0 or total + size > cap_bytes or size > free:
                # The parent's time may be earlier than `used_ns`, if the file system has rounded it.
                before_ns = min(used_ns, parent.stat().st_mtime_ns) if parent else used_ns
                total, limit = self._evict(cap_bytes - size, free - size, before_ns)
                if total > limit:
                    self._write_ledger(total, erased_ns)
                    raise NotKeptError
            self._write_ledger(total + size, erased_ns)
            temporary = self.root / "writing"
            try:
                if not (path.parent / "name").exists():
                    path.parent.mkdir(0o700, exist_ok=True)
                    with open(path.parent / "name", "wb", opener=open_private) as file:
                        file.write(model_name.encode(errors="replace"))
                yield temporary
                os.utime(temporary, ns=(used_ns, used_ns))
                temporary.replace(path)
            except BaseException:
                temporary.unlink(missing_ok=True)
                self._write_ledger(total, erased_ns)
                raise

    def tidy(self, cap_bytes: int) -> None:
        """Corrects what a killed writer has left, and applies a cap that may be lower than the last one."""
        self._make_private()
        with lock_folder(self.root, _LOCK_TIMEOUT_S):
            (self.root / "writing").unlink(missing_ok=True)
            self._write_ledger(self._evict(cap_bytes, cap_bytes, time.time_ns())[0], self._read_ledger()[1])

    def discard(self, paths: list[Path]) -> None:
        with lock_folder(self.root, _LOCK_TIMEOUT_S):
            total, erased_ns = self._read_ledger()
            for path in paths:
                with suppress(FileNotFoundError):
                    size = path.stat().st_size
                    path.unlink()
                    total -= size
            self._write_ledger(total, erased_ns)

    def erase(self, model_name: str | None = None) -> int:
        """Deletes the parts of one model, whatever its weights were, or of all. Returns their size.

        Requests that have arrived by now write nothing more, in any process.
        """
        prefix, freed = "" if model_name is None else _digest(model_name)[:16], 0
        with os_errors(f"erase the prefix cache in {self.root}"):
            if not self.root.exists():
                return 0
            with lock_folder(self.root, _LOCK_TIMEOUT_S):
                (self.root / "writing").unlink(missing_ok=True)
                for shelf in self._shelves(prefix):
                    for part in sorted(_parts(shelf)):
                        Path(part.path).unlink(missing_ok=True)
                        freed += part.size
                    (shelf / "name").unlink(missing_ok=True)
                    with suppress(OSError):  # Somebody else's file keeps the folder.
                        shelf.rmdir()
                left = sum(part.size for shelf in self._shelves() for part in _parts(shelf))
                self._write_ledger(left, time.time_ns())
        return freed

    def _make_private(self) -> None:
        if not self.root.exists():
            self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.root.mkdir(0o700, exist_ok=True)
        status = self.root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise DraftmeshError(f"{self.root} would hold prompts, so it must be this user's own folder, and no link.")
        if status.st_mode & 0o077:
            self.root.chmod(0o700)

    def _evict(self, cap_bytes: int, growth_bytes: int, before_ns: int) -> tuple[int, int]:
        """Deletes parts last used before `before_ns`, until the cache is within the cap and can grow as much.

        Returns the size that is left, and the limit. A negative `growth_bytes` makes the cache shrink by that much.
        """
        parts = [part for shelf in self._shelves() for part in _parts(shelf)]
        total, now_ns = sum(part.size for part in parts), time.time_ns()
        limit = min(cap_bytes, total + growth_bytes)
        if total > limit:
            # Times in the future come from a clock that was wrong. They go first, or they would stay for ever.
            for part in sorted(parts, key=lambda part: (part.used_ns <= now_ns, part)):
                if total <= limit * (1 - _EVICTED_SHARE) or before_ns <= part.used_ns <= now_ns:
                    break
                Path(part.path).unlink(missing_ok=True)
                total -= part.size
        return total, limit

    def _shelves(self, prefix: str = "") -> list[Path]:
        paths = self.root.iterdir() if self.root.exists() else ()
        named = (path for path in paths if _SHELF_NAME.fullmatch(path.name) and path.name.startswith(prefix))
        return [path for path in named if path.is_dir() and not path.is_symlink()]

    def _read_ledger(self) -> tuple[int, int]:
        """A negative size means that it is unknown."""
        try:
            total, erased_ns = _LEDGER.unpack_from((self.root / "ledger").read_bytes())
        except (OSError, struct.error):
            return -1, 0
        return total, erased_ns

    def _write_ledger(self, total: int, erased_ns: int) -> None:
        """Overwrites the file in place, which most file systems can do when they are full."""
        descriptor = open_private(self.root / "ledger", os.O_WRONLY | os.O_CREAT)
        try:
            os.write(descriptor, _LEDGER.pack(total, erased_ns))
        finally:
            os.close(descriptor)


def mark_used(path: Path, used_ns: int) -> bool:
    """Returns whether the part exists. If a later request has used it, it keeps that time."""
    try:
        if not used_ns <= path.stat().st_mtime_ns <= time.time_ns():
            os.utime(path, ns=(used_ns, used_ns))
    except FileNotFoundError:
        return False
    return True


def latest_depth(shelf: Path) -> int:
    """Returns the length, in pages, of the shelf's most recently used prefix."""
    return max(((part.used_ns, -part.height) for part in _parts(shelf)), default=(0, 0))[1]


def _parts(shelf: Path) -> Iterator[_Stored]:
    with suppress(FileNotFoundError), os.scandir(shelf) as entries:
        for entry in entries:
            if (name := PART_NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield _Stored(status.st_mtime_ns, -int(name[1]), name[3] == "page", status.st_size, entry.path)


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()
