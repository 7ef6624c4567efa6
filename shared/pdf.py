"""The text of a PDF, without its layout. PDFium is imported late, since most processes never see a PDF."""

import re
import threading
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple
from unicodedata import east_asian_width

from draftmesh.errors import DraftmeshError
from draftmesh.shared.writing_systems import UNSPACED

_PDFIUM_LOCK = threading.Lock()
"""PDFium crashes if two threads call it at once, even for different documents."""

_FULL_LINE = 0.75  # A line at least this fraction as wide as the page's widest line counts as wrapped.
_NARROWEST_FULL_LINE = 36  # In Latin characters. Narrower lines are taken for code or list items.
_SENTENCE_ENDS = ".:!?\u3002\uff01\uff1a\uff1f"
# A page with more characters is no scan. Scanners and archives print only a name or a page number over one.
_LONGEST_STAMP = 100

_BREAK = "\ufffe"
"""PDFium writes this in place of a hyphen at the end of a line, and leaves the line break out."""
_BROKEN_WORD = re.compile(rf"(?<!\w)(\w++){_BREAK}(?=(\w+))")
_COMPOUND = re.compile(r"(?<!\w)(\w++)[-\u2010\u2011](?=(\w+))")
_ATTACHED_DASH = re.compile(r"\w[-\u2013\u2014]")
_HAS_UNSPACED = re.compile(f"[{UNSPACED}]").search


class Page(NamedTuple):
    text: str
    is_scan: bool
    """Whether the page shows a picture and has next to no text. A blank page is not a scan."""


def pdf_pages(data: bytes) -> list[str]:
    """Returns one text for each page. A page without text, such as a scan, gives an empty string.

    The call blocks, and any thread may make it.
    """
    return [page.text for page in read_pdf(data)]


def read_pdf(data: bytes) -> list[Page]:
    import pypdfium2

    pages = []
    try:
        with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(data)) as document:
            for page in document:
                with closing(page):
                    text = page.get_textpage().get_text_range(errors="replace")
                    pages.append(Page(_unwrapped(text), _is_scan(page, text.strip())))
    except pypdfium2.PdfiumError as error:
        raise DraftmeshError(f"The PDF is damaged or has a password. {error}") from None
    hyphens = _Hyphens("\n".join(page.text for page in pages))
    return [page._replace(text=hyphens.resolved(page.text)) for page in pages]


def _is_scan(page: Any, text: str) -> bool:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    if len(text) > _LONGEST_STAMP:
        return False
    width, height = page.get_size()
    least_area = width * height / 2 if text else 0
    boxes = (image.get_bounds() for image in page.get_objects([FPDF_PAGEOBJ_IMAGE]))
    return any((right - left) * (top - bottom) >= least_area for left, bottom, right, top in boxes)


def _unwrapped(page: str) -> str:
    """Joins lines that were broken only by the page's width. A hyphen at the end of a line stays marked as `_BREAK`."""
    page = re.sub("[\0\2]", "", page)
    page = re.sub(r"(?<=\w)\u2010\r\n(?=\w)", _BREAK, page)  # PDFium does not mark the hyphen that browsers insert.
    lines = [line.strip() for line in page.replace(_BREAK, _BREAK + "\n").splitlines()]
    full = max(_NARROWEST_FULL_LINE, _FULL_LINE * max(map(_width, lines), default=0))
    return "".join(line + _separator(line, following, full) for line, following in pairwise([*lines, ""])).strip()


def _width(line: str) -> int:
    return len(line) if line.isascii() else sum(1 + (east_asian_width(char) in "WF") for char in line)


def _separator(line: str, following: str, full_width: float) -> str:
    if line.endswith(_BREAK):
        return ""
    if not following or _width(line) < full_width or (line[-1] in _SENTENCE_ENDS and not following[0].islower()):
        return "\n"
    return "" if _HAS_UNSPACED(line[-1] + following[0]) or _ATTACHED_DASH.fullmatch(line[-2:]) else " "


class _Hyphens:
    """Tells the hyphen of `well-known` from that of `inter-national` when it stands at the end of a line.

    A PDF stores both alike, so the evidence is how the document spells its words elsewhere.
    """

    def __init__(self, text: str) -> None:
        text = text.lower() if _BREAK in text else ""
        self._words = {word[0] for word in re.finditer(rf"[\w{_BREAK}]+", text)}
        self._compounds = {compound.groups() for compound in _COMPOUND.finditer(text)}
        self._splits_words = sum(self._votes(text)) > 0

    def resolved(self, text: str) -> str:
        text = _BROKEN_WORD.sub(lambda match: match[1] + "-" * self._is_compound(match[1], match[2]), text)
        return text.replace(_BREAK, "-")

    def _votes(self, text: str) -> Iterator[int]:
        """Yields votes on whether the PDF's producer hyphenates words. TeX does, and Word does not."""
        for first, second in {match.groups() for match in _BROKEN_WORD.finditer(text)}:
            yield (first + second in self._words) - ((first, second) in self._compounds)

    def _is_compound(self, first: str, second: str) -> bool:
        changes_case = not second[0].islower() and not (first + second).isupper()
        first, second = first.lower(), second.lower()
        if (first, second) in self._compounds:
            return True
        if first + second in self._words:
            return False
        return not self._splits_words or changes_case or {first, second} <= self._words
