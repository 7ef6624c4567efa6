"""Dividing the cores among the workers of this host that are busy.

A pass waits for its slowest thread at every operation, so threads that compete for a core hold up all the others.
Workers that share a data folder therefore list themselves in a table while they have work, and before each step a
worker lowers its threads to its share of the cores. That beats taking turns on all of them: each thread does more of a
narrower pass, one worker samples while the other computes, and no short step waits behind a long one.

A worker that has only background work takes the cores that the others do not want. If they want all, it pauses between
its steps, and has an even share only for a small part of the time.

Nothing depends on the table but speed, and no pause is without end. So it has no lock: each worker writes only its own
row, and a row that has not been renewed for `STALE_S`, as that of a killed or frozen worker, does not count.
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
from typing import NamedTuple

import structlog
import xxhash

from draftmesh.cython_ext.cpu.program import limit_threads
from draftmesh.shared.cores import core_pool, usable_cores
from draftmesh.shared.priority import YIELDING_WEIGHT
from draftmesh.shared.store.files import private_folder

CORES_FOLDER = "cores"
STALE_S = 10.0
"""A large model's step may take nearly this long."""
_RENEWAL_S = 0.5
_ABANDONED_S = 30 * 86400
_NO_LIMIT = 2**31 - 1
_PAUSE_S = 0.01
# The threads that a busy worker wants, whether it has only background work, and the time on the host's monotonic clock.
_ROW = struct.Struct("<i?xxxd")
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


class Demand(NamedTuple):
    threads: int
    is_background: bool


def shares_by_priority(demands: Mapping[int, Demand], cores: int) -> dict[int, int]:
    """Gives background workers what the others leave, if that is a thread for each. Otherwise all count alike."""
    urgent = {worker: each.threads for worker, each in demands.items() if not each.is_background}
    background = {worker: each.threads for worker, each in demands.items() if each.is_background}
    if urgent and 0 < len(background) <= (spare := cores - sum(urgent.values())):
        return urgent | fair_shares({worker: min(spare, threads) for worker, threads in background.items()}, spare)
    return fair_shares(urgent | background, cores)


class CoreShare:
    """Before every step that uses the cores, call `pause` and then `claim`. Call `leave` when there is no more work.

    Use one thread.
    """

    def __init__(self, data_path: Path, threads: int, cores: int | None = None) -> None:
        """If the folder cannot be used, and after `close`, the worker keeps all of its `threads`."""
        self._wanted = self._threads = threads
        self._cores = cores or usable_cores()
        self._renewed_s: float | None = None  # It is None while the worker is idle.
        self._is_background = False
        self._claimed_s: float | None = None  # It is set from a background step's `claim` to the next `pause`.
        self._next_turn_s = 0.0
        self._table: mmap.mmap | None = None
        self._resources = ExitStack()
        try:
            self._join(private_folder(data_path / CORES_FOLDER))
        except OSError as error:
            self._resources.close()
            log.info("not sharing the cores with other workers", cause=str(error))

    def pause(self, is_background: bool) -> bool:
        """Sleeps briefly and returns True if background work must leave the cores to other workers for now.

        The caller then looks for new requests and asks again.
        """
        if is_background != self._is_background:
            self.leave()
            self._is_background = is_background
        if not is_background or self._table is None:
            return False
        now = time.monotonic()
        self._end_turn(now)
        wanted = sum(each.threads for each in self._others(self._table, now).values() if not each.is_background)
        if wanted < self._cores or now >= self._next_turn_s:
            return False
        self.leave()
        time.sleep(_PAUSE_S)
        return True

    def claim(self) -> int:
        """Holds the CPU kernels to this worker's share of the cores, and returns it.

        Most calls make no system call, which would hand the GIL to the event loop and so delay the step.
        """
        if self._table is not None:
            now = time.monotonic()
            if self._renewed_s is None or now - self._renewed_s > _RENEWAL_S:
                self._renewed_s = now
                self._write(self._wanted, now)
            self._claimed_s = now if self._is_background else None
            if others := self._others(self._table, now):
                demands = others | {self._row: Demand(self._wanted, self._is_background)}
                self._use(shares_by_priority(demands, self._cores)[self._row])
            else:
                self._use(self._wanted)
        return self._threads

    def leave(self) -> None:
        if self._renewed_s is not None:
            self._renewed_s = None
            self._end_turn(time.monotonic())
            self._write(0, 0)
            self._use(self._wanted)

    def close(self) -> None:
        self.leave()
        self._table = None
        self._resources.close()

    def _end_turn(self, now: float) -> None:
        if self._claimed_s is not None:
            self._next_turn_s, self._claimed_s = now + (now - self._claimed_s) / YIELDING_WEIGHT, None

    def _use(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            limit_threads(threads if threads < self._wanted else _NO_LIMIT)

    def _others(self, table: mmap.mmap, now: float) -> dict[int, Demand]:
        """Returns what each other busy worker wants, by its row."""
        start = self._row * _ROW.size
        data = table[:start] + bytes(_ROW.size) + table[start + _ROW.size :]
        if data == _IDLE_TABLE:
            return {}
        rows = enumerate(_ROW.iter_unpack(data[: -(-len(data.rstrip(b"\0")) // _ROW.size) * _ROW.size]))
        return {
            row: Demand(threads, is_background)
            for row, (threads, is_background, renewed_s) in rows
            if threads > 0 and abs(now - renewed_s) < STALE_S
        }

    def _write(self, threads: int, now: float) -> None:
        """A write through the mapping would kill the process if the disk were full."""
        with suppress(OSError):
            os.pwrite(self._file, _ROW.pack(threads, self._is_background, now), self._row * _ROW.size)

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
