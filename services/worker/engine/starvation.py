"""Telling a thread that waits for a core from one that hangs."""

import threading
from contextlib import suppress
from pathlib import Path


class Starvation:
    """Tracks how long a thread was ready to run but had no core. Only Linux reports this; elsewhere it stays 0."""

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name
        self._excused_s = 0.0

    def excuses(self, span_s: float) -> bool:
        """Whether the thread has waited for another `span_s`, beyond the time that earlier calls excused."""
        waited_s = self._waited_s()
        if waited_s - self._excused_s < span_s:
            return False
        # At most one span is carried over, so that a long wait in the past does not hide a later hang.
        self._excused_s = max(self._excused_s + span_s, waited_s - span_s)
        return True

    def _waited_s(self) -> float:
        for thread in threading.enumerate():
            if thread.name == self._thread_name:
                with suppress(OSError):
                    _, waited_ns, _ = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes().split()
                    return int(waited_ns) / 1e9
        return 0.0
