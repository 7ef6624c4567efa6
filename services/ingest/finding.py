"""Expands the paths, folders and globs that a user gives into the files to read."""

import codecs
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.excluding import EMPTY, Exclusions
from draftmesh.services.ingest.file_types import compression_of
from draftmesh.services.ingest.sensitive import is_batch_output, is_request_log, text_head
from draftmesh.services.ingest.sources import (
    BLOCK_CHARS,
    FORMATS,
    STDIN,
    UNKNOWN_SIZE,
    InputSettings,
    Source,
    open_bytes,
    require_encoding,
    unreadable,
)
from draftmesh.services.ingest.unreadable import all_unreadable, problems_of

_ALSO_SOURCE_FILES = {"json", "csv", "tsv"}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
_ROTATION = re.compile(r"[.-][0-9][0-9_-]*$")  # What logrotate appends: a number, or a date.
_DEFAULTS = InputSettings()

_NAMED_PER_REASON = 8

Reason = Callable[[Path], str | None]


@dataclass
class Findings:
    """What the user should know about the files that were found in folders and globs."""

    skipped: defaultdict[str, dict[Path, None]] = field(default_factory=lambda: defaultdict(dict))
    """The skipped paths for each reason. The inner dict serves as an ordered set."""
    read_as_text: int = 0
    unreadable: list[str] = field(default_factory=list)
    """An error message for each file or folder that cannot be read."""

    def skipped_lines(self, *, whole: bool = False) -> Iterator[str]:
        for reason, paths in self.skipped.items():
            if reason == EMPTY and not whole:
                continue
            named = [str(path) if str(path).isprintable() else repr(str(path)) for path in paths]
            more = 0 if whole else max(0, len(named) - _NAMED_PER_REASON)
            yield f"Skipped ({reason}): {', '.join(named[: len(named) - more])}" + f" and {more:,} more" * bool(more)


def find_sources(
    paths: Iterable[str | Path],
    settings: InputSettings = _DEFAULTS,
    findings: Findings | None = None,
    *,
    private: Iterable[str | Path] | None = (),
    check: bool = True,
) -> list[Source]:
    """Lists the files to build a corpus from. Paths in `private` are never read; None turns all `Exclusions` off.

    Without `check`, unreadable files are neither looked for nor refused.
    """
    findings = findings or Findings()
    secrets = {Path(path).expanduser().resolve() for path in private or ()}

    def reason_under(root: Path) -> Reason:
        if private is None:
            return lambda path: "hidden" if path.name == ".git" else None
        exclusions = Exclusions(root.resolve(), settings.exclude, secrets)
        return lambda path: exclusions.reason(root.resolve() / path.relative_to(root))

    require_encoding(settings.encoding)
    named = None if private is None else Exclusions(Path.cwd(), settings.exclude, secrets)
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
                sources += _chosen(given, _walk(path, reason_under(path), findings), settings, findings, seen)
            elif glob.has_magic(given) and not path.exists():
                root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
                sources += _chosen(given, _matches(path, root, reason_under(root), findings), settings, findings, seen)
            elif path.resolve() in secrets:
                raise DraftmeshError(f"{given} holds the API keys, and cannot be a corpus.")
            elif why := named and named.reason_if_named(path):
                findings.skipped[why][path] = None
            elif stat.S_ISREG(path.stat().st_mode):
                sources.append(_named_file(path, given, settings))
            else:
                sources.append(_stream(str(path), given, settings))
        except OSError as error:
            raise unreadable(error.filename or given, error) from None
    if check and (settings.skip_unreadable or findings.unreadable):
        problems = problems_of(sources)
        findings.unreadable += problems.values()
        sources = [source for source in sources if source not in problems]
        if not settings.skip_unreadable:
            raise all_unreadable(findings.unreadable)
        if not sources and findings.unreadable:
            raise DraftmeshError("\n  ".join(["No file can be read.", *findings.unreadable]))
    if not sources:
        skipped = "".join(f"{line}. " for line in findings.skipped_lines())
        raise DraftmeshError(f"{skipped}Name at least one file or folder, or - for standard input.")
    return sources


def _suffix(path: Path) -> str:
    return Path(_ROTATION.sub("", path.name.lower().removesuffix(".gz"))).suffix[1:]


