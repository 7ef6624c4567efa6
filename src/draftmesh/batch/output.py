"""A batch's output file, which a later run resumes. docs/guide/batches.md describes its formats."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

import msgspec
from msgspec import Raw

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.files import os_errors

FORMAT = 2
_ROW_START = b'{"id":"batch_req_'


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Raw


class RowError(msgspec.Struct):
    code: str
    message: str


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """The format of a row, and the model that answered it."""

    format: int = FORMAT
    model: str = ""
    weights_id: str | None = None

    def is_same_model(self, other: "Origin") -> bool:
        """Compares weights ids if both are known, since one model has many paths, and a path can get new weights."""
        if self.weights_id and other.weights_id:
            return self.weights_id == other.weights_id
        return self.model == other.model

    def __str__(self) -> str:
        return repr(self.model) + (f" with the weights {self.weights_id}" if self.weights_id else "")


class OutputRow(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: RowError | None
    origin: Origin | None = msgspec.field(default=None, name="draftmesh")
    """Rows of format 1 have no origin."""


class Output:
    """The locked output file. It is unbuffered, since on a full disk a buffer would fail again when it is closed."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path, self._files = path, files
        self._file = self._locked(path)
        self._has_other_lines = False

    def answers(self) -> Iterator[tuple[int, OutputRow]]:
        """Yields each row that has no error, with the number of its line."""
        with os_errors(f"read {self.path}"):
            for number, _, row in self._rows():
                if row and not row.error:
                    yield number, row
                else:
                    self._has_other_lines = True

    def keep_only_answers(self) -> None:
        """Atomically rewrites the file without the failed and unfinished rows that `answers` found."""
        if not self._has_other_lines:
            return
        path = self.path.resolve()
        partial = path.with_name(f".{path.name}.partial")
        with os_errors(f"write to {self.path}"):
            copy = self._locked(partial)
            try:
                copy.truncate(0)
                os.fchmod(copy.fileno(), path.stat().st_mode)
                for _, line, row in self._rows():
                    if row and not row.error:
                        _write_whole(copy, line)
                os.fsync(copy.fileno())
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
        self._file, self._has_other_lines = copy, False

    def append(self, row: OutputRow) -> None:
        with os_errors(f"write to {self.path}"):
            _write_whole(self._file, msgspec.json.encode(row) + b"\n")

    def sync(self) -> None:
        with os_errors(f"write to {self.path}"):
            os.fsync(self._file.fileno())

    def _locked(self, path: Path) -> FileIO:
        file = self._files.enter_context(FileIO(path, "a+"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DraftmeshError(f"Another batch is writing to {path}.") from None
        return file

    def _rows(self) -> Iterator[tuple[int, bytes, OutputRow | None]]:
        """Yields each line's number, bytes and row. An empty line has no row, nor one that a killed run cut short."""
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for number, line in enumerate(lines, 1):
                is_cut = not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)].rstrip(b"\0"))
                yield number, line, None if is_cut or line.isspace() else self._parsed(number, line)

    def _parsed(self, number: int, line: bytes) -> OutputRow:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            if line.startswith(_ROW_START):
                row = msgspec.json.decode(line, type=OutputRow)
                if row.origin and row.origin.format > FORMAT:
                    raise DraftmeshError(
                        f"A later release of draftmesh wrote {self.path}; resume it with that release."
                    )
                return row
        raise DraftmeshError(f"Line {number} of {self.path} is not one that `batch` wrote; name another --output.")


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """Creates the file if need be, and locks it."""
    with ExitStack() as files:
        with os_errors(f"write to {path}"):
            if path.exists() and not path.is_file():
                raise DraftmeshError(f"--output must be a file, so that the batch can be resumed, and {path} is not.")
            output = Output(path, files)
        yield output
        output.sync()


def _write_whole(file: FileIO, line: bytes) -> None:
    """Removes a partly written line if the disk fills up, so that the file stays valid JSON Lines."""
    written = 0
    try:
        while written < len(line):
            written += file.write(line[written:])
    except OSError:
        with suppress(OSError):
            file.truncate(os.fstat(file.fileno()).st_size - written)
        raise
