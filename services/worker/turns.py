"""Taking turns on the cores with the other workers of this host.

A pass waits for its slowest thread at every operation, so two workers whose threads compete for the same cores spend
much of their time waiting for threads that have none. Workers that share a data folder therefore queue for the cores,
in a table that has a row for each. One runs as soon as its threads fit beside those of the workers ahead of it.

Nothing depends on the table but speed. So it has no lock: each worker writes only its own row, and a row that has not
been renewed for `PATIENCE_S` does not count. A worker that is killed, frozen or hung delays the others once, that long.
"""

import fcntl
import mmap
import os
import selectors
import shutil
import socket
import struct
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import structlog
import xxhash

from draftmesh.shared.cores import core_pool, usable_cores
from draftmesh.shared.store.files import private_folder

TURNS_FOLDER = "turns"
PATIENCE_S = 2.0
_LEAST_TURN_S = 0.05  # Helper threads spin for 2 ms after a turn, and the next worker finds the caches cold.
_RENEWAL_S = 0.25
_ABANDONED_S = 30 * 86400
_ROW = struct.Struct("<qddd")
_ROWS = 128
_TABLE_BYTES = _ROWS * _ROW.size
_TABLE = "table-1"  # Another layout of the rows needs another name, since two releases may run side by side.

log = structlog.get_logger()


class _Row(NamedTuple):
    threads: int
    """0 if the worker is idle."""
    queued_s: float
    """When it joined the queue. Times are those of the monotonic clock, which all processes share."""
    renewed_s: float
    step_s: float
    """How long its last step took."""


class CoreTurns:
    """Call `take` before every step that uses the cores, and `leave` when there is no more work. Use one thread.

    Contending workers get equal time, however long their steps are: a turn lasts as long as the longest step of any,
    and what a worker overruns is taken from its next turn.
    """

    def __init__(self, data_path: Path, threads: int, cores: int | None = None) -> None:
        """If the folder cannot be used, and after `close`, every turn is granted at once."""
        self.is_contended = False
        """Whether another worker wanted the cores at the last `take`."""
        self._threads, self._cores = threads, cores or usable_cores()
        self._row = _Row(0, 0, 0, 0)
        self._started_s: float | None = None  # The start of the current step.
        self._credit_s = 0.0
        self._table: mmap.mmap | None = None
        self._resources = ExitStack()
        try:
            self._join(private_folder(data_path / TURNS_FOLDER))
        except OSError as error:
            self._resources.close()
            log.info("not taking turns on the cores with other workers", cause=str(error))

    def take(self) -> None:
        """Returns when it is this worker's turn."""
        while not self.try_take():
            pass

    def try_take(self) -> bool:
        """Returns whether it is this worker's turn. If not, it has waited for a fraction of a second at most."""
        if self._table is None:
            return True
        now, others = time.monotonic(), self._others()
        had_turn, step_s = self._started_s is not None, self._row.step_s
        if self._started_s is not None:
            step_s = now - self._started_s
            self._credit_s -= step_s
        self.is_contended = bool(others)
        if not self._row.threads or (others and had_turn and self._credit_s <= 0):
            self._write(_Row(self._threads, now, now, step_s))
            others, had_turn = self._others(), False
            self._wake(others)
        elif now - self._row.renewed_s > _RENEWAL_S:
            self._write(self._row._replace(renewed_s=now, step_s=step_s))
        if not self._fits(others):
            self._started_s = None
            self._await_wake()
            return False
        if not others:  # Without credit, a worker that was alone yields to a newcomer after one step.
            self._credit_s = 0.0
        elif not had_turn:
            turn_s = min(PATIENCE_S, max(_LEAST_TURN_S, step_s, *(row.step_s for row in others.values())))
            self._credit_s = turn_s + max(-turn_s, min(0.0, self._credit_s))
        self._started_s = now
        return True

    def leave(self) -> None:
        if self._table is not None and self._row.threads:
            self._started_s, self._credit_s = None, 0.0
            self._write(_Row(0, 0, 0, 0))
            self._wake(self._others())

    def close(self) -> None:
        self.leave()
        self._table = None
        self._resources.close()

    def _fits(self, others: dict[int, _Row]) -> bool:
        own = self._row.queued_s, self._number
        ahead = [row.threads for number, row in others.items() if (row.queued_s, number) < own]
        # Single threads wait for no other, so the system's scheduler serves them well.
        return not ahead or sum(ahead) + self._threads <= self._cores or max(self._threads, *ahead) == 1

    def _others(self) -> dict[int, _Row]:
        """Returns the other workers that want the cores. It makes no system call, so it keeps the GIL."""
        assert self._table is not None
        start, now = self._number * _ROW.size, time.monotonic()
        table = self._table[:start] + bytes(_ROW.size) + self._table[start + _ROW.size :]
        if table == bytes(_TABLE_BYTES):
            return {}
        used = table[: -(-len(table.rstrip(b"\0")) // _ROW.size) * _ROW.size]
        rows = enumerate(map(_Row._make, _ROW.iter_unpack(used)))
        return {number: row for number, row in rows if row.threads > 0 and abs(now - row.renewed_s) < PATIENCE_S}

    def _write(self, row: _Row) -> None:
        """A write through the mapping would kill the process if the disk were full."""
        self._row = row
        with suppress(OSError):
            os.pwrite(self._table_file, _ROW.pack(*row), self._number * _ROW.size)

    def _wake(self, others: dict[int, _Row]) -> None:
        for number in others:
            with suppress(OSError), ExitStack() as stack:  # The worker has died, or has unread wake-ups enough.
                os.write(_open(stack, self._folder / f"{number}.wake", os.O_WRONLY | os.O_NONBLOCK), b"\0")

    def _await_wake(self) -> None:
        if self._selector.select(_RENEWAL_S):
            os.read(self._wakes, 1 << 16)

    def _join(self, parent: Path) -> None:
        resources, folder = self._resources, parent / _host_id()
        self._folder = private_folder(folder)
        for number in range(_ROWS):  # The system releases a row's lock when its worker ends in any way.
            with suppress(BlockingIOError), ExitStack() as attempt:
                fcntl.flock(_open(attempt, folder / f"{number}.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
                resources.push(attempt.pop_all())
                self._number = number
                break
        else:
            raise OSError(f"{folder} has no room for more than {_ROWS} workers")
        with suppress(FileExistsError):
            os.mkfifo(folder / f"{number}.wake", 0o600)
        self._wakes = _open(resources, folder / f"{number}.wake", os.O_RDWR | os.O_NONBLOCK)
        self._selector = resources.enter_context(selectors.DefaultSelector())
        self._selector.register(self._wakes, selectors.EVENT_READ)
        self._table_file = _open(resources, folder / _TABLE)
        os.pwrite(self._table_file, bytes(_ROW.size), number * _ROW.size)
        os.ftruncate(self._table_file, _TABLE_BYTES)
        self._table = resources.enter_context(mmap.mmap(self._table_file, _TABLE_BYTES, access=mmap.ACCESS_READ))
        for table in parent.glob(f"*/{_TABLE}"):  # Every boot leaves a folder behind.
            with suppress(OSError):
                if time.time() - table.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(table.parent)


def _open(stack: ExitStack, path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> int:
    descriptor = os.open(path, flags, 0o600)
    stack.callback(os.close, descriptor)
    return descriptor


def _host_id() -> str:
    """Names the cores that this process runs on, since several hosts may share a data folder."""
    try:
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        host = socket.gethostname()
    return xxhash.xxh3_64_hexdigest(ascii((host, core_pool())).encode())
