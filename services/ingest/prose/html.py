"""The text of a web page, from the tokens that turbohtml finds in it as a browser would.

No tree is built. Parsers that build one give up at a few hundred levels, which a page of unclosed tags soon has, or
take quadratic time there.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from io import StringIO
from itertools import count, repeat
from typing import NamedTuple

import turbohtml
import turbohtml.detect  # Registers the `whatwg-` codecs.
from turbohtml import Token, TokenType

from draftmesh.shared.writing_systems import UNSPACED

_IGNORED = {"html", "head", "body"}  # Browsers show text wherever it stands relative to these.
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"}
_HIDDEN = {"title", "script", "style", "template", "iframe", "noembed", "noframes", "xml"}
_HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
_PARAGRAPHS = {"p", "figure", *_HEADINGS}
_LISTS = {"ul", "ol", "menu", "dir"}
_PREFORMATTED = {"pre", "xmp", "listing", "plaintext", "textarea"}
_BLOCKS = {
    *(*_PARAGRAPHS, *_LISTS, *_PREFORMATTED, "li", "dl", "dt", "dd", "div", "center", "hr", "nav", "main", "form"),
    *("address", "article", "aside", "blockquote", "details", "dialog", "fieldset", "figcaption", "footer", "header"),
    *("hgroup", "legend", "option", "section", "summary", "table", "caption", "tr", "td", "th"),
    *("thead", "tbody", "tfoot"),
}
_IMPLIED_ENDS: dict[str, tuple[Collection[str], Collection[str]]] = {
    "li": (["li"], _LISTS),
    **dict.fromkeys(["dt", "dd"], (["dt", "dd"], ["dl"])),
    **dict.fromkeys(["td", "th"], (["td", "th"], ["table"])),
    "tr": (["caption", "colgroup", "tr"], ["table"]),
    **dict.fromkeys(["thead", "tbody", "tfoot"], (["caption", "colgroup", "thead", "tbody", "tfoot"], ["table"])),
    "option": (["option"], ["select"]),
    "optgroup": (["optgroup"], ["select"]),
    "a": (["a"], _BLOCKS),
}
"""Maps a start tag to the open elements that it closes, and to the containers at which the search for them stops."""
_DEEPEST_INDENTED_LIST = 8  # Without a limit, a page of unclosed lists would turn into mostly spaces.
_MOST_OPEN_ELEMENTS = 1_000_000  # Each takes about 250 bytes.
_DECLARATION_BYTES = 1 << 16  # How far into a page its charset is looked for.

_DISPLAY = re.compile(r"(?<![\w-])display\s*:\s*([\w-]+)")
_WHITE_SPACE = re.compile(r"(?<![\w-])white-space\s*:\s*([\w-]+)")
_SPACES = re.compile(r"[ \t\r\f]+")
_SOURCE_BREAK = re.compile(r" ?\n[ \n]*")
_UNSPACED_BREAK = re.compile(rf"\n(?:(?<=[{UNSPACED}]\n)(?![^\W{UNSPACED}])|(?<![^\W{UNSPACED}]\n)(?=[{UNSPACED}]))")
"""Matches a line break next to Chinese or Japanese text, unless a word of another script is on its other side."""

# These two patterns handle XHTML that an HTML parser does not know: self-closed tags, and the XML declaration's
# encoding. The parser would take everything after <script/> to be the script.
_SELF_CLOSED = re.compile(r"<(?:script|style|title|textarea|iframe)(?:\s[^<>]*)?/>")
_XML_ENCODING = re.compile(rb"""<\?xml [^>]{0,80}encoding=["'](?!(?i:utf))([\w-]+)""")


class _Element(NamedTuple):
    tag: str = ""
    breaks: int = 0
    """The number of line breaks before and after the element. Two leave a blank line."""
    block_depth: int = 0
    is_hidden: bool = False
    is_preformatted: bool = False
    list_depth: int = 0
    markers: Iterator[str] = repeat("* ")


def decode_html(content: bytes) -> str:
    """Decodes as the page declares, or else as UTF-8. Raises `UnicodeDecodeError` where a browser would guess."""
    xml = _XML_ENCODING.match(content)
    head = turbohtml.parse(content[:_DECLARATION_BYTES], encoding=xml[1].decode() if xml else None)
    is_legacy = head.encoding_confidence == "certain" and head.encoding != "UTF-8"
    return content.decode(f"whatwg-{head.encoding}" if is_legacy else "utf-8").removeprefix("\ufeff")


def html_text(markup: str) -> str:
    page = _Page()
    for token in turbohtml.tokenize(_SELF_CLOSED.sub("", markup)):
        if token.type is TokenType.TEXT:
            page.write(token.data or "")
        elif not (tag := token.tag) or tag in _IGNORED:
            continue
        elif token.type is TokenType.START_TAG:
            page.start(tag, token)
        else:
            page.end(tag)
    return page.layout.text()


