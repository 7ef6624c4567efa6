"""A snapshot with correct checksums is refused, or drafts valid trees under every policy."""

import random
import struct
from array import array
from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_64_intdigest

from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.snapshot_header import HEADER_BYTES, Header
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from tests.cython_ext.drafting_reference import ids, write_snapshot

HEADER_FIELDS = struct.Struct("<12xI32s5Q")
POSITION_BYTES, CLONE_BYTES, EDGE_BYTES = 8, 20, 8
NODES = 24
DRAFTERS = [Drafter(policy=policy, learn=False, history_nodes=64) for policy in ("blend", "recency", "frequency")]


def seeds(folder: Path) -> list[bytes]:
    rng = random.Random(0)
    corpora = [
        [[1]],
        [[1, 2, 3, 1, 2, 4], [2, 3, 1]],
        [[token for follower in range(1, 25) for token in (0, follower)]],  # More followers than a state lists.
        [[rng.randrange(3) for _ in range(15)] for _ in range(3)],
        [[7] * 270],  # Longer than the longest match.
    ]
    return [write_snapshot(folder / "seed.sam", documents).read_bytes() for documents in corpora]


def mutated(data: bytes, rng: random.Random, scramble: Callable[[bytes], bytes]) -> bytes:
    """Returns `data` with one 32-bit word changed to a plausible value."""
    if not data or len(data) % 4:
        return scramble(data)
    words = array("i", data)
    place = rng.randrange(len(words))
    words[place] = rng.choice((words[place] ^ 1, ~words[place], rng.choice(words), rng.randint(-40, 40), 2**31 - 1))
    return words.tobytes()


def resealed(data: bytes) -> bytes:
    """Repairs the snapshot's checksums, so that a mutation reaches the loader's structural checks."""
    if len(data) < HEADER_BYTES:
        return data
    header, body = Header(*HEADER_FIELDS.unpack_from(data)), data[HEADER_BYTES:]
    edge_bytes = len(body) - header.positions * POSITION_BYTES - header.clones * CLONE_BYTES
    if edge_bytes >= 0 and edge_bytes % EDGE_BYTES == 0:  # Lets the sections grow and shrink.
        header = header._replace(edges=edge_bytes // EDGE_BYTES)
    return header._replace(body_checksum=xxh3_64_intdigest(body)).pack() + body


def check(data: bytes) -> bool:
    try:
        corpus = Corpus(resealed(data))
    except DraftmeshError:
        return False
    documents = list(corpus.iter_documents())
    assert (len(documents), sum(map(len, documents))) == (corpus.documents, corpus.tokens)
    text = ids([token for document in documents for token in document])
    for drafter in DRAFTERS:
        # The session is never closed, because closing adds to the history, and a finding must not depend on earlier
        # inputs.
        session = drafter.open(ids([]), corpora=[corpus])
        for piece in (text[:1], text[1:3], text[3:-2], text[::-3]):
            session.extend(piece)
            draft = session.propose(NODES)
            assert len(draft.tokens) <= NODES
            assert all(0 <= token < corpus.vocab_size for token in draft.tokens)
            assert all(-1 <= parent < node for node, parent in enumerate(draft.parents))
            assert all(0 <= score <= 1 for score in draft.scores)
            session.extend(ids(draft.tokens[:2]))  # Forged edges may draft tokens that are not in the text.
    return True
