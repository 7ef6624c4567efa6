"""JSON, CSV and Parquet as a stream of records, each with the place where it starts."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import chain, islice
from typing import Any, NamedTuple

from draftmesh.services.ingest.sources import BLOCK_CHARS, Progress, Source, text_blocks, unreadable
from draftmesh.shared.errors import DraftmeshError

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joining files leaves byte order marks between records.
_LONGEST_JSON_ATOM = len(r"\ud83d\ude00")
_HEADER_SEARCH_LINES = 32
_PARQUET_BATCH_ROWS = 256


class Record(NamedTuple):
    line: int
    """For `Source.error`."""
    value: Any
    """A JSON value, or a table's row as a dict."""


def read_records(source: Source, columns: Sequence[str], progress: Progress = lambda _: None) -> Iterator[Record]:
    """A table must have one of `columns`, and gives only those. Whatever is not a table is read as JSON."""
    if source.format == "parquet":
        return _parquet_records(source, columns, progress)
    if source.format in ("csv", "tsv"):
        return csv_records(source, text_blocks(source, progress), columns)
    return json_records(source, text_blocks(source, progress))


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
    """Holds about one record of a file. Streaming parsers know no lines, and are quadratic in a string's length."""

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
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_JSON_ATOM
                line, cause = self.line + self._text.count("\n", self._at, error.pos), error.msg
                found = self._text[error.pos : error.pos + 16].partition("\n")[0]
            except (RecursionError, ValueError):
                raise self._source.error(self.line, "the JSON is nested too deeply, or has an endless number") from None
            else:
                record = Record(self.line, value)
                self._advance(end)
                return record
            if not (cut and self._read_more()):
                if "control character" in cause:
                    cause = "A string is not closed on its line, or holds a raw tab"
                elif cause == "Expecting value" and found:
                    cause = f"Unexpected {found!r}"
                place = f" on line {line}" * (line > self.line)
                cause = cause[0].lower() + cause[1:].removesuffix(" starting at")
                raise self._source.error(self.line, f"this is not valid JSON ({cause}{place})")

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


def csv_records(source: Source, blocks: Iterator[str], columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(sys.maxsize)
    lines = _lines(blocks)
    if not (found := _find_header(source, lines, columns)):
        return
    header_line, delimiter, header = found
    places = _column_places(source, header, columns)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # Typed as "a, b, c".
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = header_line + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                if any(row[len(header) :]):
                    raise source.error(line, f"the row has more cells than the header; quote text with {delimiter!r}")
                if len(row) <= max(places.values()):
                    raise source.error(line, f"the row has only {len(row)} of the header's {len(header)} cells")
                yield Record(line, {name: row[place] for name, place in places.items()})
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise source.error(line, f"the quotes in this row do not match ({error})") from None


def _find_header(source: Source, lines: Iterator[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The line, the delimiter under which it names one of `columns`, and its cells. Titles may stand above it."""
    delimiters = "\t,;|" if source.format == "tsv" else ",;\t|"
    wanted = set(map(_plain, columns))
    widest: list[str] = []
    spent = ""  # Delimiters under which a row has been seen: what follows it is data, even if it reads "text".
    for number, line in enumerate(islice(lines, _HEADER_SEARCH_LINES), 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter))
            if delimiter not in spent and (len(cells) > 1 or not spent) and wanted.intersection(map(_plain, cells)):
                return number, delimiter, cells
            names = [cell for cell in cells if cell.strip(" " + delimiters)]
            spent += delimiter * (len(names) > 1)
            if len(widest) < min(len(names), 2):
                widest = names
    if widest or any(line.strip() for line in lines):
        raise _no_column(source, widest, columns)
    return None


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    parts: list[str] = []
    for part in chain.from_iterable(map(StringIO, blocks)):
        parts.append(part)
        if part.endswith("\n"):
            yield "".join(parts)
            parts.clear()
    if parts:
        yield "".join(parts)


def _parquet_records(source: Source, columns: Sequence[str], progress: Progress) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) as file:
            header = file.schema_arrow.names
            names = {name: header[place] for name, place in _column_places(source, header, columns).items()}
            number, reported, stored_bytes = 0, 0, source.stored_bytes
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=list(names.values()), use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    # A table's null is an empty cell.
                    yield Record(number, {name: "" if row[key] is None else row[key] for name, key in names.items()})
                share = stored_bytes * number // file.metadata.num_rows
                progress(share - reported)
                reported = share
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise unreadable(source.label, error) from None


def _column_places(source: Source, header: list[str], columns: Sequence[str]) -> dict[str, int]:
    places = {}
    for name in columns:
        matches = [place for place, cell in enumerate(header) if cell == name] or [
            place for place, cell in enumerate(header) if _plain(cell) == _plain(name)
        ]
        if len(matches) > 1:
            raise DraftmeshError(f"{source.label} has {len(matches)} columns named {name!r}; rename all but one.")
        if matches:
            places[name] = matches[0]
    if not places:
        raise _no_column(source, header, columns)
    return places


def _plain(name: str) -> str:
    return name.strip().strip('"').casefold()


def _no_column(source: Source, header: Iterable[str], columns: Sequence[str]) -> DraftmeshError:
    return DraftmeshError(f"{source.label} has no column {columns[0]!r}; name one with --field: {listed(header)}.")


def listed(names: Iterable[str]) -> str:
    text = ", ".join(map(repr, names))
    return text if len(text) <= 200 else f"{text[:200]}…"
