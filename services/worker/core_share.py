"""Dividing the cores among the workers of this host that are busy.

A pass waits for its slowest thread at every operation, so threads that compete for a core hold up all the others.
Workers that share a data folder therefore list themselves in a table while they have work, and before each step a
worker lowers its threads to its share of the cores. That beats taking turns on all of them: each thread does more of a
narrower pass, one worker samples while the other computes, and no short step waits behind a long one.

Nothing depends on the table but speed, and nobody waits for it. So it has no lock: each worker writes only its own row,
and a row that has not been renewed for `STALE_S`, as that of a killed or frozen worker, does not count.
"""

import fcntl
import mmap
import os
import shutil
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import structlog
import xxhash

from draftmesh.cython_ext.cpu.program import limit_threads
from draftmesh.shared.cores import core_pool, usable_cores
from draftmesh.shared.store.files import private_folder

CORES_FOLDER = "cores"
STALE_S = 10.0
"""A large model's step may take nearly this long."""
_RENEWAL_S = 0.5
_ABANDONED_S = 30 * 86400
_NO_LIMIT = 2**31 - 1
_ROW = struct.Struct("<qd")  # The threads that a busy worker wants, and the time on the host's monotonic clock.
_ROWS = 256
_IDLE_TABLE = bytes(_ROWS * _ROW.size)
_TABLE = "table-1"  # Another layout of the rows needs another name, since two releases may run side by side.

log = structlog.get_logger()


def fair_shares(wanted: Mapping[int, int], cores: int) -> dict[int, int]:
    """Gives each worker an equal number of threads, at least one. What one does not want goes to the others."""
    shares, left = {}, max(cores, *wanted.values())
    for place, worker in enumerate(sorted(wanted, key=lambda worker: (wanted[worker], worker))):
        shares[worker] = max(1, min(wanted[worker], left // (len(wanted) - place)))
        left -= shares[worker]
    return shares


class CoreShare:
    """Call `claim` before every step that uses the cores, and `leave` when there is no more work. Use one thread."""

    def __init__(self, data_path: Path, threads: int, cores: int | None = None) -> None:
        """If the folder cannot be used, and after `close`, the worker keeps all of its `threads`."""
        self._wanted = self._threads = threads
        self._cores = cores or usable_cores()
        self._renewed_s: float | None = None  # It is None while the worker is idle.
        self._table: mmap.mmap | None = None
        self._resources = ExitStack()
        try:
            self._join(private_folder(data_path / CORES_FOLDER))
        except OSError as error:
            self._resources.close()
            log.info("not sharing the cores with other workers", cause=str(error))

    def claim(self) -> int:
        """Holds the CPU kernels to this worker's share of the cores, and returns it.

        Most calls make no system call, which would hand the GIL to the event loop and so delay the step.
        """
        if self._table is not None:
            now = time.monotonic()
            if self._renewed_s is None or now - self._renewed_s > _RENEWAL_S:
                self._renewed_s = now
                self._write(self._wanted, now)
            others = self._others(self._table, now)
            self._use(
                fair_shares(others | {self._row: self._wanted}, self._cores)[self._row] if others else self._wanted
            )
        return self._threads

    def leave(self) -> None:
        if self._renewed_s is not None:
            self._renewed_s = None
            self._write(0, 0)
            self._use(self._wanted)

    def close(self) -> None:
        self.leave()
        self._table = None
        self._resources.close()

    def _use(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            limit_threads(threads if threads < self._wanted else _NO_LIMIT)

    def _others(self, table: mmap.mmap, now: float) -> dict[int, int]:
        """Returns the threads that each other busy worker wants, by its row."""
        start = self._row * _ROW.size
        data = table[:start] + bytes(_ROW.size) + table[start + _ROW.size :]
        if data == _IDLE_TABLE:
            return {}
        rows = enumerate(_ROW.iter_unpack(data[: -(-len(data.rstrip(b"\0")) // _ROW.size) * _ROW.size]))
        return {row: threads for row, (threads, renewed_s) in rows if threads > 0 and abs(now - renewed_s) < STALE_S}

    def _write(self, threads: int, now: float) -> None:
        """A write through the mapping would kill the process if the disk were full."""
        with suppress(OSError):
            os.pwrite(self._file, _ROW.pack(threads, now), self._row * _ROW.size)

    def _join(self, parent: Path) -> None:
        folder = private_folder(parent / _host_id())
        for row in range(_ROWS):  # The system releases a row's lock when its worker ends in any way.
            with suppress(BlockingIOError), ExitStack() as attempt:
                fcntl.flock(_open(attempt, folder / f"{row}.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._resources.push(attempt.pop_all())
                self._row = row
                break
        else:
            raise OSError(f"{folder} has no room for more than {_ROWS} workers")
        self._file = _open(self._resources, folder / _TABLE)
        os.pwrite(self._file, bytes(_ROW.size), row * _ROW.size)
        os.ftruncate(self._file, len(_IDLE_TABLE))
        self._table = self._resources.enter_context(mmap.mmap(self._file, len(_IDLE_TABLE), access=mmap.ACCESS_READ))
        for table in parent.glob(f"*/{_TABLE}"):  # Every boot leaves a folder behind.
            with suppress(OSError):
                if time.time() - table.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(table.parent)


def _open(stack: ExitStack, path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, descriptor)
    return descriptor


def _host_id() -> str:
    """Names the cores that this process runs on, since several hosts may share a data folder."""
    try:
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        host = socket.gethostname()
    return xxhash.xxh3_64_hexdigest(ascii((host, core_pool())).encode())
