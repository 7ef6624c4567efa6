"""A file as a stream of records, each with the place where it starts. CSV and Parquet are read here."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import chain, islice

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.json_stream import json_records
from draftmesh.services.ingest.sources import Progress, Record, Source, text_blocks, unreadable

_HEADER_SEARCH_LINES = 32
_PARQUET_BATCH_ROWS = 256


def read_records(source: Source, columns: Sequence[str], progress: Progress = lambda _: None) -> Iterator[Record]:
    """Yields the records of a table, or of any other file read as JSON.

    A table must have at least one of `columns`, and its records hold only those columns.
    """
    if source.format == "parquet":
        return _parquet_records(source, columns, progress)
    if source.format in ("csv", "tsv"):
        return csv_records(source, text_blocks(source, progress), columns)
    return json_records(source, text_blocks(source, progress))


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
                if len(row) <= next(iter(places.values())):
                    raise source.error(line, f"the row has only {len(row)} of the header's {len(header)} cells")
                yield Record(line, {name: row[place] for name, place in places.items() if place < len(row)})
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise source.error(line, f"the quotes in this row do not match ({error})") from None


def _find_header(source: Source, lines: Iterator[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Finds the first line that names one of `columns`, skipping any titles above it.

    Returns its line number, its delimiter and its cells, or None if the file is blank.
    """
    delimiters = "\t,;|" if source.format == "tsv" else ",;\t|"
    wanted = set(map(_normalized, columns))
    widest: list[str] = []
    # The delimiters that have already split a line into several cells. Later lines with such a delimiter are data and
    # not a header, even if a cell reads "text".
    used_delimiters = ""
    for number, line in enumerate(islice(lines, _HEADER_SEARCH_LINES), 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter))
            if (
                delimiter not in used_delimiters
                and (len(cells) > 1 or not used_delimiters)
                and wanted.intersection(map(_normalized, cells))
            ):
                return number, delimiter, cells
            names = [cell for cell in cells if cell.strip(" " + delimiters)]
            used_delimiters += delimiter * (len(names) > 1)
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
        raise unreadable(source.label_in_sentence, error) from None


def _column_places(source: Source, header: list[str], columns: Sequence[str]) -> dict[str, int]:
    places = {}
    for name in columns:
        matches = [place for place, cell in enumerate(header) if cell == name] or [
            place for place, cell in enumerate(header) if _normalized(cell) == _normalized(name)
        ]
        if len(matches) > 1:
            raise DraftmeshError(f"{source.label} has {len(matches)} columns named {name!r}; rename all but one.")
        if matches:
            places[name] = matches[0]
    if not places:
        raise _no_column(source, header, columns)
    return places


def _normalized(name: str) -> str:
    return name.strip().strip('"').casefold()


def _no_column(source: Source, header: Iterable[str], columns: Sequence[str]) -> DraftmeshError:
    return DraftmeshError(
        f"{source.label} has no column {columns[0]!r}; name one with {source.field_option}: {listed(header)}."
    )


def listed(names: Iterable[str]) -> str:
    text = ", ".join(map(repr, names))
    return text if len(text) <= 200 else f"{text[:200]}…"
