"""A JSON file of any size as a stream of records, each parsed by the standard library.

ijson streams too, but its errors have no line, it refuses the NaN that Python's own logs hold, and it scans a long
string again for every buffer that it reads.
"""

import json
import re
from collections.abc import Iterator

from draftmesh.services.ingest.sources import BLOCK_CHARS, Record, Source

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joining files leaves byte order marks between records.
# From the place of an error: a token or a string that the end of the buffer may have cut.
_CUT_OFF = re.compile(r'(?s:.{0,12})\Z|"(?:[^"\\\n]++|\\.)*+\\?\Z')


def json_records(source: Source, blocks: Iterator[str]) -> Iterator[Record]:
    """The values at the top level, however they are spread over lines. An array there stands for its items."""
    cursor = _JsonCursor(source, blocks)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.record()
            continue
        while not cursor.take("]"):
            yield cursor.record()
            if not cursor.take(",") and cursor.peek() != "]":
                raise source.error(cursor.line, "this is not valid JSON (expecting ',' or ']')")


class _JsonCursor:
    """Buffers about one record of a file."""

    def __init__(self, source: Source, blocks: Iterator[str]) -> None:
        self._source, self._blocks = source, blocks
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character after white space, or none at the end."""
        while True:
            match = _NOT_SPACE.search(self._text, self._at)
            self._advance(match.start() if match else len(self._text))
            if match or not self._read_more():
                return match[0] if match else ""

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def record(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = bool(_CUT_OFF.match(self._text, error.pos))
                line = self.line + self._text.count("\n", self._at, error.pos)
                cause, found = error.msg, self._text[error.pos : error.pos + 16]
            except (RecursionError, ValueError):
                raise self._source.error(self.line, "the JSON is nested too deeply, or has an endless number") from None
            else:
                record = Record(self.line, value)
                self._advance(end)
                return record
            if not (may_be_cut and self._read_more()):
                rest_of_line = found.partition("\n")[0]
                place = repr(rest_of_line) if rest_of_line else "the end of the line"
                raise self._source.error(self.line, f"this is not valid JSON ({cause}: {place}, line {line})")

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to
        if to > BLOCK_CHARS and 2 * to > len(self._text):
            self._text, self._at = self._text[to:], 0

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that parsing a long record again and again takes linear time."""
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (block := next(self._blocks, None)):
            parts.append(block)
            added += len(block)
        self._text, self._at = "", 0  # Freed before the longer text is made.
        self._text = "".join(parts)
        return added > 0
