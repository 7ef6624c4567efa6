"""A batch's two files. The rows still to do wait in a temporary database, so memory does not grow with them."""

import fcntl
import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec
from msgspec import Raw

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import UNKNOWN_SIZE, Source, open_bytes, require_encoding
from draftmesh.shared.store.files import os_errors, sync

_MAX_LINE_CHARS = 32 << 20
_ROW_START = b'{"id":"batch_req_'
_PROMPT_KEYS = ("tools", "instructions", "system", "messages", "input", "prompt")  # As a template orders them.


class _InputRow(msgspec.Struct):
    custom_id: str
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    body: dict[str, Raw]
    method: Literal["POST"] = "POST"


class Job(NamedTuple):
    id: str
    """Follows from the request, so that an answer is never taken for that of a line which has since been edited."""
    custom_id: str | None
    url: str
    body: bytes
    problem: str | None
    """Why the line is no request."""


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Raw


class RowError(msgspec.Struct):
    code: str
    message: str


class OutputRow(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: RowError | None


class Batch:
    def __init__(self, database: sqlite3.Connection, output: BinaryIO, total: int, done: int) -> None:
        self._database, self._output = database, output
        self.total, self.done = total, done

    def jobs(self) -> Iterator[Job]:
        """Sorted by prompt, which puts shared prefixes side by side."""
        query = "SELECT id, custom_id, url, body, problem FROM rows WHERE NOT done ORDER BY prompt, rowid"
        return map(Job._make, self._database.execute(query))

    def write(self, row: OutputRow) -> None:
        with os_errors("write the output"):
            self._output.write(msgspec.json.encode(row) + b"\n")
            self._output.flush()
        self.done += 1


@contextmanager
def open_batch(requests: str, output: Path, encoding: str, model: str | None) -> Iterator[Batch]:
    """`model` replaces that of each row. Answers that `output` has are kept, and its errors are tried again."""
    try:
        with closing(sqlite3.connect("")) as database, ExitStack() as files:
            database.execute(
                "CREATE TABLE rows (id TEXT, custom_id TEXT, url TEXT, body BLOB, problem TEXT, prompt BLOB, done INT)"
            )
            database.execute("CREATE UNIQUE INDEX requests ON rows (custom_id) WHERE problem IS NULL")
            total = _read_input(database, requests, encoding, model)
            with os_errors(f"write to {output}"):
                file, done = _resume(database, output, files)
            yield Batch(database, file, total, done)
            with os_errors(f"write to {output}"):
                os.fsync(file.fileno())
    except sqlite3.OperationalError as error:
        raise DraftmeshError(f"Cannot keep the batch in a temporary file: {error}; set TMPDIR.") from None


def _read_input(database: sqlite3.Connection, path: str, encoding: str, model: str | None) -> int:
    insert = partial(database.execute, "INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?, 0)")
    valid, first_problem = 0, None
    for number, line in _lines(path, encoding):
        try:
            job, prompt = _job(line, model)
            if insert((*job, prompt)).rowcount:
                valid += 1
                continue
            problem = "an earlier line has this custom_id"
        except UnicodeError:
            problem = f"this is not {encoding.upper()} text; name another encoding with --encoding"
        except (msgspec.DecodeError, RecursionError) as error:
            problem = str(error)
        problem = f"Line {number}: {problem}."
        first_problem = first_problem or problem
        insert((f"batch_req_line_{number}", _custom_id(line), "", b"", problem, b""))
    if not valid:
        shape = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
        raise DraftmeshError(f"{path} has no line like {shape}. {first_problem or 'It is empty.'}")
    total: int = database.execute("SELECT count(*) FROM rows").fetchone()[0]
    return total


def _lines(path: str, encoding: str) -> Iterator[tuple[int, str]]:
    require_encoding(encoding)
    source = Source(path, "json_lines", path, UNKNOWN_SIZE, gzip=True)
    try:
        with open_bytes(source, lambda _: None) as file, TextIOWrapper(file, encoding, "surrogateescape") as text:
            for number, line in enumerate(iter(partial(text.readline, _MAX_LINE_CHARS), ""), 1):
                rest = line
                while len(rest) == _MAX_LINE_CHARS and not rest.endswith("\n"):  # Its start alone is no valid JSON.
                    rest = text.readline(_MAX_LINE_CHARS)
                if line := line.strip().removeprefix("\ufeff"):
                    yield number, line
    except UnicodeError:
        raise DraftmeshError(f"{path} is not {encoding.upper()} text; name another encoding with --encoding.") from None


def _job(line: str, model: str | None) -> tuple[Job, bytes]:
    """With what to sort it by. Values stay as they are written, so that no number is rounded."""
    row = msgspec.json.decode(line.encode(), type=_InputRow)
    fields: dict[str, Any] = {key: value for key, value in row.body.items() if key not in ("stream", "stream_options")}
    if model:
        fields["model"] = model
    body = msgspec.json.format(msgspec.json.encode(fields), indent=-1)
    digest = hashlib.sha256(msgspec.json.encode([row.custom_id, row.url]) + body).hexdigest()[:32]
    prompt = msgspec.json.format(msgspec.json.encode([fields.get(key) for key in _PROMPT_KEYS]), indent=-1)
    return Job(f"batch_req_{digest}", row.custom_id, row.url, body, None), prompt


def _custom_id(line: str) -> str | None:
    try:
        found = msgspec.json.decode(line.encode(errors="replace"), type=dict[str, Raw])["custom_id"]
        return str(msgspec.json.decode(found, type=str | int))
    except (msgspec.DecodeError, RecursionError, KeyError):
        return None


def _resume(database: sqlite3.Connection, path: Path, files: ExitStack) -> tuple[BinaryIO, int]:
    """The output, locked and open for appending, and how many answers it has. Nothing else is ever overwritten."""
    if path.exists() and not path.is_file():
        raise DraftmeshError(f"--output must be a file, so that the batch can be resumed, and {path} is not.")
    file, done, has_others = _locked(path, files), 0, False
    mark = "UPDATE rows SET done = 1 WHERE custom_id = ? AND problem IS NULL AND id = ? AND NOT done"
    for number, _, row in _output_rows(file, path):
        if not row or row.error:
            has_others = True
        elif database.execute(mark, (row.custom_id, row.id)).rowcount:
            done += 1
        else:
            raise DraftmeshError(
                f"Line {number} of {path} answers a request or a model that this batch does not have "
                f"({row.custom_id!r}); name another --output, or delete that line."
            )
    if has_others:
        path = path.resolve()
        answers = _locked(partial_path := path.with_name(f".{path.name}.partial"), files)
        answers.truncate(0)
        os.fchmod(answers.fileno(), path.stat().st_mode)
        answers.writelines(line for _, line, row in _output_rows(file, path) if row and not row.error)
        answers.flush()
        sync(partial_path)
        partial_path.replace(path)
        return answers, done
    return file, done


def _locked(path: Path, files: ExitStack) -> BinaryIO:
    file = files.enter_context(path.open("a+b"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DraftmeshError(f"Another batch is writing to {path}.") from None
    return file


def _output_rows(file: BinaryIO, path: Path) -> Iterator[tuple[int, bytes, OutputRow | None]]:
    """None for an empty line, and for the last if a killed run left it unfinished."""
    file.seek(0)
    for number, line in enumerate(file, 1):
        if line.isspace() or (
            not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)].rstrip(b"\0"))
        ):
            yield number, line, None
            continue
        try:
            row = msgspec.json.decode(line, type=OutputRow)
        except (msgspec.DecodeError, UnicodeDecodeError):
            row = None
        if not row or not line.startswith(_ROW_START):
            raise DraftmeshError(f"Line {number} of {path} is not one that `batch` wrote; name another --output.")
        yield number, line, row
