import gzip
import zipfile
from io import BytesIO
from pathlib import Path

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import prose
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.sources import STDIN, UNKNOWN_SIZE, InputSettings, Source
from draftmesh.services.ingest.unreadable import naming_all_unreadable
from tests.harness.documents import SCAN, pdf_of
from tests.harness.processes import run_command
from tests.harness.usage import traced

W = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
PRODUCED = Path(__file__).with_name("produced")


def docx_of(body, prolog="", compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := BytesIO(), "w", compression) as archive:
        archive.writestr("word/document.xml", f'{prolog}<document xmlns="{W}"><body>{body}</body></document>')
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
    ending = "<script>no</script><pre>if x:\n  y</pre>last"
    for part in "<tr><td>a", "<font>a", "<div>a", "<table><tr><td>a", "<ul><li>a":
        [text] = read(tmp_path / "a.html", f"<table>{part * 5000}</table>{ending}".encode())
        assert text.endswith("a\nif x:\n  y\nlast")
        assert text.count("a") == 5001
        assert len(text) < 25 * 5000


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<html><body>a</body></html><html><head><title>t</title></head><p>b</p></html>c", "a\n\nb\n\nc"),
        ('<head><title/><script src="a.js"/></head><p>XHTML</p>', "XHTML"),
        ("<p>中文\u3002\n  中文<b>粗</b>\n<b>体</b>\nです", "中文\u3002中文粗体です"),
        ("<p>the word\n中文\nmeans 한국\n한국 中 文", "the word 中文 means 한국 한국 中 文"),
        ("<pre>\na\n\n\n<span>\tb</span><br><br>c\n</pre>d", "a\n\n\n\tb\n\nc\nd"),
        ("<pre>  a</pre>", "  a"),
        ("<font><pre>a</font>  b</pre>", "a  b"),
        ('<div style="white-space: pre-wrap">a  b</div>c  d<br>&nbsp;&nbsp;e', "a  b\nc d\n  e"),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>d", "3. a\n  * b\n4. c\nd"),
        ("<dl><dt>a<dd>b</dl><section>c</section><q>d</q> in&shy;to", 'a\nb\nc\n"d" into'),
        ('<p style="display:none">no<p>a<ul><li style="display:none">no<li>b</ul>', "a\n\n* b"),
        ('<table><tr style="display:none"><td>no<tr><td style="display:none">no<td>a</table>', "a"),
        ('<div style="display:none"><div>no</div>no</div><img style="display:none">a', "a"),
        ('<select style="display:none"><option>no<option>no</select>a', "a"),
        ('<button style="display:none"><div>no</button>a', "a"),
        ('<font style="display:none"><p>no</font><p>a', "a"),
        ('<h2 style="display:none">no</h3>a<h1>b</h2>c', "a\n\nb\n\nc"),
        ('<a style="display:none">no<a>a</a> b', "a b"),
        ('<table><caption style="display:none">no<tr><td>a</table>b', "a\nb"),
        ('<table><colgroup style="display:none"><col><tbody><tr><td>a</table>', "a"),
        ('<table><thead style="display:none"><tr><td>no<tfoot><tr><td>a</table>', "a"),
        ('<select><optgroup style="display:none"><option>no<optgroup><option>a</select>b', "a\nb"),
    ],
)
def test_a_page_reads_as_a_browser_shows_it(tmp_path, page, text):
    assert read(tmp_path / "a.html", page.encode()) == [text]


