import pytest

from draftmesh.services.ingest.reading import find_sources, read_documents
from draftmesh.shared.errors import DraftmeshError


def read(path, content):
    path.write_bytes(content)
    progress = []
    documents = ["".join(document) for document in read_documents(find_sources([path]), progress.append)]
    assert sum(progress) == len(content)
    return documents


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends_change_nothing(tmp_path, bom, end):
    rows = ['"é\\r\\n"', "", "  ", '{"id": 1, "text": "a\u2028b"}']
    assert read(tmp_path / "rows.JSONL", (bom + end.join(rows)).encode()) == ["é\r\n", "a\u2028b"]
    assert read(tmp_path / "long.md", (bom + f"é{end}" * 50_000).encode()) == ["é\n" * 50_000]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b"{", "expected a JSON string"),
        (b'{"body": "a"}', "missing required field `text`"),
        (b'{"text": null}', "got `null`"),
        (b'"\\ud800"', "expected a JSON string"),
        (b'{"x":' + b"[" * 100_000, "expected a JSON string"),
        (b'"caf\xe9"', "not UTF-8"),
    ],
    ids=["cut", "no text", "null", "surrogate", "deep", "latin-1"],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, row, problem):
    with pytest.raises(DraftmeshError, match=f"rows.jsonl, line 3: .*{problem}"):
        read(tmp_path / "rows.jsonl", b'"fine"\n\n' + row + b"\n")


@pytest.mark.parametrize("bad", [b"caf\xe9", "text".encode("utf-16-le")])
def test_bad_bytes_deep_in_a_text_file_are_named_by_line(tmp_path, bad):
    with pytest.raises(DraftmeshError, match=r"notes.txt, line 50001: this is not UTF-8"):
        read(tmp_path / "notes.txt", b"line\n" * 50_000 + bad)


@pytest.mark.parametrize(("name", "problem"), [("gone", "no such file"), ("", "not a file"), ("a.csv", "convert it")])
def test_paths_are_checked_before_any_is_read(tmp_path, name, problem):
    (tmp_path / "a.csv").write_text("text\nhello\n")
    with pytest.raises(DraftmeshError, match=problem):
        find_sources([__file__, tmp_path / name])