def _file(path: Path, label: str, settings: InputSettings) -> Source:
    kind = FORMATS.get(settings.input_format or _suffix(path), "text")
    packed = path.suffix.lower() == ".gz"
    if kind == "parquet" and packed:
        raise DraftmeshError(f"{label} is Parquet inside gzip; unpack it first.")
    size_bytes = UNKNOWN_SIZE if packed or kind in ("parquet", "pdf", "docx") else path.stat().st_size
    return Source(str(path.absolute()), kind, label, size_bytes, settings.field, settings.encoding, packed)


def _named_file(path: Path, label: str, settings: InputSettings) -> Source:
    """Makes the source for a file that the user named.

    A log with a name such as `requests.log` is still read as records, because reading it as text would put its prompts
    in the corpus.
    """
    source = _file(path, label, settings)
    if source.format != "text" or settings.input_format:
        return source
    head = text_head(path)
    return replace(source, format="json_lines") if is_request_log(head) or is_batch_output(head) else source


def _stream(path: str, label: str, settings: InputSettings) -> Source:
    kind = FORMATS.get(settings.input_format or _suffix(Path(path)), "stream")
    if kind == "parquet":
        raise DraftmeshError("Parquet cannot be read from a pipe; name its file.")
    return Source(path, kind, label, UNKNOWN_SIZE, settings.field, settings.encoding, gzip=True)


def _walk(folder: Path, reason: Reason, findings: Findings) -> Iterator[Path]:
    """Yields every path under `folder` that is not skipped or a folder. Links to folders are not followed."""
    for path in sorted(folder.iterdir()):
        try:
            if why := reason(path):
                findings.skipped[why][path] = None
            elif path.is_dir() and not path.is_symlink():
                yield from _walk(path, reason, findings)
            else:
                yield path
        except OSError as error:
            findings.unreadable.append(str(unreadable(error.filename or str(path), error)))


def _matches(pattern: Path, root: Path, reason: Reason, findings: Findings) -> Iterator[Path]:
    reason = cache(reason)
    for path in sorted(map(Path, glob.glob(str(pattern), recursive=True))):  # noqa: PTH207 (absolute patterns)
        from_root = [path, *path.parents][: len(path.relative_to(root).parts)][::-1]
        if skipped := next(filter(reason, from_root), None):
            findings.skipped[str(reason(skipped))][skipped] = None
        else:
            yield from _walk(path, reason, findings) if path.is_dir() else [path]


def _chosen(
    given: str, paths: Iterable[Path], settings: InputSettings, findings: Findings, seen: set[str]
) -> list[Source]:
    """Filters files found in a folder or glob: not all are text, and not every `.json` holds records."""
    sources, repeats = [], 0
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            repeats += 1
            continue
        seen.add(real)
        if not path.is_file() or _is_binary(source := _file(path, str(path), settings)):
            findings.skipped["not a text file"][path] = None
            continue
        if _suffix(path) in _ALSO_SOURCE_FILES and not (settings.field or settings.input_format or _has_text(source)):
            source = replace(source, format="text")
            findings.read_as_text += 1
        sources.append(source)
    if not (sources or repeats or findings.unreadable):
        raise DraftmeshError(
            " ".join(f"{line}." for line in (f"Found no text file in {given}", *findings.skipped_lines()))
        )
    return sources


def _is_binary(source: Source) -> bool:
    """Whether to skip a file as binary.

    Text in another encoding does not count as binary, so that reading it fails with a message that says what to do.
    """
    if source.format == "parquet":
        return Path(source.path).name.startswith((".", "_"))  # Checksums and markers of Spark and macOS.
    if source.format in ("pdf", "docx", "rtf"):
        return Path(source.path).name.startswith("~$")  # Word's lock on an open document.
    try:
        with open_bytes(source, lambda _: None) as file:
            head = file.read(BLOCK_CHARS)
    except DraftmeshError:  # The build will hit the same error, and report this file with the other unreadable ones.
        return False
    if compression_of(head):
        return True
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not _CONTROL_BYTE.search(head):
        return False
    try:
        return "\0" in codecs.getincrementaldecoder(source.text_encoding)().decode(head)
    except UnicodeError:
        return True


def _has_text(source: Source) -> bool:
    try:
        next(read_documents([source]), None)
    except DraftmeshError:
        return False
    return True
