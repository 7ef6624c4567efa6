import gzip
import zipfile
from io import BytesIO

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import prose
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.sources import InputSettings
from draftmesh.services.ingest.unreadable import naming_all_unreadable
from tests.harness.documents import pdf_of

W = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def docx_of(body):
    with zipfile.ZipFile(content := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f'<document xmlns="{W}"><body>{body}</body></document>')
    return content.getvalue()


def read(path, content=None, findings=None, **settings):
    if content is not None:
        path.write_bytes(content)
    sources = find_sources([path], InputSettings(**settings), findings)
    with naming_all_unreadable(sources):
        return list(map("".join, read_documents(sources)))


def test_a_page_loses_its_markup_and_keeps_its_code(tmp_path):
    page = """<?xml version="1.0" encoding="utf-8"?><html><head><style>p {}</style><script>x()</script></head><body>
    <h1>Café</h1><p>Fish &amp; <b>chi</b>ps,
    daily.</p><pre>if a:\n    b</pre><table><tr><td>wide cell</td><td>x</td></tr></table><!-- no --></body></html>"""
    [text] = read(tmp_path / "a.HTML", page.encode())
    assert list(filter(None, text.split("\n"))) == ["Café", "Fish & chips, daily.", "if a:", "    b", "wide cell", "x"]
    assert read(tmp_path / "a.HTML", input_format="text") == [page]
    assert read(tmp_path / "empty.html", b"") == [""]


def test_a_page_without_end_tags_is_read_to_its_end(tmp_path):
    for part in "<tr><td>a<td>b", "<font>a":
        assert read(tmp_path / "a.html", f"<table>{part * 400}</table>last".encode())[0].endswith("last")
    with pytest.raises(DraftmeshError, match="as HTML"):
        read(tmp_path / "a.html", b"<font>a" * 5000)


def test_a_word_document_is_read_with_its_changes_accepted(tmp_path):
    changes = "<ins><r><t>new</t></r></ins><del><r><delText>old</delText></r></del>"
    body = f"<p><r><t>One</t><br/><t>two &lt;b&gt;</t></r></p><tbl><tr><tc><p>{changes}</p></tc></tr></tbl>"
    [text] = read(tmp_path / "a.docx", docx_of(body))
    assert list(filter(None, text.split("\n"))) == ["One", "two <b>", "new"]


def test_a_pdf_has_its_lines_joined(tmp_path):
    content = pdf_of(["Title", "This sentence is too long for one line, so", "it goes on in the next."], ["Page two."])
    expected = ["Title\nThis sentence is too long for one line, so it goes on in the next.\n\nPage two."]
    assert read(tmp_path / "a.pdf", content) == read(tmp_path / "b.pdf.gz", gzip.compress(content)) == expected
    assert read(tmp_path) == expected * 2
    assert read(tmp_path / "a.pdf", pdf_of(["y = f(x)", "return y"])) == ["y = f(x)\nreturn y"]


@pytest.mark.parametrize(
    ("name", "content", "sentence"),
    [
        ("a.pdf", pdf_of([]), "has no text, so it is probably a scan"),
        ("a.pdf", b"text", "Cannot read .*a.pdf as PDF"),
        ("a.txt", pdf_of(["a"]), "is a PDF; give --input-format pdf"),
        ("a.docx", b"\xd0\xcf\x11\xe0", "old .doc"),
        ("a.docx", docx_of("<p>"), "Cannot read .*a.docx as DOCX"),
        ("a.docx", docx_of(" " * 10**6), "holds more than"),
        ("a.html", b"<p>" * 10**5, "holds more than"),
    ],
    ids=range(7),
)
def test_what_has_no_prose_says_why(tmp_path, monkeypatch, name, content, sentence):
    monkeypatch.setattr(prose, "MAX_BYTES", 10**5)
    with pytest.raises(DraftmeshError, match=sentence):
        read(tmp_path / name, content)


def test_all_unreadable_files_are_named_at_once_or_skipped(tmp_path):
    bad = {"a.txt": b"caf\xe9", "c.jsonl": b'"lost"\n{', "d.pdf": pdf_of([]), "e.txt.gz": gzip.compress(b"cut")[:-9]}
    for name, content in (bad | {"b.txt": b"good"}).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DraftmeshError, match="--skip-unreadable") as refusal:
        read(tmp_path)
    assert read(tmp_path, findings=(findings := Findings()), skip_unreadable=True) == ["good"]
    assert [line.strip() for line in str(refusal.value).split("\n")[1:]] == findings.unreadable
    assert all(name in problem for name, problem in zip(bad, findings.unreadable, strict=True))
