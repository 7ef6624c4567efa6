"""The format of a snapshot file, version 1, and the code for its header.

A snapshot is one corpus: its tokens and their suffix automaton, in flat arrays that a worker maps and uses without
decoding. All integers are little-endian, and there is no padding.

    Part       Bytes                         Holds
    Header     96                            Identity, sizes and checksums
    Positions  8 * (1 + tokens + documents)  The text, and a suffix link for each of its prefixes
    Clones     20 * clones                   Every other state
    Edges      8 * edges                     The clones' transitions

The header's first 12 bytes mean the same in every version.

    Offset  Type      Field
    0       8 bytes   `DRAFTSAM`
    8       uint32    The format's version, 1
    12      uint32    The vocabulary's size
    16      32 bytes  The tokenizer's fingerprint
    48      uint64    Tokens, without separators
    56      uint64    Documents
    64      uint64    Clones, including the root
    72      uint64    Edges
    80      uint64    XXH3-64 of everything after the header
    88      uint64    XXH3-64 of bytes 0 to 87

The text is a separator (token -1), then each document followed by a separator. A separator matches nothing, not even
another one, so no match or draft crosses from one document into the next.

Each prefix of that text occurs once. Its state therefore has count 1 and a single edge, to the next position, and
needs no edge table. The remaining states are the clones: sets of strings that end at the same two or more places.

A state is an int32. A value `p >= 0` is position `p`; a negative value `s` is clone `~s`. The root, which holds the
empty string, is clone 0, or state -1. Every field below is an int32.

    Record    Field       Meaning
    Position  token       The token here
              link        The suffix link, which is always a clone
    Clone     length      The length of its longest string
              link        The suffix link, which is always a clone. The root links to itself
              count       How often its strings occur. For the root, the number of positions
              last        The position where their last occurrence ends
              first_edge  Its edges run from here to the next clone's first, or to the end
    Edge      token       Never a separator
              target      A state. Its count is how often `token` follows

A clone's first eight edges are its most frequent, in falling order; of equal counts, the one that occurs later comes
first. Any further edges are sorted by token. A passage that occurs twice adds 28 bytes for each of its tokens.

A snapshot holds at most 1,000,000,000 positions. Before it is used, its checksums and tokenizer are checked, and every
token, link and offset against its range. To append to one, or to move it to another format, its documents are built
again.
"""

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
