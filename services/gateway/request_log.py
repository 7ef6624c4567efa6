"""`--request-log`: each finished answer with its prompt, as a line that `draftmesh replay` reads."""

import asyncio
import os
import stat
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from draftmesh.shared.store.files import os_errors
from draftmesh.shared.tasks import repeating

_WRITE_INTERVAL_S = 0.2


def open_private(path: str) -> int:
    """A descriptor that appends to a file which only its owner can read."""
    with os_errors(f"write the request log {path}"):
        descriptor = os.open(Path(path).expanduser(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, 0o600)
    return descriptor


class RequestLog:
    """Without a `path` it keeps nothing. No request waits for it, or fails with it."""

    def __init__(self, path: str | None, tokenizer: Tokenizer, end_token_ids: frozenset[int]) -> None:
        self._path, self._tokenizer, self._end_token_ids = path, tokenizer, end_token_ids
        self._file = open_private(path) if path else None
        self._unwritten: list[tuple[float, str, Sequence[int], Sequence[int]]] = []

    def add(self, tenant: str, prompt_ids: Sequence[int], output_ids: Sequence[int]) -> None:
        if self._file is not None and output_ids:
            has_ended = output_ids[-1] in self._end_token_ids
            self._unwritten.append((time.time(), tenant, prompt_ids, output_ids[: len(output_ids) - has_ended]))

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with repeating("the request log", self._flush, _WRITE_INTERVAL_S):
            yield
        await self._flush()

    async def _flush(self) -> None:
        if self._unwritten and self._file is not None:
            answers, self._unwritten = self._unwritten, []
            await asyncio.to_thread(self._write, self._file, answers)

    def _write(self, file: int, answers: list[tuple[float, str, Sequence[int], Sequence[int]]]) -> None:
        for ended, tenant, *ids in answers:
            prompt, output = self._tokenizer.decode_batch(list(map(list, ids)), skip_special_tokens=False)
            row = {"time": round(ended, 3), "tenant": tenant or None, "prompt": prompt, "output": output}
            line = msgspec.json.encode(row) + b"\n"
            with os_errors(f"write the request log {self._path}"):
                if (written := os.write(file, line)) < len(line):
                    with suppress(OSError):  # Half a line would make the whole log unreadable.
                        os.ftruncate(file, os.fstat(file).st_size - written)
                    raise OSError("the disk is full")