@pytest.mark.parametrize(
    ("declaration", "encoding", "text"),
    [
        ("", "utf-8", "café"),
        ("", "utf-8-sig", "café"),
        ("", "utf-16", "café"),
        ("<meta charset=iso-8859-1>", "cp1252", "“café”"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">', "cp932", "日本①語"),
        ("<meta charset=gb2312>", "gbk", "中镕文"),
        (f"<!--{' ' * 2000}--><meta charset=koi8-r>", "koi8-r", "мир"),
        ('<?xml version="1.0" encoding="windows-1251"?>', "cp1251", "мир"),
        ('<?xml version="1.0" encoding="utf-16"?>', "utf-8", "мир"),
    ],
    ids=range(9),
)
def test_a_page_is_read_in_the_charset_that_it_declares(tmp_path, declaration, encoding, text):
    (tmp_path / "a.html").write_bytes(f"{declaration}<p>{text}".encode(encoding))
    assert read(tmp_path) == [text]


def test_a_pages_encoding_is_never_guessed_and_can_be_named(tmp_path):
    for declaration in b"", b"<meta charset=utf-8>":
        with pytest.raises(DraftmeshError, match=r"line 2: this is not UTF-8 text.*--encoding"):
            read(tmp_path / "a.html", declaration + b"\ncaf\xe9")
        assert read(tmp_path / "a.html", encoding="cp1252") == ["café"]
    assert read(tmp_path / "a.html", "<meta charset=latin1>café".encode(), encoding="utf-8") == ["café"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.docx", docx_of("<p><r><t>word</t></r></p>" * 20_000)),
        ("a.html", b"<pre>" + b"<span>word</span>\n" * 20_000),
        ("a.rtf", rb"{\rtf1 " + rb"{\b word}\par " * 20_000 + b"}"),
    ],
    ids=["docx", "html", "rtf"],
)
def test_an_element_that_has_been_read_takes_no_memory(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(prose, "MAX_BYTES", 10**6)
    read(tmp_path / name, content)  # Imports the reader.
    [text], peak_bytes = traced(lambda: read(tmp_path / name))
    assert peak_bytes < 200 * 20_000
    assert text.count("word") == 20_000


def test_libreoffices_word_and_rtf_files_keep_all_their_text():
    [word], [rtf] = read(PRODUCED / "guide.docx"), read(PRODUCED / "guide.rtf")
    assert "1. one\n  * inner\n2. two\n" in word
    assert " 1.\tone\n •\tinner\n 2.\ttwo\n" in rtf
    for text in word, rtf:
        lines = list(filter(None, text.strip().split("\n")))
        assert lines[:2] == ["Café “guide” 😀", "See the site {now} C:\\x. Привет 日本語"]
        assert "\ndef f(x):\n    if x:\n\t\treturn\t1\n" in text
        assert (lines[8:12], lines[13:]) == (["left", "right", "Boxed", "Before after"], ["\tA footnote."])


def test_words_tracked_changes_to_rows_and_paragraphs_are_accepted(tmp_path):
    row = "<tbl><tr><trPr><del/></trPr><tc><p><r><t>no</t></r></p></tc></tr></tbl>"
    joined = '<p><pPr><tabs><tab/></tabs><rPr><del/></rPr></pPr><r><t xml:space="preserve">  a </t></r></p>'
    moved = "<p><moveFrom><r><t>no</t></r></moveFrom><r><instrText>PAGE</instrText><t>b</t></r></p>"
    assert read(tmp_path / "a.docx", docx_of(row + joined + moved)) == ["  a b"]


@pytest.mark.parametrize(
    ("rtf", "text"),
    [
        (rb"\ansicpg1251 \'ec\'e8\'f0", "мир"),
        (rb"\deff1{\fonttbl{\f0\fcharset0 A;}{\f1\fcharset128 B;}}\'93\'fa\'96\{{\f0\'e9}", "日本é"),
        (rb"\u233?\uc2\u26085\'93\'fa{\uc0\u-10179\u-8704 a}", "é日😀a"),
        (b"a\\\nb\0\r\nc{\\pict\\bin3 }{\\}d", "a\nbcd"),
        (rb"{\header no}{\*\unknown no}a{\deleted no}{\footnote c}b", "ab\n\nc"),
    ],
)
def test_rtf_loses_its_markup(tmp_path, rtf, text):
    assert read(tmp_path / "a.rtf", rb"{\rtf1" + (b"" if rtf[:1] in b"\\{" else b" ") + rtf + b"}\0") == [text]


async def test_scanned_pages_are_named(tmp_path, tiny_chat_model):
    (path := tmp_path / "a.pdf").write_bytes(pdf_of(["Cover"], [SCAN], [SCAN], [], [SCAN, "Page 5"]))
    flags = "--model", tiny_chat_model, "--name", "n", "--data-dir", tmp_path / "data", "--skip-unreadable"
    result = await run_command("ingest", path, *flags)
    assert result.returncode == 0
    assert result.stderr.count("a.pdf has only a picture on 3 of its 5 pages (2-3, 5)") == 1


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
        ("a.docx", docx_of("<p>" * 2000), "nest more than 1,000 deep"),
        ("a.docx", docx_of("", prolog='<!DOCTYPE document [<!ENTITY a "b">]>'), "has a DTD"),
        ("a.docx", docx_of("", compression=zipfile.ZIP_BZIP2), "not stored as Word stores"),
        ("a.rtf", b"plain", "give --input-format text"),
        ("a.rtf", rb"{\rtf1 {a}", "cut short"),
        ("a.rtf", rb"{\rtf1" + b"{" * 2000, "nest more than 1,000 deep"),
    ],
    ids=range(13),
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


@pytest.mark.parametrize("kind", ["pdf", "rtf", "parquet", "text"])
@pytest.mark.parametrize(
    ("label", "is_upload", "named"), [("The upload", True, "the upload"), ("The Notes", False, "The Notes")]
)
def test_inside_a_sentence_an_upload_is_in_lower_case_and_a_path_keeps_its_own(tmp_path, kind, label, is_upload, named):
    (path := tmp_path / "file").write_bytes(b"\x1f\x8bdamaged" if kind == "text" else b"damaged")
    source = Source(str(path), kind, label, UNKNOWN_SIZE, gzip=True, is_upload=is_upload)
    with pytest.raises(DraftmeshError, match=f"^Cannot read {named}[ :]"):
        list(map("".join, read_documents([source])))


def test_inside_a_sentence_standard_input_is_in_lower_case(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"damaged")
    with path.open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        with pytest.raises(DraftmeshError, match=r"^Cannot read standard input as PDF: the PDF is damaged"):
            read(STDIN, input_format="pdf")


def test_an_acronym_that_starts_a_cause_keeps_its_capitals(tmp_path):
    packed = gzip.compress(b"Some text.")
    with pytest.raises(DraftmeshError, match=r"a\.txt\.gz: CRC check failed"):
        read(tmp_path / "a.txt.gz", packed[:-8] + bytes(4) + packed[-4:])
