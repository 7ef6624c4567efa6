"""The text of a PDF, without its layout. PDFium is imported late, since most processes never see a PDF."""

import re
import threading
from contextlib import closing
from itertools import pairwise

from draftmesh.errors import DraftmeshError

_FULL_LINE = 0.75  # Of a page's longest line.
_SHORTEST_FULL_LINE = 36  # In characters. Shorter ones are code or a list's items.
_PDFIUM_LOCK = threading.Lock()
"""PDFium crashes if two threads call it at once, even for different documents."""


def pdf_pages(data: bytes) -> list[str]:
    """Returns one text for each page. A page without text, such as a scan, gives an empty string.

    The call blocks, and any thread may make it.
    """
    import pypdfium2

    pages = []
    try:
        with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(data)) as document:
            for page in document:
                with closing(page):
                    pages.append(page.get_textpage().get_text_range(errors="replace"))
    except pypdfium2.PdfiumError as error:
        raise DraftmeshError(f"The PDF is damaged or has a password. {error}") from None
    return [_unwrapped(page).strip() for page in pages]


def _unwrapped(page: str) -> str:
    """Joins the lines that only the page's width broke. PDFium marks a word that was hyphenated there."""
    lines = [line.strip() for line in re.sub("[\0\2\ufffe]", "", page).splitlines()]
    full = max(_SHORTEST_FULL_LINE, _FULL_LINE * max(map(len, lines), default=0))
    return "".join(
        line + (" " if len(line) >= full and (following[:1].islower() or line[-1:] not in ".:!?") else "\n")
        for line, following in pairwise([*lines, ""])
    )
