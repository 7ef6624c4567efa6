"""A JSON file of any size as a stream of records, each parsed by the standard library.

ijson streams too, but its errors have no line, it refuses the NaN that Python's own logs hold, and it scans a long
string again for every buffer that it reads.
"""

import json
import re
from collections.abc import Iterator

from draftmesh.services.ingest.sources import BLOCK_CHARS, Record, Source

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joining files leaves byte order marks between records.
# Matches, at the position of a JSON error, a token or a string that the end of the buffer may have cut off.
_CUT_OFF = re.compile(r'(?s:.{0,12})\Z|"(?:[^"\\\n]++|\\.)*+\\?\Z')


def json_records(source: Source, blocks: Iterator[str]) -> Iterator[Record]:
    """Yields each top-level JSON value, however many lines it spans. A top-level array yields its items instead."""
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
        """Skips white space and returns the next character, or an empty string at the end of the file."""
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
        """Reads more blocks into the buffer, and returns False at the end of the file.

        The unparsed text at least doubles, so that the repeated attempts to parse a long record take linear time in
        all.
        """
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (block := next(self._blocks, None)):
            parts.append(block)
            added += len(block)
        self._text, self._at = "", 0  # Free the old buffer before the longer one is allocated.
        self._text = "".join(parts)
        return added > 0
