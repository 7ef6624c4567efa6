"""Keys and people's requests stay out of a corpus, whatever rotation and compression have done to their files."""

import bz2
import gzip
import json
import lzma

import pyarrow
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.sources import InputSettings

LOG = b'{"time":1.5,"tenant":"ann","prompt":"secret","output":"answer"}\n' * 2
BATCH = b'{"id":"batch_req_0a","custom_id":"a","response":{"body":{"choices":[{"text":"answer"}]}},"error":null}\n' * 2
PRIVATE = {
    "requests.jsonl": LOG,
    "requests.log": LOG,
    "out.jsonl": BATCH,
    "keys.txt": b"# tenants\nacme 0123456789abcdef0123\n",
    "mesh.toml": b'[up]\nadmin-key = "secret"\n',
}
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".gz.gz": lambda data: gzip.compress(gzip.compress(data)),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def read(path, **settings):
    return list(map("".join, read_documents(find_sources([path], InputSettings(**settings)))))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    return tmp_path


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("settings", [{}, {"encoding": "latin-1"}, {"input_format": "text"}], ids=str)
def test_rotated_and_compressed_copies_stay_out_of_a_folder(folder, name, settings):
    for rotation in "", ".1", "-20260131", ".bak":
        for suffix, pack in PACKERS.items():
            (folder / f"{name}{rotation}{suffix}").write_bytes(pack(PRIVATE[name]))
    assert read(folder, **settings) == read(folder / "*", **settings) == ["notes"]


@pytest.mark.parametrize(
    "content",
    [
        LOG[20:],
        b"\xef\xbb\xbf" + LOG,
        b"a line of the service's own log\n" + LOG,
        json.dumps([json.loads(LOG.splitlines()[0])], indent=2).encode(),
        json.dumps(json.loads(LOG.splitlines()[0]), sort_keys=True).encode(),
        LOG.decode().encode("utf-16"),
        gzip.compress(LOG)[:-6],
    ],
    ids=range(7),
)
def test_a_log_that_was_cut_or_rewritten_stays_out_too(folder, content):
    (folder / "requests.gz").write_bytes(content)
    assert read(folder) == ["notes"]


def test_a_log_that_fills_up_after_the_folder_was_listed_stays_out(folder):
    (log := folder / "requests.log").touch()
    sources = find_sources([folder])
    log.write_bytes(LOG)
    assert list(map("".join, read_documents(sources))) == ["notes"]


def test_a_long_key_file_and_a_link_into_the_data_folder_stay_out(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (data := tmp_path / "data").mkdir()
    (data / "secret").write_text("secret")
    (docs / "link").symlink_to(data / "secret")
    (docs / "keys").write_text("".join(f"tenant{n} {n:032}\n" for n in range(40_000)))
    (docs / "notes").write_text("notes")
    assert [source.label for source in find_sources([docs], private=[data])] == [str(docs / "notes")]


@pytest.mark.parametrize("name", ["a.log", "a.jsonl.1", "a.jsonl.2.gz", "a.log-20260131.gz"])
def test_a_log_that_is_named_gives_only_its_answers(tmp_path, name):
    for content in LOG, BATCH:
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        assert read(tmp_path / name) == ["answer"] * 2


def test_ordinary_prompts_and_source_code_are_not_taken_for_a_log(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"time": 1, "prompt": "question", "output": "answer"}')
    (tmp_path / "b.py").write_text(code := 'row = {"time": now, "tenant": tenant, "prompt": prompt}')
    assert read(tmp_path) == ["answer", code]


def test_any_rotated_file_keeps_its_format(tmp_path):
    (tmp_path / "proxy.jsonl.1").write_text('{"prompt": "secret", "output": "answer"}')
    assert read(tmp_path) == ["answer"]


def test_a_compressed_file_that_is_named_is_no_way_around(tmp_path):
    (tmp_path / "keys.gz").write_bytes(gzip.compress(PRIVATE["keys.txt"]))
    with pytest.raises(DraftmeshError, match=r"Skipped \(keys"):
        read(tmp_path / "keys.gz")
    (tmp_path / "a.zst").write_bytes(PACKERS[".zst"](LOG))
    with pytest.raises(DraftmeshError, match="is compressed with zstd; unpack it first"):
        read(tmp_path / "a.zst", encoding="latin-1")
