"""The text of a Word document, with its tracked changes accepted.

The XML is streamed and no tree is built: a small file can unpack to millions of elements.
"""

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import StringIO
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from lxml import etree

XML_SUFFIXES = (".xml", ".rels")
_BLOCK_BYTES = 1 << 16
_DEEPEST_ELEMENT = 1000
_LEVELS = {str(level): level for level in range(9)}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "\N{NON-BREAKING HYPHEN}"}
_SKIPPED = {
    *("del", "moveFrom", "pPrChange", "rPrChange", "trPrChange"),  # What tracked changes have replaced.
    "Choice",  # A text box is stored twice, and every program writes the `Fallback` that follows.
    "rt",  # The pronunciation above a Japanese word.
    "tabs",  # A paragraph's tab stops, which are also named `tab`.
}

Attributes = Mapping[str, str]


def word_text(archive: ZipFile) -> str:
    main = _Relationships(archive, "").parts.get("officeDocument", "word/document.xml")
    parts = _Relationships(archive, main).parts
    lists = _Lists()
    for name in filter(None, map(parts.get, ("styles", "numbering"))):
        _stream(archive, name, lists)
    body = _Body(lists)
    for name in main, *filter(None, map(parts.get, ("footnotes", "endnotes"))):
        _stream(archive, name, body)
    return body.output.getvalue()


class _Handler:
    """A target for lxml's parser. Subclasses see names without namespaces, which differ in Strict Open XML."""

    def start(self, tag: str, attributes: Attributes) -> None:
        local = {key.rpartition("}")[2]: value for key, value in attributes.items()} if attributes else {}
        self.enter(tag.rpartition("}")[2], local)

    def enter(self, name: str, attributes: Attributes) -> None:
        raise NotImplementedError

    def doctype(self, *_: Any) -> None:
        raise ValueError("it has a DTD, which Word never writes")  # Its entities could multiply the text.

    def close(self) -> None:
        """lxml requires this method."""


def _stream(archive: ZipFile, name: str, handler: _Handler) -> None:
    # Refuse what could unpack without limit: the size check counts only XML parts, and zipfile puts no bound on the
    # output of other compression methods.
    if not name.endswith(XML_SUFFIXES) or archive.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise ValueError(f"its part {name!r:.80} is not stored as Word stores XML")
    parser = etree.XMLParser(target=handler, resolve_entities="internal")
    with archive.open(name) as part:
        while block := part.read(_BLOCK_BYTES):
            parser.feed(block)
    parser.close()


class _Relationships(_Handler):
    """Finds the parts that the part `owner` refers to. Their names are not fixed."""

    def __init__(self, archive: ZipFile, owner: str) -> None:
        self.parts: dict[str, str] = {}
        """Maps the last word of each relationship's type to the name of its part in the archive."""
        self._names = set(archive.namelist())
        self._folder, file = posixpath.split(owner)
        if (name := posixpath.join(self._folder, "_rels", f"{file}.rels")) in self._names:
            _stream(archive, name, self)

    def enter(self, name: str, attributes: Attributes) -> None:
        target = posixpath.normpath(posixpath.join(self._folder, attributes.get("Target", ""))).lstrip("/")
        if target in self._names:
            self.parts[attributes.get("Type", "").rpartition("/")[2]] = target


@dataclass
class _Paragraph:
    properties: dict[str, str] = field(default_factory=dict)
    """The values of the paragraph's `pStyle`, `numId` and `ilvl` elements."""
    pieces: list[str] = field(default_factory=list)
    joins_next: bool = False
    """Whether a tracked change has deleted the paragraph mark, which joins this paragraph to the next."""


