"""The text of a web page, a Word or RTF document or a PDF, without its markup and layout.

Each reader takes time and memory in proportion to its input, and is imported only when a file needs it.
"""

import zipfile
from io import BytesIO
from itertools import groupby

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import Progress, Source, Warn, open_bytes, text_blocks, unreadable
from draftmesh.shared.pdf import read_pdf

MAX_BYTES = 256 << 20
"""The size limit for these formats, whose files are read into memory whole.

For Word it also applies to the unpacked XML.
"""
_NAMED_PAGE_RANGES = 8


def prose_of(source: Source, progress: Progress, warn: Warn) -> str:
    try:
        if source.format == "html":
            text = _html_text(source, progress)
        elif source.format == "docx":
            text = _word_text(source, _content(source, progress))
        elif source.format == "rtf":
            from draftmesh.services.ingest.prose.rtf import rtf_text

            text = rtf_text(_content(source, progress))
        else:
            text = _pdf_text(source, _content(source, progress), warn)
    except (DraftmeshError, MemoryError):
        raise
    except Exception as error:  # Each parser has errors of its own for a damaged file.
        raise unreadable(source.label_in_sentence, error, read_as=source.format.upper()) from None
    return text.replace("\N{SOFT HYPHEN}", "").lstrip("\n").rstrip()


def _content(source: Source, progress: Progress) -> bytes:
    with open_bytes(source, progress) as file:
        content = file.read(MAX_BYTES + 1)
    _check_size(source, len(content))
    return content


def _check_size(source: Source, size: int) -> None:
    if size > MAX_BYTES:
        raise DraftmeshError(f"{source.label} holds more than {MAX_BYTES >> 20} MiB; split it.", status=413)


def _html_text(source: Source, progress: Progress) -> str:
    """An encoding that the user names outranks the page's own declaration, as a server's header does in a browser."""
    from draftmesh.services.ingest.prose.html import decode_html, html_text

    if source.encoding:
        blocks, size = [], 0
        for block in text_blocks(source, progress):
            _check_size(source, size := size + len(block))
            blocks.append(block)
        return html_text("".join(blocks))
    try:
        return html_text(decode_html(_content(source, progress)))
    except UnicodeDecodeError as error:
        raise source.encoding_error(1 + error.object.count(b"\n", 0, error.start)) from None


def _word_text(source: Source, content: bytes) -> str:
    from draftmesh.services.ingest.prose.word import XML_SUFFIXES, word_text

    if not zipfile.is_zipfile(BytesIO(content)):
        raise DraftmeshError(f"{source.label} is damaged, has a password, or is an old .doc; save it as a plain .docx.")
    with zipfile.ZipFile(BytesIO(content)) as archive:
        _check_size(source, sum(part.file_size for part in archive.infolist() if part.filename.endswith(XML_SUFFIXES)))
        return word_text(archive)


def _pdf_text(source: Source, content: bytes, warn: Warn) -> str:
    try:
        pages = read_pdf(content)
    except DraftmeshError as error:
        raise unreadable(source.label_in_sentence, error, read_as="PDF") from None
    if not any(page.text for page in pages):
        raise DraftmeshError(f"{source.label} has no text, so it is probably a scan; run it through OCR first.")
    if scans := [number for number, page in enumerate(pages, 1) if page.is_scan]:
        warn(
            f"{source.label} has only a picture on {len(scans):,} of its {len(pages):,} pages ({_ranges(scans)}). "
            "If they are scans, their text is missing; run the file through OCR first."
        )
    return "\n\n".join(page.text for page in pages if page.text)


def _ranges(numbers: list[int]) -> str:
    """Writes 1, 2, 3, 7 as "1-3, 7"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    named = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_NAMED_PAGE_RANGES]]
    return ", ".join(named) + " and more" * (len(runs) > len(named))
