"""Whether any worker on this host is serving a request."""

import math
import time
from contextlib import suppress
from pathlib import Path

TOUCH_INTERVAL_S = 0.25


class HostActivity:
    """Workers that share a data folder touch one file in it while they serve.

    Unlike a lock, that leaves nothing behind when a worker dies or freezes.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._active_s = time.monotonic()
        self._touched_s = -math.inf
        self._modified_ns = self._read()

    def note(self) -> None:
        """Says that this worker is serving. Call it when a request arrives, and every `TOUCH_INTERVAL_S` after."""
        self._active_s = time.monotonic()
        if self._active_s - self._touched_s >= TOUCH_INTERVAL_S:
            self._touched_s = self._active_s
            with suppress(OSError):
                self._path.touch(0o600)

    def quiet_s(self) -> float:
        """For how long this worker has seen no sign of a request. It sees those of others only when this is called."""
        if (modified_ns := self._read()) != self._modified_ns:
            self._modified_ns, self._active_s = modified_ns, time.monotonic()
        return time.monotonic() - self._active_s

    def _read(self) -> int | None:
        with suppress(OSError):
            return self._path.stat().st_mtime_ns
        return None
