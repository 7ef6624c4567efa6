import gzip
import os

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.sources import InputSettings, saved


def read(*paths, **settings):
    findings = Findings()
    found = find_sources(paths, InputSettings(**settings), findings)
    return ["".join(document) for document in read_documents(found)], (
        sum(map(len, findings.skipped.values())),
        findings.read_as_text,
    )


@pytest.fixture
def project(tmp_path):
    files = {
        ".git/HEAD": b"ref",
        "a/logo.png": b"\x89PNG\r\n\x1a\n\0\0",
        "a/rows.json": b'["one", "two"]',
        "a/x[1].md": b"bell \x07",
        "b.py.gz": gzip.compress(b"pass"),
        "c.tar.gz": gzip.compress(bytes(512)),
        "package.json": b'{"name": "p"}',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "broken").symlink_to("gone")
    return tmp_path


def test_a_folder_is_read_in_order_and_what_is_left_out_is_counted(project):
    (project / "a/loop").symlink_to(project)
    os.mkfifo(project / "pipe")
    documents = ["one", "two", "bell \x07", "pass", '{"name": "p"}']
    assert read(project) == (documents, (6, 1))
    assert read(project, project / "a")[0] == documents


def test_globs_match_each_file_once(project):
    assert read(project / "**")[0] == read(project)[0]
    assert read(project / "**/*.md")[0] == read(project / "a/x[1].md")[0] == ["bell \x07"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_in_another_encoding_is_not_skipped_as_binary(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café".encode(encoding))
    with pytest.raises(DraftmeshError, match=r"a.txt, line 1: .*--encoding"):
        read(tmp_path)
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\0\0\0\0")
    assert read(tmp_path, encoding=encoding) == (["café"], (1, 0))


@pytest.mark.parametrize(
    ("content", "settings", "documents"),
    [
        (b'\xef\xbb\xbf\n{"text": "a"}\n"b"\n', {}, ["a", "b"]),
        (gzip.compress(b'["a", "b"]'), {}, ["a", "b"]),
        (b"a\r\nb", {}, ["a\nb"]),
        (b"id,body\n1,a\n", {"field": "body"}, ["a"]),
        (b"[a](b)", {"input_format": "text"}, ["[a](b)"]),
    ],
    ids=["json lines", "gzip", "text", "csv", "markdown"],
)
def test_a_pipe_is_known_by_its_start(content, settings, documents):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        os.write(writer, content)
        os.close(writer)
        assert read(f"/dev/fd/{reader}", **settings)[0] == documents


def test_a_saved_pipe_can_be_read_twice(tmp_path):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        os.write(writer, gzip.compress(b'"a"'))
        os.close(writer)
        source = saved(*find_sources([f"/dev/fd/{reader}"]), tmp_path / "copy")
    assert ["".join(document) for document in read_documents([source, source])] == ["a", "a"]


@pytest.mark.parametrize(
    ("name", "settings", "problem"),
    [
        ("gone", {}, "Cannot read .*gone: no such file"),
        ("*.rst", {}, r"no text file in .*\*.rst"),
        ("a/*.png", {}, "no text file"),
        ("a/logo.png", {}, "logo.png is an image"),
        ("package.json", {}, "no 'text'"),
        ("", {"field": "body"}, "package.json, line 1: the record has no 'body'"),
        ("", {"encoding": "base64"}, "Unknown --encoding"),
    ],
)
def test_what_cannot_be_read_is_named(project, name, settings, problem):
    with pytest.raises(DraftmeshError, match=problem):
        read(project / name, **settings)


def test_a_config_with_a_key_and_a_request_log_stay_out(tmp_path):
    (tmp_path / "a.toml").write_text('[up]\nadmin_key = "secret"')
    (tmp_path / "b.toml").write_text("port = 1")
    (log := tmp_path / "log.jsonl").write_text('{"time":1.5,"tenant":"ann","prompt":"q","output":"a"}')
    assert (read(tmp_path), read(log)[0]) == ((["port = 1"], (2, 0)), ["a"])
