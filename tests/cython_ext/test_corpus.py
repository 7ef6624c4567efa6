import random
import struct
from array import array

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.snapshot_header import HEADER_BYTES, Header
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from tests.cython_ext.drafting_reference import (
    FINGERPRINT,
    VOCAB,
    build_corpus,
    corpus_matches,
    ids,
    random_text,
    write_snapshot,
)

DOCUMENTS = [[1, 2, 3, 1, 2, 4], [2, 3, 1], list(range(20))]


@pytest.fixture
def snapshot(tmp_path):
    return write_snapshot(tmp_path / "corpus.sam", DOCUMENTS).read_bytes()


def forged(snapshot, words=None, **fields):
    """The snapshot with other header fields or body words, under correct checksums."""
    body = array("i", snapshot[HEADER_BYTES:])
    for place, value in (words or {}).items():
        body[place] = value
    header = Header.unpack(memoryview(snapshot))._replace(body_checksum=xxh3_64_intdigest(body), **fields)
    return header.pack() + body.tobytes()


@pytest.mark.parametrize("alphabet", [2, 3, 12, 60, 900])
@pytest.mark.parametrize("seed", range(4))
def test_matches_and_counts_agree_with_brute_force(tmp_path, seed, alphabet):
    rng = random.Random(seed)
    documents = []
    for _ in range(rng.randint(1, 8)):
        documents.append(random_text(rng, rng.randint(1, 350), alphabet, documents))
    documents.append(rng.choice(documents))
    corpus = build_corpus(tmp_path, documents)
    assert [list(document) for document in corpus.iter_documents()] == documents
    for _ in range(30):
        document = rng.choice(documents)
        context = document[: rng.randint(0, len(document))] + random_text(rng, rng.choice([0, 9]), alphabet, documents)
        assert corpus.matches(ids(context)) == corpus_matches(documents, context)


def test_a_corpus_of_many_write_batches_keeps_its_counts(tmp_path):
    text = np.random.default_rng(0).integers(0, 4, 300_000, dtype=np.int32)
    corpus = build_corpus(tmp_path, [text.tolist()])
    for end in (50, 150_000, 299_990):
        context = text[end - 7 : end]
        assert corpus.matches(context)[0] == corpus_matches([text.tolist()], context.tolist())[0]


def test_a_long_run_of_one_token(tmp_path):
    corpus = build_corpus(tmp_path, [[7] * 300_000])
    assert corpus.matches(ids([7] * 1000))[0] == (256, 300_000 - 255, 1, [(7, 300_000 - 256)])


def test_pieces_empty_documents_and_refused_tokens_leave_no_trace(tmp_path, snapshot):
    builder = CorpusBuilder(FINGERPRINT, VOCAB)
    for document in DOCUMENTS:
        builder.end_document()
        builder.end_document()
        builder.extend(ids([]))
        for token in document:
            builder.extend(np.frombuffer(ids([token]).tobytes(), np.int32))
        for bad, cause in [(-1, "-1 is negative"), (VOCAB, "outside the vocabulary")]:
            with pytest.raises(DraftmeshError, match=cause):
                builder.extend(ids([5, bad]))
    assert builder.write(tmp_path / "pieces.sam") == len(snapshot)
    assert (tmp_path / "pieces.sam").read_bytes() == snapshot
    assert (builder.tokens, builder.documents) == (29, 3)
    with pytest.raises(RuntimeError, match="was written"):
        builder.extend(ids([1]))


def test_a_builder_survives_a_path_that_cannot_be_written(tmp_path):
    builder = CorpusBuilder(FINGERPRINT, VOCAB)
    builder.extend(ids([1, 2]))
    with pytest.raises(DraftmeshError, match=r"Cannot write .*No such file"):
        builder.write(tmp_path / "missing" / "corpus.sam")
    builder.write(tmp_path / "corpus.sam")
    assert Corpus.open(tmp_path / "corpus.sam").tokens == 2


def test_rewriting_a_path_leaves_an_open_corpus_alone(tmp_path):
    old = build_corpus(tmp_path, DOCUMENTS)
    assert build_corpus(tmp_path, []).matches(ids([1])) == []
    assert old.matches(ids([1])) == corpus_matches(DOCUMENTS, [1])
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.sam"]


