"""The text of a web page, a Word document or a PDF, without its markup and layout. Libraries are imported late."""

import re
import zipfile
from collections.abc import Iterator
from io import BytesIO

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import Progress, Source, open_bytes, text_blocks, unreadable
from draftmesh.shared.pdf import pdf_pages

MAX_BYTES = 256 << 20
"""Of one such file, which is held whole; for Word also of its unpacked XML."""


def prose_of(source: Source, progress: Progress) -> str:
    try:
        if source.format == "html":
            text = _html_text("".join(_bounded(source, text_blocks(source, progress))))
        else:
            with open_bytes(source, progress) as file:
                content = file.read(MAX_BYTES + 1)
            _check_size(source, len(content))
            text = _pdf_text(source, content) if source.format == "pdf" else _html_text(_word_html(source, content))
    except (DraftmeshError, MemoryError):
        raise
    except Exception as error:  # Each parser has errors of its own for a damaged file.
        raise unreadable(f"{source.label} as {source.format.upper()}", error) from None
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, text.split("\n")))).strip()


def _bounded(source: Source, blocks: Iterator[str]) -> Iterator[str]:
    size = 0
    for block in blocks:
        _check_size(source, size := size + len(block))
        yield block


def _check_size(source: Source, size: int) -> None:
    if size > MAX_BYTES:
        raise DraftmeshError(f"{source.label} holds more than {MAX_BYTES >> 20} MiB; split it.", status=413)


def _html_text(html: str) -> str:
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig
    from lxml import etree

    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True)
    tree = etree.fromstring(html.encode() or b" ", parser)
    for error in parser.error_log.filter_from_fatals():  # It stops there, and drops the rest.
        raise ValueError(error.message)
    if tree is None:
        return ""
    # Table cells become blocks. Laid out as columns they would be padded with spaces, which no answer repeats.
    for element in tree.iter("table", "tr", "td", "th"):
        element.tag = "div"
    text: str = Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    return text


def _word_html(source: Source, content: bytes) -> str:
    import mammoth

    if not zipfile.is_zipfile(BytesIO(content)):
        raise DraftmeshError(f"{source.label} is damaged, has a password, or is an old .doc; save it as a plain .docx.")
    with zipfile.ZipFile(BytesIO(content)) as archive:
        _check_size(source, sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename))
    html: str = mammoth.convert_to_html(BytesIO(content), convert_image=lambda _: []).value
    return html


def _pdf_text(source: Source, content: bytes) -> str:
    try:
        pages = pdf_pages(content)
    except DraftmeshError as error:
        raise unreadable(f"{source.label} as PDF", error) from None
    if not any(pages):
        raise DraftmeshError(f"{source.label} has no text, so it is probably a scan; run it through OCR first.")
    return "\n\n".join(pages)