class _Lists(_Handler):
    """Reads the styles and the numbering, to give each item of a list its bullet or number."""

    def __init__(self) -> None:
        self._styles: dict[str, dict[str, str]] = {}
        self._definitions: dict[str, str] = {}  # The `abstractNumId` of each `numId`.
        self._formats: dict[tuple[str, str], str] = {}  # The `numFmt` by `abstractNumId` and level.
        self._counts: dict[str, Counter[int]] = {}  # The items so far, by `numId` and level.
        self._parent = self._id = self._level = ""

    def enter(self, name: str, attributes: Attributes) -> None:
        value = attributes.get("val", "")
        if name in ("style", "abstractNum", "num"):
            self._parent, self._id = name, attributes.get(f"{name}Id", "")
        elif name == "lvl":
            self._level = attributes.get("ilvl", "")
        elif self._parent == "style" and name in ("numId", "ilvl", "outlineLvl"):
            self._styles.setdefault(self._id, {})[name] = value
        elif (self._parent, name) == ("abstractNum", "numFmt"):
            self._formats[self._id, self._level] = value
        elif (self._parent, name) == ("num", "abstractNumId"):
            self._definitions[self._id] = value

    def next_marker(self, paragraph: _Paragraph) -> str:
        """Returns an empty string for a paragraph outside any list, and for a heading."""
        properties = self._styles.get(paragraph.properties.get("pStyle", ""), {}) | paragraph.properties
        number, level = properties.get("numId", ""), _LEVELS.get(properties.get("ilvl", ""), 0)
        kind = self._formats.get((self._definitions.get(number, "none"), str(level)), "none")
        if kind == "none" or properties.get("outlineLvl") in _LEVELS:
            return ""
        counts = self._counts.setdefault(number, Counter())
        counts[level] += 1
        for deeper in range(level + 1, len(_LEVELS)):
            del counts[deeper]
        return "  " * level + ("* " if kind == "bullet" else f"{counts[level]}. ")


class _Body(_Handler):
    def __init__(self, lists: _Lists) -> None:
        self.output = StringIO()
        self._lists = lists
        self._path = [""]  # The names of the open elements.
        self._skipped_from: int | None = None  # The length of `_path` at the element that is being skipped.
        self._paragraphs = [_Paragraph()]  # A text box puts paragraphs inside a paragraph.
        self._carried: list[str] = []  # The text that the next paragraph starts with.
        self._was_compact = self._follows_empty = False

    def enter(self, name: str, attributes: Attributes) -> None:
        if len(self._path) > _DEEPEST_ELEMENT:
            raise ValueError(f"its elements nest more than {_DEEPEST_ELEMENT:,} deep")
        self._path.append(name)
        if self._skipped_from:
            return
        paragraph = self._paragraphs[-1]
        if name == "p":
            self._paragraphs.append(_Paragraph(pieces=self._carried))
            self._carried = []
        elif name in _SKIPPED:
            self._skipped_from = len(self._path)
            if self._path[-2:] == ["trPr", "del"]:  # The change deletes the whole row of a table.
                self._skipped_from -= 2
            elif self._path[-3:-1] == ["pPr", "rPr"] and name != "rPrChange":
                paragraph.joins_next = True
        elif name in _CHARACTERS:
            paragraph.pieces.append(_CHARACTERS[name])
        elif name in ("pStyle", "numId", "ilvl"):
            paragraph.properties[name] = attributes.get("val", "")

    def data(self, text: str) -> None:
        if self._path[-1] == "t" and not self._skipped_from:
            self._paragraphs[-1].pieces.append(text)

    def end(self, _: str) -> None:
        name = self._path.pop()
        if self._skipped_from:
            if len(self._path) < self._skipped_from:
                self._skipped_from = None
        elif name == "p":
            paragraph = self._paragraphs.pop()
            if paragraph.joins_next:
                self._carried = paragraph.pieces
            else:
                self._write(paragraph)

    def close(self) -> None:
        self._write(_Paragraph(pieces=self._carried))
        self._carried = []

    def _write(self, paragraph: _Paragraph) -> None:
        """Leaves a blank line between paragraphs, but none around a list's item or an indented line of code."""
        if not (text := "".join(paragraph.pieces).rstrip()):
            self._follows_empty = True
            return
        marker = self._lists.next_marker(paragraph)
        is_compact = bool(marker) or text[0].isspace()
        is_close = (is_compact or self._was_compact) and not self._follows_empty
        self.output.write(("\n" if is_close else "\n\n") + marker + text)
        self._was_compact, self._follows_empty = is_compact, False
