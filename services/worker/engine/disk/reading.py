"""Reading one prefix from disk into reserved memory, on threads of its own."""

import threading
import time
from contextlib import suppress

import structlog

from draftmesh.services.worker.engine.disk.files import Chain, DamagedError, RecordBuffer
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.page_pool import Part

log = structlog.get_logger()


class Reading:
    """The parts' memory belongs to the threads until `done` is set, even after `cancel`."""

    def __init__(self, shelf: Shelf, chain: Chain, parts: list[Part], threads: int) -> None:
        self.done = threading.Event()
        self.failure: str | None = None
        """The label for `DiskCounts.failures`, if a part could not be read."""
        self.seconds = 0.0
        self._shelf, self._parts = shelf, parts
        self._paths = [shelf.path / chain.name(part.kind, part.depth) for part in parts]
        self._is_read = [False] * len(parts)
        self._is_cancelled = False
        threading.Thread(target=self._run, args=(threads,), name="disk reader", daemon=True).start()

    @property
    def read_parts(self) -> list[Part]:
        """The parts before the first that was not read."""
        return self._parts[: [*self._is_read, False].index(False)]

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, threads: int) -> None:
        """Each thread takes a run of neighbours, since two that touch the same fresh huge page would both clear it."""
        started_s, count = time.perf_counter(), len(self._parts)
        shares = [range(count * number // threads, count * (number + 1) // threads) for number in range(threads)]
        helpers = [threading.Thread(target=self._read, args=(share,), daemon=True) for share in shares if share]
        try:
            for helper in helpers:
                helper.start()
        finally:
            for helper in helpers:
                if helper.ident:
                    helper.join()
            self.seconds = time.perf_counter() - started_s
            if self.failure == "damaged":  # What damaged one file may have hit the next. They are all written anew.
                log.warning("deleting a damaged prefix in --cache-dir")
                with suppress(OSError):
                    self._shelf.folder.discard(self._paths[len(self.read_parts) :])
            self.done.set()

    def _read(self, share: range) -> None:
        buffer = RecordBuffer()
        for index in share:
            if self._is_cancelled:
                return
            try:
                buffer.read(self._paths[index], self._shelf.memory_of(self._parts[index]))
            except FileNotFoundError:  # The part has been evicted or erased since it was looked up.
                return
            except (OSError, DamagedError) as error:
                self.failure = "damaged" if isinstance(error, DamagedError) else self.failure or "read"
                return
            self._is_read[index] = True
