"""File operations that are safe against concurrent processes and crashes."""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import xxhash

from draftmesh.errors import DraftmeshError


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Turns an `OSError`, such as a full disk, into a `DraftmeshError` that starts "Cannot <action>"."""
    try:
        yield
    except OSError as error:
        raise DraftmeshError(f"Cannot {action}: {(error.strerror or str(error)).lower()}.", status=503) from None


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def private_folder(folder: Path) -> Path:
    """Creates `folder` if it is missing, and makes it accessible only to its owner."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        with suppress(OSError):  # The folder may be read-only, or belong to another user.
            folder.chmod(0o700)
    return folder


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def lock_folder(folder: Path, timeout_s: float) -> BinaryIO:
    """Takes an exclusive lock on `folder`, which lasts until the returned file is closed or the process dies."""
    file = open(private_folder(folder) / "lock", "ab", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                raise TimeoutError("another process holds its lock") from None
            time.sleep(0.01)


def replace_file(path: Path, data: bytes, *, durable: bool, mode: int = 0o600) -> None:
    """Replaces a file atomically. With `durable`, the new content is also flushed to survive a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        temporary.touch(mode)
        temporary.write_bytes(data)
        if durable:
            sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


@contextmanager
def partial_file(destination: Path) -> Iterator[Path]:
    """Yields a new, private file beside `destination`. It is deleted afterwards, unless the caller has renamed it."""
    path = destination.parent / f"{destination.name}.partial"
    with os_errors(f"write to {destination.parent}"):
        try:
            path.unlink(missing_ok=True)
            path.touch(0o600, exist_ok=False)
            yield path
        finally:
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def age_s(path: Path) -> float:
    return time.time() - path.stat().st_mtime