def test_format_version_1_is_as_documented(tmp_path):
    positions = [-1, -1, 5, -2, 6, -1, -1, -1, 5, -2, 7, -1, -1, -1]
    clones = [0, -1, 7, 6, 0, 1, -1, 2, 4, 3]
    edges = [5, -2, 7, 5, 6, 2, 7, 5, 6, 2]
    body = struct.pack("<34i", *positions, *clones, *edges)
    fields = (b"DRAFTSAM", 1, VOCAB, bytes.fromhex(FINGERPRINT), 4, 2, 2, 5, xxh3_64_intdigest(body))
    header = struct.pack("<8sII32s5Q", *fields)
    expected = header + struct.pack("<Q", xxh3_64_intdigest(header)) + body
    assert write_snapshot(tmp_path / "corpus.sam", [[5, 6], [5, 7]]).read_bytes() == expected
    corpus = Corpus(expected, FINGERPRINT)
    assert (corpus.tokens, corpus.documents, corpus.vocab_size, corpus.nbytes) == (4, 2, VOCAB, 232)
    assert corpus.tokenizer_fingerprint == FINGERPRINT


def test_a_writable_or_unaligned_buffer_is_copied(snapshot):
    writable = bytearray(snapshot)
    corpora = [Corpus(writable), Corpus(memoryview(b"x" + snapshot)[1:])]
    writable[:] = bytes(len(writable))
    for corpus in corpora:
        assert corpus.matches(ids([1, 2])) == corpus_matches(DOCUMENTS, [1, 2])


def test_each_refusal_names_its_cause(tmp_path, snapshot):
    (tmp_path / "empty").touch()
    for attempt, cause in [
        (lambda: Corpus(snapshot, "cd" * 32), "another tokenizer"),
        (lambda: Corpus(b'{"text": "a document"}'), "not a corpus snapshot"),
        (lambda: Corpus(snapshot[:8] + b"\2" + snapshot[9:]), "format version 2"),
        (lambda: Corpus(forged(snapshot, tokens=2**63)), "impossible sizes"),
        (lambda: Corpus.open(tmp_path / "empty"), "not a corpus snapshot"),
        (lambda: Corpus.open(tmp_path / "missing"), "No such file"),
        (lambda: CorpusBuilder("abc", VOCAB), "64 hex digits"),
        (lambda: CorpusBuilder(FINGERPRINT, 0), "vocabulary"),
    ]:
        with pytest.raises(DraftmeshError, match=cause):
            attempt()


def test_every_cut_and_every_flipped_byte_is_refused(snapshot):
    for place in range(len(snapshot)):
        for broken in (snapshot[:place], snapshot[:place] + bytes([snapshot[place] ^ 1]) + snapshot[place + 1 :]):
            with pytest.raises(DraftmeshError):
                Corpus(broken)


def test_a_cycle_of_links_is_refused(snapshot):
    second_clone = 2 * Header.unpack(memoryview(snapshot)).positions + 5
    with pytest.raises(DraftmeshError, match="inconsistent"):
        Corpus(forged(snapshot, {second_clone + 1: ~1}))


def test_a_forged_snapshot_is_refused_or_drafts_a_valid_tree(snapshot):
    header = Header.unpack(memoryview(snapshot))
    values = [-(2**31), -header.clones - 1, -header.clones, -2, -1, 0, 1, 2**31 - 1, VOCAB]
    values += [header.positions - 2, header.positions - 1, header.positions, header.edges, header.edges + 1]
    drafter, accepted = Drafter(), 0
    for place in range((len(snapshot) - HEADER_BYTES) // 4):
        for value in values:
            try:
                corpus = Corpus(forged(snapshot, {place: value}))
            except DraftmeshError:
                continue
            accepted += 1
            assert sum(map(len, corpus.iter_documents())) == corpus.tokens
            session = drafter.open(ids([]), corpora=[corpus])
            for document in DOCUMENTS:
                draft = session.propose(32)
                assert all(0 <= token < VOCAB for token in draft.tokens)
                assert all(0 <= score <= 1 for score in draft.scores)
                session.extend(ids(document))
    assert accepted
