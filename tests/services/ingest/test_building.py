import hashlib
import json
import os
import struct

import pytest

from draftmesh.cython_ext.draft.fingerprint import tokenizer_fingerprint
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import building
from draftmesh.services.ingest.building import BuildJob, build_snapshot
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.publishing import publish_directly
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.services.ingest.sources import Source
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store.base import CorpusKey

KEY = CorpusKey(model_name="model", name="docs")
TEXTS = ["A first document.", "", "Many words, and <|im_end|> as text. " * 1000, "The last."]


@pytest.fixture
def sources(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    return find_sources([path])


def build(sources, smollm, snapshot, max_tokens):
    job = BuildJob(key=KEY, sources=sources, model_path=str(smollm), max_tokens=max_tokens, snapshot=str(snapshot))
    return build_snapshot(job)


@pytest.mark.parametrize("room", [0, 10**6], ids=["spooled at the cap", "streamed"])
def test_the_snapshot_holds_each_documents_tokens(sources, smollm, tmp_path, room):
    tokenizer = open_model(str(smollm)).tokenizer(control_tokens=False)
    documents = [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS if text]
    tokens = sum(map(len, documents))
    manifest = build(sources, smollm, tmp_path / "snapshot", tokens + room)
    corpus = Corpus.open(tmp_path / "snapshot", tokenizer_fingerprint(tokenizer))
    assert [list(document) for document in corpus.iter_documents()] == documents
    assert (manifest.documents, manifest.tokens) == (3, tokens)
    packed = b"".join(struct.pack(f"<{len(ids) + 1}i", *ids, -1) for ids in documents)
    assert manifest.tokens_sha256 == hashlib.sha256(packed).hexdigest()


def test_the_cap_refuses_before_the_automaton_grows(sources, smollm, tmp_path, monkeypatch):
    builder = building.CorpusBuilder("0" * 64, 50_000)
    monkeypatch.setattr(building, "CorpusBuilder", lambda *_: builder)
    with pytest.raises(DraftmeshError, match="more than 9,000 tokens"):
        build(sources, smollm, tmp_path / "snapshot", 9000)
    assert builder.tokens == 0


def test_an_overtaken_append_loses_nothing_even_from_a_pipe(smollm, tmp_path):
    settings = BuildSettings(model=str(smollm), data_dir=str(tmp_path))

    def append(text, progress=lambda _: None):
        reader, writer = os.pipe()
        os.write(writer, text.encode())
        os.close(writer)
        try:
            piped = Source(f"/dev/fd/{reader}", "text", "The pipe", 0)
            return publish_directly([piped], KEY, settings, progress, append=True)
        finally:
            os.close(reader)

    append("first")
    rivals = ["second"]
    manifest = append("third", lambda _: rivals and append(rivals.pop()))
    corpus = Corpus.open(next(tmp_path.glob(f"store/*/snapshots/{manifest.version}")))
    tokenizer = open_model(str(smollm)).tokenizer(control_tokens=False)
    assert [tokenizer.decode(list(ids)) for ids in corpus.iter_documents()] == ["first", "second", "third"]


def test_a_slow_build_does_not_overwrite_a_newer_corpus(sources, smollm, tmp_path):
    settings = BuildSettings(model=str(smollm), data_dir=str(tmp_path))
    rivals = []

    def overtake(_):
        if not rivals:
            rivals.append(publish_directly(sources, KEY, settings, lambda _: None))

    with pytest.raises(DraftmeshError, match="changed while this version was built"):
        publish_directly(sources, KEY, settings, overtake)
    assert [path.name for path in tmp_path.glob("store/*/snapshots/*")] == [rivals[0].version]
