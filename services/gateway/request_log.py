"""`--request-log`: each finished answer with its prompt, as a line that `draftmesh replay` reads.

A row has `time` (the Unix time of its last token), `model`, `tenant`, `prompt`, `output` and `salted`. Version 2 adds
`version`, `started` (the time of its first token), the `worker` that ran it, and its `steps` and `output_tokens`.

`ingest` recognises a log by a row's first key, also after `jq -S`, so a new key has to sort after "model".
"""

import asyncio
import os
import stat
import threading
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog
from tokenizers import Tokenizer

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.files import os_errors
from draftmesh.shared.tasks import repeating

_VERSION = 2
_WRITE_INTERVAL_S = 0.2

log = structlog.get_logger()


class Decoding(NamedTuple):
    """How an answer was served."""

    seconds: float
    """From its first token to its last."""
    steps: int
    worker: str


class _Answer(NamedTuple):
    ended: float
    tenant: str
    prompt_ids: Sequence[int]
    output_ids: Sequence[int]
    decoding: Decoding
    salted: bool


def open_private(path: str) -> int:
    """Opens the file for appending, readable by its owner alone, and returns the descriptor."""
    with os_errors(f"write the request log {path}"):
        descriptor = os.open(Path(path).expanduser(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.fchmod(descriptor, 0o600)
        except OSError:
            os.close(descriptor)
            raise
    return descriptor


class LogFile:
    """Follows its path, so that the log can be moved, deleted or truncated while the gateway runs."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = open_private(path)
        self._lock = threading.Lock()  # Each model writes from a thread of its own.

    def append(self, lines: Iterable[bytes]) -> None:
        with self._lock:
            try:
                self._reopen_if_rotated()
            finally:  # If no new file can be opened, the lines are safer in the moved one than nowhere.
                for line in lines:
                    self._write(line)

    def _reopen_if_rotated(self) -> None:
        with suppress(OSError):
            if os.path.samestat(Path(self._path).expanduser().stat(), os.fstat(self._descriptor)):
                return
        rotated, self._descriptor = self._descriptor, open_private(self._path)
        os.close(rotated)

    def _write(self, line: bytes) -> None:
        with os_errors(f"write the request log {self._path}"):
            if (written := os.write(self._descriptor, line)) < len(line):
                with suppress(OSError):  # Half a line would make the whole log unreadable.
                    os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
                raise OSError("the disk is full")


class RequestLog:
    """Appends finished answers of one model to the file, if there is one.

    No request waits for the log, or fails with it.
    """

    def __init__(
        self, file: LogFile | None, model_name: str, tokenizer: Tokenizer, end_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer, self._end_token_ids = tokenizer, end_token_ids
        self._file, self._model_name = file, model_name
        self._unwritten: list[_Answer] = []

    def add(
        self, tenant: str, prompt_ids: Sequence[int], output_ids: Sequence[int], decoding: Decoding, *, salted: bool
    ) -> None:
        if self._file is not None and output_ids:
            self._unwritten.append(_Answer(time.time(), tenant, prompt_ids, output_ids, decoding, salted))

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        if self._file is None:
            yield
            return
        async with repeating("the request log", self._flush, _WRITE_INTERVAL_S):
            yield
        try:
            await self._flush()
        except DraftmeshError as error:  # If it were raised, the model that is closing would count as broken.
            log.warning("the request log failed", cause=str(error))

    async def _flush(self) -> None:
        if self._unwritten and self._file is not None:
            answers, self._unwritten = self._unwritten, []
            await asyncio.to_thread(self._file.append, map(self._line, answers))

    def _line(self, answer: _Answer) -> bytes:
        ended, tenant, prompt_ids, output_ids, decoding, salted = answer
        text_ids = output_ids[: len(output_ids) - (output_ids[-1] in self._end_token_ids)]
        prompt, output = self._tokenizer.decode_batch([list(prompt_ids), list(text_ids)], skip_special_tokens=False)
        row = {
            "time": round(ended, 3),
            "model": self._model_name,
            "tenant": tenant or None,
            "prompt": prompt,
            "output": output,
            "salted": salted,
            "version": _VERSION,
            "started": round(ended - decoding.seconds, 3),
            "worker": decoding.worker,
            "steps": decoding.steps,
            "output_tokens": len(output_ids),
        }
        return msgspec.json.encode(row) + b"\n"
