"""Noticing that the engine's thread has died or hangs."""

from collections.abc import Callable

TICK_S = 0.5
_FORWARD_FACTOR = 10  # A large model's pass over a full batch can take minutes on a CPU.


class Watchdog:
    """Counts its own ticks rather than the clock's time, so that a machine that slept does not look hung."""

    def __init__(self, progress: Callable[[], object], in_forward: Callable[[], bool], timeout_s: float) -> None:
        self._progress = progress
        self._in_forward = in_forward
        self._timeout_s = timeout_s
        self._last: object = None
        self._stalled_s = 0.0

    def tick(self) -> bool:
        """Returns True once `progress` has given the same value for too long. The caller calls this every `TICK_S`."""
        now = self._progress()
        self._stalled_s = self._stalled_s + TICK_S if now == self._last else 0.0
        self._last = now
        return self._stalled_s >= self._timeout_s * (_FORWARD_FACTOR if self._in_forward() else 1)
