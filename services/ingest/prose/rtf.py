"""The text of an RTF document, with its tracked changes accepted.

The striprtf library is not used, since its time grows with the square of a file's links, and it keeps deleted text.
"""

import codecs
import re
from io import StringIO
from typing import NamedTuple

_TOKEN = re.compile(
    rb"\\(?P<word>[a-zA-Z]+)(?P<number>-?[0-9]{1,10})? ?|\\'(?P<hex>[0-9a-fA-F]{2})|\\(?P<symbol>.)"
    rb"|(?P<brace>[{}])|(?P<text>[^\\{}\r\n]+)",
    re.DOTALL,
)
_DEEPEST_GROUP = 1000
_CHARACTERS = {
    **dict.fromkeys([b"par", b"line", b"cell", b"nestcell", b"sect", b"page", b"\n", b"\r"], "\n"),
    **{b"tab": "\t", b"~": "\xa0", b"_": "\u2011", b"emspace": "\u2003", b"enspace": "\u2002", b"qmspace": "\u2005"},
    **{b"endash": "\u2013", b"emdash": "\u2014", b"bullet": "\u2022", b"zwnj": "\u200c", b"zwj": "\u200d"},
    **{b"lquote": "\u2018", b"rquote": "\u2019", b"ldblquote": "\u201c", b"rdblquote": "\u201d"},
}
_NOT_TEXT = {
    *(b"*", b"fonttbl", b"colortbl", b"stylesheet", b"info", b"pict", b"fldinst", b"sp", b"shprslt", b"xe", b"tc"),
    *(b"listtable", b"listoverridetable", b"revtbl", b"nonesttables", b"NeXTGraphic"),
    *(part + side for part in (b"header", b"footer") for side in (b"", b"l", b"r", b"f")),
}
"""The control words that start a group without text. `*` marks any group that a reader may skip."""
_TEXT_AFTER_STAR = {b"footnote", b"shpinst"}
_CODE_PAGES = {
    **{77: "mac_roman", 128: "cp932", 129: "cp949", 130: "johab", 134: "gbk", 136: "cp950", 161: "cp1253"},
    **{162: "cp1254", 163: "cp1258", 177: "cp1255", 178: "cp1256", 186: "cp1257", 204: "cp1251", 222: "cp874"},
    **{0: "cp1252", 238: "cp1250"},
}
"""Maps a font's `fcharset` number to a Python codec."""
_DEFAULT_CODE_PAGES = {b"mac": "mac_roman", b"pc": "cp437", b"pca": "cp850"}
_SYMBOL_BULLETS = re.compile("[\uf000-\uf0ff](?=\t)")  # Lists take their bullets from a font's private characters.


class _Group(NamedTuple):
    """The state that a closing brace restores."""

    is_text: bool = True
    is_deleted: bool = False
    is_footnote: bool = False
    font: int | None = None
    substitute_bytes: int = 1
    """How many bytes follow each Unicode character, for readers that know no Unicode."""


def rtf_text(content: bytes) -> str:
    if not (start := re.match(rb"(?:\xef\xbb\xbf)?\s*(?={\\rtf)", content)):
        raise ValueError("it does not start with {\\rtf; give --input-format text if it is plain text")
    return _Reader().read(content, start.end())


class _Reader:
    def __init__(self) -> None:
        self._body, self._footnotes = StringIO(), StringIO()
        self._group = _Group()
        self._outer: list[_Group] = []
        self._code_page = "cp1252"
        self._font_code_pages: dict[int | None, str] = {}
        self._default_font: int | None = None
        self._undecoded = bytearray()  # A character of two bytes may span two tokens.
        self._bytes_to_skip = 0

    def read(self, content: bytes, position: int) -> str:
        while token := _TOKEN.search(content, position):
            position, kind = token.end(), token.lastgroup
            if kind == "text":
                self._add_bytes(token[0])
            elif kind == "hex":
                self._add_bytes(bytes([int(token["hex"], 16)]))
            elif token["symbol"] in (b"\\", b"{", b"}"):
                self._add_bytes(token["symbol"])
            elif token["word"] == b"bin":
                position += max(0, int(token["number"] or 0))
            else:
                self._decode()
                if kind != "brace":
                    self._apply_control_word(token["word"] or token["symbol"], int(token["number"] or 1))
                elif token[0] == b"{":
                    self._open_group()
                else:
                    self._group = self._outer.pop()
                    if not self._outer:
                        return self._text()
        raise ValueError("it is cut short")

    def _open_group(self) -> None:
        if len(self._outer) == _DEEPEST_GROUP:
            raise ValueError(f"its groups nest more than {_DEEPEST_GROUP:,} deep")
        self._outer.append(self._group)

    def _apply_control_word(self, word: bytes, number: int) -> None:
        group = self._group
        if word in _CHARACTERS:
            self._write(_CHARACTERS[word])
        elif word == b"u":
            self._write(chr(number % 0x10000))
            self._bytes_to_skip = group.substitute_bytes
        elif word in _NOT_TEXT:
            self._group = group._replace(is_text=False)
        elif word in _TEXT_AFTER_STAR:
            is_footnote = group.is_footnote or word == b"footnote"
            self._group = group._replace(is_text=self._outer[-1].is_text, is_footnote=is_footnote)
            self._write("\n")
        elif word == b"uc":
            self._group = group._replace(substitute_bytes=max(0, number))
        elif word == b"deleted":
            self._group = group._replace(is_deleted=number != 0)
        elif word == b"plain":
            self._group = group._replace(is_deleted=False, font=None)
        elif word == b"f":
            self._group = group._replace(font=number)
        elif word == b"deff":
            self._default_font = number
        elif word == b"fcharset" and number in _CODE_PAGES:
            self._font_code_pages[group.font] = _CODE_PAGES[number]
        elif word == b"ansicpg" and number:
            self._code_page = codecs.lookup("mac_roman" if number == 10000 else f"cp{number}").name
        elif word in _DEFAULT_CODE_PAGES:
            self._code_page = _DEFAULT_CODE_PAGES[word]

    def _add_bytes(self, data: bytes) -> None:
        skipped = min(self._bytes_to_skip, len(data))
        self._bytes_to_skip -= skipped
        if self._group.is_text:
            self._undecoded += data[skipped:]

    def _decode(self) -> None:
        self._bytes_to_skip = 0
        if self._undecoded:
            font = self._default_font if self._group.font is None else self._group.font
            self._write(self._undecoded.decode(self._font_code_pages.get(font, self._code_page), "replace"))
            self._undecoded.clear()

    def _write(self, text: str) -> None:
        if self._group.is_text and not self._group.is_deleted:
            (self._footnotes if self._group.is_footnote else self._body).write(text)

    def _text(self) -> str:
        text = _SYMBOL_BULLETS.sub("\u2022", f"{self._body.getvalue().rstrip()}\n{self._footnotes.getvalue()}")
        text = text.replace("\0", "")
        # RTF writes an emoji as two UTF-16 surrogates, which the round trip joins into one character.
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
