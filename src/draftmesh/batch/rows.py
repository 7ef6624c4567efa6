"""A batch's requests, and which of them its output has answered.

The rows are kept in a temporary SQLite database, so memory does not grow with their number.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from draftmesh.batch.model import Models, Wanted
from draftmesh.batch.output import Origin, Output, OutputRow, open_output
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import UNKNOWN_SIZE, Source, open_bytes, require_encoding

_MAX_LINE_CHARS = 32 << 20
_PROMPT_KEYS = ("tools", "instructions", "system", "messages", "input", "prompt")  # In a chat template's order.


class _InputRow(msgspec.Struct):
    custom_id: str
    url: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank"
    ]
    body: dict[str, Raw]
    method: Literal["POST"] = "POST"


class Job(NamedTuple):
    id: str
    """A hash of the request, so that an old answer is not reused for a line that has since been edited."""
    custom_id: str | None
    url: str
    body: bytes
    model: str | None
    """The model that the body asks for, if it names one."""
    problem: str | None
    """Why the line is not a valid request, or None if it is one."""

    @property
    def wanted(self) -> Wanted:
        return Wanted.of(self.model, self.url)


class Batch:
    """The rows of one run. Rows that the output has answered count as done, and failed rows are sent again."""

    def __init__(self, database: sqlite3.Connection, output: Output, total: int) -> None:
        self._database, self._output = database, output
        self.total, self.done = total, 0
        self.answers_of_unknown_origin = 0
        self._origins: dict[tuple[Origin, Wanted], int] = {}
        """For each pair of an answer's origin and the model that its request asks for, the first output line."""
        pairs = database.execute("SELECT DISTINCT model, url FROM rows WHERE problem IS NULL")
        self.wanted = {Wanted.of(*pair) for pair in pairs}
        for number, row in output.answers():
            self._mark_done(number, row)

    def _mark_done(self, number: int, row: OutputRow) -> None:
        column = "id" if row.origin else "first_format_id"
        where = f"custom_id = ? AND problem IS NULL AND {column} = ? AND NOT done"
        query = f"SELECT rowid, model, url FROM rows WHERE {where}"
        if not (found := self._database.execute(query, (row.custom_id, row.id)).fetchone()):
            raise DraftmeshError(
                f"Line {number} of {self._output.path} answers a request {'' if row.origin else 'or a model '}"
                f"that this batch does not have ({row.custom_id!r}); name another --output, or delete that line."
            )
        self._database.execute("UPDATE rows SET done = 1 WHERE rowid = ?", found[:1])
        self.done += 1
        if row.origin:
            self._origins.setdefault((row.origin, Wanted.of(*found[1:])), number)
        else:
            self.answers_of_unknown_origin += 1

    def require_models(self, served: Models) -> None:
        """Refuses an output that has an answer from another model than the one that its row would get now."""
        for (origin, wanted), number in self._origins.items():
            if not wanted.name and not served.card(wanted):  # The server has gained models since.
                wanted = wanted._replace(name=origin.model)
            if not origin.is_same_model(now := served.origin(wanted)):
                raise DraftmeshError(
                    f"Line {number} of {self._output.path} was answered by {origin}, but this run has {now}; "
                    "go back to that model and its --quantize, or name another --output."
                )

    def start(self) -> Iterator[Job]:
        """Removes the output's errors, and returns the jobs.

        They are sorted by model, so that a server loads each only once, and then by prompt, to reuse cached prefixes.
        """
        self._output.keep_only_answers()
        columns = "id, custom_id, url, body, model, problem"
        query = f"SELECT {columns} FROM rows WHERE NOT done ORDER BY model, prompt, rowid"
        return map(Job._make, self._database.execute(query))

    def write(self, row: OutputRow) -> None:
        self._output.append(row)
        self.done += 1


@contextmanager
def open_batch(requests: str, output: Path, encoding: str, model: str | None) -> Iterator[Batch]:
    """Reads the requests and locks the output. If `model` is given, it replaces the model of each request."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute(
                "CREATE TABLE rows (id TEXT, custom_id TEXT, url TEXT, body BLOB, model TEXT, problem TEXT, "
                "first_format_id TEXT, prompt BLOB, done INT)"
            )
            database.execute("CREATE UNIQUE INDEX requests ON rows (custom_id) WHERE problem IS NULL")
            total = _read_input(database, requests, encoding, model)
            with open_output(output) as file:
                yield Batch(database, file, total)
    except sqlite3.OperationalError as error:
        raise DraftmeshError(f"Cannot keep the batch in a temporary file: {error}; set TMPDIR.") from None


def _read_input(database: sqlite3.Connection, path: str, encoding: str, model: str | None) -> int:
    insert = partial(database.execute, "INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0)")
    valid, first_problem = 0, None
    for number, line in _lines(path, encoding):
        try:
            job, first_format_id, prompt = _job(line, model)
            if insert((*job, first_format_id, prompt)).rowcount:
                valid += 1
                continue
            problem = "an earlier line has this custom_id"
        except UnicodeError:
            problem = f"this is not {encoding.upper()} text; name another encoding with --encoding"
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            problem = str(error)
        problem = f"Line {number}: {problem}."
        first_problem = first_problem or problem
        insert((f"batch_req_line_{number}", _custom_id(line), "", b"", None, problem, None, b""))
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
                # Skip the rest of an overlong line. Its start is invalid JSON, so the line gets an error row.
                while len(rest) == _MAX_LINE_CHARS and not rest.endswith("\n"):
                    rest = text.readline(_MAX_LINE_CHARS)
                if line := line.strip().removeprefix("\ufeff"):
                    yield number, line
    except UnicodeError:
        raise DraftmeshError(f"{path} is not {encoding.upper()} text; name another encoding with --encoding.") from None


def _job(line: str, model: str | None) -> tuple[Job, str, bytes]:
    """Parses a line into its job, the id that the job had in output format 1, and its sort key.

    The body's values stay as they are written, so that no number is rounded.
    """
    row = msgspec.json.decode(line.encode(), type=_InputRow)
    fields: dict[str, Any] = {key: value for key, value in row.body.items() if key not in ("stream", "stream_options")}
    if model:
        fields["model"] = model
    body = msgspec.json.format(msgspec.json.encode(fields), indent=-1)
    # The id leaves out the order of keys and the spelling of values. It leaves out the model too, which has many names.
    request = json.loads(body, parse_float=_number)
    asked_for = request.pop("model", None)
    canonical = json.dumps(request, sort_keys=True).encode()
    job = Job(_id(row, canonical), row.custom_id, row.url, body, str(asked_for) if asked_for else None, None)
    prompt = msgspec.json.format(msgspec.json.encode([fields.get(key) for key in _PROMPT_KEYS]), indent=-1)
    return job, _id(row, body), prompt


def _number(text: str) -> float:
    """Reads 1.0 as 1, since tools such as jq rewrite one as the other."""
    return int(number) if (number := float(text)).is_integer() else number


def _id(row: _InputRow, body: bytes) -> str:
    return "batch_req_" + hashlib.sha256(msgspec.json.encode([row.custom_id, row.url]) + body).hexdigest()[:32]


def _custom_id(line: str) -> str | None:
    try:
        found = msgspec.json.decode(line.encode(errors="replace"), type=dict[str, Raw])["custom_id"]
        return str(msgspec.json.decode(found, type=str | int))
    except (msgspec.DecodeError, RecursionError, KeyError):
        return None
