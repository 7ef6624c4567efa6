"""The header of a snapshot file. docs/reference/storage.md defines the format."""

import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from draftmesh.errors import DraftmeshError

MAGIC = b"DRAFTSAM"
VERSION = 1

_PREAMBLE = struct.Struct("<8sI")
_FIELDS = struct.Struct("<I32s5Q")
_CHECKSUM = struct.Struct("<Q")
_CHECKED_BYTES = _PREAMBLE.size + _FIELDS.size
HEADER_BYTES = _CHECKED_BYTES + _CHECKSUM.size


def damaged(cause: str) -> DraftmeshError:
    return DraftmeshError(f"The corpus snapshot is damaged ({cause}); ingest the corpus again.")


class Header(NamedTuple):
    vocab_size: int
    fingerprint: bytes
    tokens: int
    documents: int
    clones: int
    edges: int
    body_checksum: int

    @property
    def positions(self) -> int:
        """The length of the stored text: the tokens, one separator at the start, and one after each document."""
        return 1 + self.tokens + self.documents

    def pack(self) -> bytes:
        checked = _PREAMBLE.pack(MAGIC, VERSION) + _FIELDS.pack(*self)
        return checked + _CHECKSUM.pack(xxh3_64_intdigest(checked))

    @classmethod
    def unpack(cls, snapshot: memoryview) -> "Header":
        if snapshot[: len(MAGIC)] != MAGIC:
            raise DraftmeshError("This is not a corpus snapshot; `draftmesh ingest` makes one from documents.")
        if len(snapshot) < HEADER_BYTES:
            raise damaged("its header is cut short")
        _, version = _PREAMBLE.unpack_from(snapshot)
        if version != VERSION:
            raise DraftmeshError(
                f"The corpus snapshot has format version {version}, but this release reads version {VERSION}; "
                "ingest the corpus again."
            )
        if _CHECKSUM.unpack_from(snapshot, _CHECKED_BYTES) != (xxh3_64_intdigest(snapshot[:_CHECKED_BYTES]),):
            raise damaged("its header fails the checksum")
        return cls(*_FIELDS.unpack_from(snapshot, _PREAMBLE.size))