class _Page:
    """Follows which elements are open, in constant time for each tag."""

    def __init__(self) -> None:
        self.layout = _Layout()
        self._open = [_Element()]
        self._indexes_by_tag: defaultdict[str, list[int]] = defaultdict(list)  # Each tag's indexes in `_open`.
        self._starts_pre = False

    def write(self, text: str) -> None:
        if self._starts_pre:
            text, self._starts_pre = text.removeprefix("\n"), False
        if not self._open[-1].is_hidden:
            self.layout.write(text.replace("\0", ""), self._open[-1].is_preformatted)

    def start(self, tag: str, token: Token) -> None:
        if tag in _IMPLIED_ENDS:
            self._end_within(*_IMPLIED_ENDS[tag])
        if tag in _BLOCKS:
            self._end_within(["p"], ["table"])
        if len(self._open) > _MOST_OPEN_ELEMENTS:
            raise ValueError(f"more than {_MOST_OPEN_ELEMENTS:,} of its tags are never closed")
        element = _child(self._open[-1], tag, token)
        self._indexes_by_tag[tag].append(len(self._open))
        self._open.append(element)
        if not element.is_hidden:
            self.layout.end_block(element.breaks)
            if tag == "br":
                self.layout.break_line(element.is_preformatted)
            elif tag == "li":
                self.layout.marker = "  " * min(element.list_depth - 1, _DEEPEST_INDENTED_LIST) + next(element.markers)
            elif tag == "q":
                self.write('"')
        self._starts_pre = tag == "pre"
        if tag in _VOID or (token.self_closing and tag not in _HIDDEN):
            self._close_from(len(self._open) - 1)

    def end(self, tag: str) -> None:
        """As in a browser, the end of an inline element such as <font> does not end a block that it holds.

        The end of a hidden element always counts, because the rest of the page would otherwise be lost.
        """
        if not (place := self._innermost(_HEADINGS if tag in _HEADINGS else [tag])):
            return
        element = self._open[place]
        holds_block = element.block_depth != self._open[-1].block_depth
        if tag in _BLOCKS or tag == "select" or element.is_hidden or not holds_block:
            self._close_from(place)

    def _end_within(self, tags: Collection[str], containers: Collection[str]) -> None:
        if (place := self._innermost(tags)) and place > self._innermost(containers):
            self._close_from(place)

    def _innermost(self, tags: Collection[str]) -> int:
        return max((places[-1] for tag in tags if (places := self._indexes_by_tag.get(tag))), default=0)

    def _close_from(self, place: int) -> None:
        while len(self._open) > place:
            if self._open[-1].tag == "q":
                self.write('"')
            element = self._open.pop()
            self._indexes_by_tag[element.tag].pop()
            if not element.is_hidden:
                self.layout.end_block(element.breaks)


def _child(parent: _Element, tag: str, token: Token) -> _Element:
    _, _, block_depth, is_hidden, is_preformatted, list_depth, markers = parent
    breaks = (tag in _BLOCKS) + (tag in _PARAGRAPHS)
    is_hidden, is_preformatted = is_hidden or tag in _HIDDEN, is_preformatted or tag in _PREFORMATTED
    if style := (token.attr("style") or "").lower():
        if display := _DISPLAY.search(style):
            is_hidden |= display[1] == "none"
            breaks = 0 if display[1].startswith("inline") else max(1, breaks)
        if white_space := _WHITE_SPACE.search(style):
            is_preformatted = white_space[1].startswith(("pre", "break-spaces"))
    if tag in _LISTS:
        start = int(given) if re.fullmatch("[0-9]{1,9}", given := token.attr("start") or "") else 1
        list_depth, markers = list_depth + 1, map("{}. ".format, count(start)) if tag == "ol" else repeat("* ")
    return _Element(tag, breaks, block_depth + (tag in _BLOCKS), is_hidden, is_preformatted, list_depth, markers)


class _Layout:
    """Collapses white space as CSS does, and puts line breaks between blocks."""

    def __init__(self) -> None:
        self.marker = ""
        """The bullet or number to put before the next text."""
        self._output = StringIO()
        self._inline: list[str] = []  # Text whose white space is yet to be collapsed.
        self._breaks_wanted = 0
        # The number of line breaks at the end of the output. It starts at 2, so that none is written before the first
        # text.
        self._breaks_written = 2

    def write(self, text: str, is_preformatted: bool) -> None:
        if text and is_preformatted:
            self._flush(ends_line=False)
            self._emit(text)
        elif text:
            self._inline.append(text)

    def end_block(self, breaks: int) -> None:
        if breaks:
            self._flush(ends_line=True)
            self._breaks_wanted = max(self._breaks_wanted, breaks)

    def break_line(self, is_preformatted: bool) -> None:
        self._flush(ends_line=True)
        if is_preformatted:
            self._emit("\n")
        elif max(self._breaks_written, self._breaks_wanted) < 2:
            self._breaks_wanted = max(self._breaks_written, self._breaks_wanted) + 1

    def text(self) -> str:
        self._flush(ends_line=True)
        return self._output.getvalue().replace("\N{NO-BREAK SPACE}", " ")

    def _flush(self, *, ends_line: bool) -> None:
        if not self._inline:
            return
        text = _SOURCE_BREAK.sub("\n", _SPACES.sub(" ", "".join(self._inline)))
        text = _UNSPACED_BREAK.sub("", text).replace("\n", " ")
        self._inline.clear()
        if self._breaks_wanted or self._breaks_written:
            text = text.lstrip(" ")
        if text := text.rstrip() if ends_line else text:
            self._emit(text)

    def _emit(self, text: str) -> None:
        missing = max(0, self._breaks_wanted - self._breaks_written)
        self._output.write("\n" * missing + self.marker + text)
        body = text.rstrip("\n")
        self._breaks_written = len(text) - len(body) + (0 if body else self._breaks_written + missing)
        self._breaks_wanted, self.marker = 0, ""
