"""From the paths that a user gives to the files to read."""

import codecs
import glob
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.sources import (
    BAD_BYTES_AS_NUL,
    BLOCK_CHARS,
    STDIN,
    UNKNOWN_SIZE,
    Format,
    InputSettings,
    Source,
    open_bytes,
    unreadable,
)
from draftmesh.shared.errors import DraftmeshError

_FORMATS: dict[str, Format] = {
    "json": "json_lines",
    "jsonl": "json_lines",
    "ndjson": "json_lines",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
}
_ALSO_SOURCE_FILES = {"json", "csv", "tsv"}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
_DEFAULTS = InputSettings()

SKIPPED, READ_AS_TEXT = "skipped", "read_as_text"


def find_sources(
    paths: Iterable[str | Path], settings: InputSettings = _DEFAULTS, counts: Counter[str] | None = None
) -> list[Source]:
    """Checks every path before any is read. Adds to `counts` the files in folders `SKIPPED` and `READ_AS_TEXT`."""
    counts = Counter() if counts is None else counts
    try:
        "".encode(settings.encoding)
    except (LookupError, UnicodeError):
        raise DraftmeshError(f"Unknown --encoding {settings.encoding!r}; try cp1252, latin-1 or utf-16.") from None
    sources = []
    seen: set[str] = set()
    for given in map(str, paths):
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises on Office's "~$name" files)
        try:
            if not given:
                raise DraftmeshError("A path to read is empty; write . for the current folder.")
            if given == STDIN:
                sources.append(_stream(STDIN, "Standard input", settings))
            elif path.is_dir():
                sources += _chosen(given, _walk(path), settings, counts, seen)
            elif glob.has_magic(given) and not path.exists():
                sources += _chosen(given, _matches(path), settings, counts, seen)
            elif stat.S_ISREG(path.stat().st_mode):
                sources.append(_file(path, given, settings))
            else:
                sources.append(_stream(str(path), given, settings))
        except OSError as error:
            raise unreadable(error.filename or given, error) from None
    if not sources:
        raise DraftmeshError("Name at least one file or folder, or - for standard input.")
    return sources


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def _file(path: Path, label: str, settings: InputSettings) -> Source:
    kind = _FORMATS.get(settings.input_format or _suffix(path), "text")
    packed = path.suffix.lower() == ".gz"
    if kind == "parquet" and packed:
        raise DraftmeshError(f"{label} is Parquet inside gzip; unpack it first.")
    size_bytes = UNKNOWN_SIZE if packed or kind == "parquet" else path.stat().st_size
    return Source(str(path.absolute()), kind, label, size_bytes, settings.field, settings.encoding, packed)


def _stream(path: str, label: str, settings: InputSettings) -> Source:
    kind = _FORMATS.get(settings.input_format or _suffix(Path(path)), "text" if settings.input_format else "stream")
    if kind == "parquet":
        raise DraftmeshError("Parquet cannot be read from a pipe; name its file.")
    return Source(path, kind, label, UNKNOWN_SIZE, settings.field, settings.encoding, gzip=True)


def _walk(folder: Path) -> Iterator[Path]:
    """All that is not a folder, and each `.git` unopened. Links to folders are not followed."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and path.name != ".git":
            yield from _walk(path)
        else:
            yield path


def _matches(pattern: Path) -> Iterator[Path]:
    for path in sorted(map(Path, glob.glob(str(pattern), recursive=True))):  # noqa: PTH207 (absolute patterns)
        yield from _walk(path) if path.is_dir() and path.name != ".git" else [path]


def _chosen(
    given: str, paths: Iterable[Path], settings: InputSettings, counts: Counter[str], seen: set[str]
) -> list[Source]:
    """Nobody picked these files one by one, so not all are text, and not every `.json` holds records."""
    sources, repeats = [], 0
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            repeats += 1
            continue
        seen.add(real)
        if path.name == ".git" or not path.is_file() or _is_binary(source := _file(path, str(path), settings)):
            counts[SKIPPED] += 1
            continue
        if _suffix(path) in _ALSO_SOURCE_FILES and not (settings.field or settings.input_format or _has_text(source)):
            source = replace(source, format="text")
            counts[READ_AS_TEXT] += 1
        sources.append(source)
    if not sources and not repeats:
        raise DraftmeshError(f"Found no text file in {given}.")
    return sources


def _is_binary(source: Source) -> bool:
    """Text in another encoding is not binary: reading it fails, and the message says what to do."""
    if source.format == "parquet":
        return Path(source.path).name.startswith((".", "_"))  # Checksums and markers of Spark and macOS.
    with open_bytes(source, lambda _: None) as file:
        head = file.read(BLOCK_CHARS)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not _CONTROL_BYTE.search(head):
        return False
    try:
        return "\0" in codecs.getincrementaldecoder(source.encoding)(BAD_BYTES_AS_NUL).decode(head)
    except UnicodeError:
        return True


def _has_text(source: Source) -> bool:
    try:
        next(read_documents([source]), None)
    except DraftmeshError:
        return False
    return True
