"""The files of one model's cached prefixes, in format 1.

A page's key is the SHA-256 of the previous page's key and the page's 16 tokens, as int32. Before the first page stands
the SHA-256 of the scope. A part is named by its depth, which is its page's number from 1, that key, and its kind:

    page     The page's keys and values in the layers that keep every token.
    window   Those of the sliding layers.
    state    The recurrent layers' state at the end of the page. It marks a snapshot, so a model that has only sliding
             layers has empty ones.

The content is the bytes of the worker's memory, so a prefix that is read back has the bits that were computed. It is
cut into records of at most 4 MiB, at least one. A record has:

    8 bytes      "DMPREF01"
    16 bytes     XXH3-128 of the shelf's name, the file's name, the record's number and the rest of the record
    2 bytes      The length of the label, little-endian
    the label    For a page, the msgpack array [scope, previous key, tokens], from which KV events are made
    zeros        Up to byte 4,096
    the content  Padded with zeros to a multiple of 4,096 bytes

Files bypass the system's page cache where they can. It would hold a second copy of what the worker has in memory, and
filling it takes the processor many times as long as the write itself. Nothing is synced: after a power cut, the
checksum finds what was lost.
"""

import errno
import fcntl
import hashlib
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from draftmesh.services.worker.engine.page_pool import Kind
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.shared.prefix_folder import open_private

Bytes = NDArray[np.uint8]

MAX_SCOPE_CHARS = 512
"""A longer scope might not fit into a label."""
_MAGIC = b"DMPREF01"
_HEAD = struct.Struct("<8s16sH")
_CHECKED_FROM = 24
_BLOCK = 4096  # Direct I/O needs addresses, offsets and sizes that are multiples of the disk's block.
_RECORD_BYTES = 4 << 20
_PAGE_TOKEN_BYTES = 4 * PAGE_SIZE


class DamagedError(Exception):
    pass


class Label(msgspec.Struct, frozen=True, array_like=True, gc=False):
    scope: str
    previous: bytes
    tokens: bytes

    @property
    def key(self) -> bytes:
        return hashlib.sha256(self.previous + self.tokens).digest()


def scope_key(scope: str) -> bytes:
    return hashlib.sha256(f"scope {scope!a}".encode()).digest()


def part_name(kind: Kind, depth: int, key: bytes) -> str:
    return f"{depth}-{key.hex()}.{kind}"


class Chain:
    """The keys of one request's pages."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._keys = [scope_key(scope)]
        self._tokens = bytearray()

    def __len__(self) -> int:
        return len(self._keys) - 1

    def extend(self, tokens: bytes) -> None:
        self._tokens += tokens
        for depth in range(len(self) + 1, len(self._tokens) // _PAGE_TOKEN_BYTES + 1):
            self._keys.append(self.label(depth).key)

    def label(self, depth: int) -> Label:
        tokens = self._tokens[(depth - 1) * _PAGE_TOKEN_BYTES : depth * _PAGE_TOKEN_BYTES]
        return Label(self._scope, self._keys[depth - 1], bytes(tokens))

    def name(self, kind: Kind, depth: int) -> str:
        return part_name(kind, depth, self._keys[depth])


def file_bytes(content_bytes: int) -> int:
    return _padded(content_bytes) + _BLOCK * max(1, -(-content_bytes // _RECORD_BYTES))


def read_label(path: Path) -> Label | None:
    """Returns None unless the label is the one that the file's name promises."""
    try:
        with path.open("rb", buffering=0) as file:
            head = file.read(_BLOCK)
        magic, _, length = _HEAD.unpack_from(head)
        label = msgspec.msgpack.decode(head[_HEAD.size : _HEAD.size + length], type=Label)
    except (OSError, ValueError, struct.error, msgspec.DecodeError):
        return None
    return label if magic == _MAGIC and label.key.hex() in path.name else None


class RecordBuffer:
    """Carries parts between the cache's memory and files, one record at a time. Each thread needs its own."""

    def __init__(self) -> None:
        self._bytes = np.frombuffer(mmap.mmap(-1, _BLOCK + _RECORD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)

    def write(
        self, temporary: Path, path: Path, content: Bytes, label: Label | None, check: Callable[[], None]
    ) -> None:
        """Writes the file that is to become `path`. `check` runs between copying a record and writing it."""
        encoded = msgspec.msgpack.encode(label) if label else b""
        head = (_HEAD.pack(_MAGIC, b"", len(encoded)) + encoded).ljust(_BLOCK, b"\0")
        with _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
            for number, (piece, record) in enumerate(self._records(content)):
                record.data[:_BLOCK] = head
                record[_BLOCK : _BLOCK + len(piece)] = piece
                record[_BLOCK + len(piece) :] = 0
                check()
                record.data[len(_MAGIC) : _CHECKED_FROM] = _checksum(path, number, record)
                if _transfer(os.writev, descriptor, record) != len(record):
                    raise OSError(errno.ENOSPC, "The disk took only a part of a write")

    def read(self, path: Path, content: Bytes) -> None:
        """Only checked bytes reach `content`. Junk in a free page could hold a NaN, which attention does not mask."""
        with _opened(path, os.O_RDONLY) as descriptor:
            for number, (piece, record) in enumerate(self._records(content)):
                is_whole = _transfer(os.readv, descriptor, record) == len(record)
                if not is_whole or record[:_CHECKED_FROM].tobytes() != _MAGIC + _checksum(path, number, record):
                    raise DamagedError
                piece[:] = record[_BLOCK : _BLOCK + len(piece)]

    def _records(self, content: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        for start in range(0, max(1, len(content)), _RECORD_BYTES):
            piece = content[start : start + _RECORD_BYTES]
            yield piece, self._bytes[: _BLOCK + _padded(len(piece))]


def _padded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _checksum(path: Path, number: int, record: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(f"{path.parent.name}/{path.name}/{number}".encode())
    checksum.update(record[_CHECKED_FROM:].data)
    return checksum.digest()


def _transfer(call: Callable[[int, list[memoryview]], int], descriptor: int, record: Bytes) -> int:
    """A file system may accept direct I/O when a file is opened, and then refuse it for blocks of this size."""
    try:
        return call(descriptor, [record.data])
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return call(descriptor, [record.data])


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    try:
        descriptor = open_private(path, flags | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:  # That is how a file system refuses direct I/O.
            raise
        descriptor = open_private(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
