"""One file of input, and its bytes as text."""

import codecs
import gzip
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader, RawIOBase, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.file_types import TYPES_TAKEN, binary_type_of, compression_of

if TYPE_CHECKING:
    from typing_extensions import Buffer

Format = Literal["text", "json_lines", "csv", "tsv", "parquet", "html", "pdf", "docx", "rtf", "stream", "document_list"]
"""`json_lines` is any series of JSON values or arrays of them. A `stream` has no suffix to tell its format."""
Progress = Callable[[int], None]
"""A callback that receives the number of bytes read since its last call."""
Warn = Callable[[str], None]
"""A callback that receives a sentence about a part of a file that could not be turned into text."""

FORMATS: dict[str, Format] = {
    "text": "text",
    "json": "json_lines",
    "jsonl": "json_lines",
    "ndjson": "json_lines",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "html": "html",
    "htm": "html",
    "xhtml": "html",
    "pdf": "pdf",
    "docx": "docx",
    "rtf": "rtf",
}
"""Maps a file suffix, or a value of --input-format, to the format."""
STDIN = "-"
UNKNOWN_SIZE = 1 << 60
BLOCK_CHARS = 1 << 16
_HEAD_BYTES = 128
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""NUL, and what `errors="surrogateescape"` makes of undecodable bytes."""


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    field: str | None = None
    """The key, column or dotted path that holds the text in corpus files. By default "text", or a log's answers."""
    encoding: str | None = None
    """The encoding of corpus files, such as cp1252 or utf-16. By default UTF-8, or what an HTML page declares."""
    input_format: Literal["text", "json", "csv", "tsv", "parquet", "html", "pdf", "docx", "rtf"] | None = None
    """Read every corpus file as this, whatever its suffix."""
    exclude: tuple[str, ...] = ()
    """A pattern, as in .gitignore, of what to leave out of folders and globs. Repeat the flag for several."""
    skip_unreadable: bool = False
    """Name the corpus files that cannot be read, and build without them."""


class Source(msgspec.Struct, frozen=True):
    path: str
    format: Format
    label: str
    """The source's name at the start of a message: a path, "The upload" or "Standard input"."""
    size_bytes: int
    """An upper bound on the size of the source's text, or `UNKNOWN_SIZE` if it is compressed or a pipe."""
    field: str | None = None
    encoding: str | None = None
    """The encoding that the user named, if any."""
    gzip: bool = False
    """Whether to decompress the file if it starts with gzip's magic bytes."""
    is_upload: bool = False

    @property
    def label_in_sentence(self) -> str:
        """The source's name in the middle of a message. A path keeps its case."""
        return self.label.lower() if self.is_upload or self.path == STDIN else self.label

    @property
    def field_option(self) -> str:
        """The name, for messages, of the query parameter or flag that sets `field`."""
        return "`field`" if self.is_upload else "--field"

    @property
    def text_encoding(self) -> str:
        return self.encoding or "utf-8"

    @property
    def is_pipe(self) -> bool:
        return self.path == STDIN or not Path(self.path).is_file()

    @property
    def stored_bytes(self) -> int:
        """The file's size on disk, which is the total that `Progress` is told. It is 0 for a pipe."""
        return 0 if self.is_pipe else Path(self.path).stat().st_size

    def error(self, line: int, problem: str) -> DraftmeshError:
        return DraftmeshError(f"{self.label}, {'row' if self.format == 'parquet' else 'line'} {line}: {problem}.")

    def encoding_error(self, line: int) -> DraftmeshError:
        remedy = "name another encoding with --encoding"
        if self.is_upload:
            remedy = f"save it as UTF-8. A corpus takes {TYPES_TAKEN}"
        return self.error(line, f"this is not {self.text_encoding.upper()} text, or has a NUL byte; {remedy}")


class Record(NamedTuple):
    line: int
    """The line on which the record starts, or its row number in Parquet, for error messages."""
    value: Any
    """A JSON value, or a table's row as a dict."""


class _ProgressReader(RawIOBase):
    """Reports progress by counting the bytes read, because a pipe cannot tell its position."""

    def __init__(self, file: BufferedIOBase, progress: Progress) -> None:
        self._file, self._progress = file, progress

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "Buffer") -> int:
        size = self._file.readinto(buffer)
        self._progress(size)
        return size


def is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name)) and codecs.lookup(name).name not in ("punycode", "idna")  # Those two are slow.
    except (LookupError, ValueError):
        return False


def require_encoding(name: str | None) -> None:
    if name is not None and not is_encoding(name):
        raise DraftmeshError(f"Unknown --encoding {name!r}; try cp1252, latin-1 or utf-16.")


def unreadable(label: str, error: Exception, *, read_as: str | None = None) -> DraftmeshError:
    cause = (str(getattr(error, "strerror", None) or error) or repr(error)).splitlines()[0].rstrip(".")
    if cause.partition(" ")[0].istitle():  # An acronym such as "CRC" keeps its capitals.
        cause = cause[0].lower() + cause[1:]
    what = f"{label} as {read_as}" if read_as else label
    return DraftmeshError(f"Cannot read {what}: {cause}.")


@contextmanager
def open_bytes(source: Source, progress: Progress) -> Iterator["BufferedReader[_ProgressReader] | gzip.GzipFile"]:
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False)
            if source.path == STDIN
            else Path(source.path).open("rb") as raw
        ):
            file = BufferedReader(_ProgressReader(raw, progress))
            # Check the magic bytes, because browsers unpack some downloads but keep the .gz suffix.
            yield gzip.GzipFile(fileobj=file) if source.gzip and file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(source.label_in_sentence, error) from None


def saved(source: Source, path: Path) -> Source:
    """Copies a pipe to the file `path`, so that it can be read more than once."""
    with open_bytes(source, lambda _: None) as pipe, path.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return msgspec.structs.replace(source, path=str(path), size_bytes=path.stat().st_size, gzip=False)


def text_blocks(source: Source, progress: Progress) -> Iterator[str]:
    """Yields the source's text in blocks, without a byte order mark and with every line ending as a newline."""
    line = 1
    with open_bytes(source, progress) as file, TextIOWrapper(file, source.text_encoding, "surrogateescape") as text:
        if program := compression_of(head := file.peek(_HEAD_BYTES)):
            raise _wrong_type(source, head) or DraftmeshError(
                f"{source.label} is compressed with {program}; unpack it first."
            )
        try:
            block = text.read(BLOCK_CHARS).removeprefix("\ufeff")
            if re.match(r"%PDF-\d", block):
                remedy = "send it as application/pdf" if source.is_upload else "give --input-format pdf"
                raise DraftmeshError(f"{source.label} is a PDF; {remedy}.")
            while block:
                if bad := _NOT_TEXT.search(block):
                    raise _wrong_type(source, head) or source.encoding_error(line + block.count("\n", 0, bad.start()))
                line += block.count("\n")
                yield block
                block = text.read(BLOCK_CHARS)
        except UnicodeError:  # The codec itself can fail, as for UTF-16 without a byte order mark.
            raise source.encoding_error(line) from None


def _wrong_type(source: Source, head: bytes) -> DraftmeshError | None:
    kind = binary_type_of(head)
    return DraftmeshError(f"{source.label} is {kind}. A corpus takes {TYPES_TAKEN}.") if kind else None
