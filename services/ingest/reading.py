"""Files as documents. Each format is one function in `_READERS`."""

import codecs
import stat
from collections.abc import Callable, Iterable, Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from draftmesh.shared.errors import DraftmeshError

Document = Iterable[str]
"""A document's text in blocks of any size, so that a long one is never held whole."""
Format = Literal["text", "json_lines", "document_list"]
Progress = Callable[[int], None]
"""Is told the number of bytes read since its last call."""
Decoded = TypeVar("Decoded")

_BLOCK_CHARS = 1 << 16
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson", ".json"}
# As plain text these would make a corpus of delimiters, and nobody would notice.
_UNREAD_SUFFIXES = {".csv", ".tsv", ".parquet", ".gz"}


class Source(msgspec.Struct, frozen=True):
    path: str
    format: Format
    label: str
    """What messages call it."""
    size_bytes: int


class _Row(msgspec.Struct):
    text: str


class _DocumentList(msgspec.Struct):
    documents: list[str]


def find_sources(paths: Iterable[str | Path]) -> list[Source]:
    """Checks every path before any is read."""
    sources = []
    for given in paths:
        path = Path(given).expanduser()
        try:
            status = path.stat()
        except OSError as error:
            raise _unreadable(str(given), error) from None
        if not stat.S_ISREG(status.st_mode):
            raise DraftmeshError(f"{given} is not a file; name the corpus's files one by one.")
        suffix = path.suffix.lower()
        if suffix in _UNREAD_SUFFIXES:
            raise DraftmeshError(f"{given} is a {suffix} file; convert it to JSON Lines or plain text.")
        kind: Format = "json_lines" if suffix in _JSON_LINES_SUFFIXES else "text"
        sources.append(Source(str(path), kind, str(given), status.st_size))
    if not sources:
        raise DraftmeshError("Name at least one file to ingest.")
    return sources


def read_documents(sources: Iterable[Source], progress: Progress = lambda _: None) -> Iterator[Document]:
    for source in sources:
        yield from _READERS[source.format](source, progress)


def _read_text(source: Source, progress: Progress) -> Iterator[Document]:
    def blocks() -> Iterator[str]:
        line = 1
        for block in _decoded(source, progress, by_line=False):
            _check_text(block, source, line)
            line += block.count("\n")
            yield block

    yield blocks()


def _read_json_lines(source: Source, progress: Progress) -> Iterator[Document]:
    decoder: msgspec.json.Decoder[str | _Row] = msgspec.json.Decoder(str | _Row)
    for number, line in enumerate(_decoded(source, progress, by_line=True), 1):
        if not line.isspace():
            _check_text(line, source, number)
            row = _parse(decoder, line, f"{source.label}, line {number}", 'a JSON string or an object with "text"')
            yield (row if isinstance(row, str) else row.text,)


def _read_document_list(source: Source, progress: Progress) -> Iterator[Document]:
    body = Path(source.path).read_bytes().removeprefix(codecs.BOM_UTF8)
    documents = _parse(msgspec.json.Decoder(_DocumentList), body, source.label, '{"documents": [string]}').documents
    del body
    progress(source.size_bytes)
    documents.reverse()
    while documents:
        yield (documents.pop(),)


_READERS: dict[Format, Callable[[Source, Progress], Iterator[Document]]] = {
    "text": _read_text,
    "json_lines": _read_json_lines,
    "document_list": _read_document_list,
}


def _decoded(source: Source, progress: Progress, *, by_line: bool) -> Iterator[str]:
    """Lines or blocks, with every line end as a newline. Bad bytes pass as surrogates, to be named by their line."""
    try:
        with Path(source.path).open("rb") as raw, TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as file:
            position = 0
            while text := file.readline() if by_line else file.read(_BLOCK_CHARS):
                previous, position = position, raw.tell()
                if position > previous:
                    progress(position - previous)
                yield text
    except OSError as error:
        raise _unreadable(source.label, error) from None


def _check_text(text: str, source: Source, first_line: int) -> None:
    bad = text.find("\0")  # Valid UTF-8, but in practice a binary file or UTF-16.
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise DraftmeshError(f"{source.label}, line {line}: this is not UTF-8 text; save it as UTF-8.")


def _parse(decoder: msgspec.json.Decoder[Decoded], data: str | bytes, place: str, expected: str) -> Decoded:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f"{place}: expected {expected} ({error}).") from None


def _unreadable(label: str, error: OSError) -> DraftmeshError:
    return DraftmeshError(f"Cannot read {label}: {(error.strerror or str(error)).lower()}.")
