"""`--watch`: building a corpus again when its files change."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.sources import InputSettings

_POLL_S = 1.0
# After a scan or a build, the watcher pauses for this many times as long as that took, to bound its share of a core.
_SCAN_PAUSES, _BUILD_PAUSES = 20, 2


class Watcher:
    """Notices changes to a corpus's files. Create it before the first build, so that it sees changes made meanwhile.

    It polls, which also works on network and container mounts, and sees just the files that a build would read.
    """

    def __init__(self, paths: Sequence[str | Path], reading: InputSettings, private: Sequence[str | Path]) -> None:
        self._find = partial(find_sources, paths, reading, private=private, check=False)
        if any(source.is_pipe for source in self._find()):
            raise DraftmeshError("--watch follows files and folders, and cannot follow a pipe.")
        self._built = self._state()

    def follow(self, name: str, build: Callable[[], object], stop: threading.Event | None = None) -> None:
        """Calls `build` after each change, until `stop` is set."""
        stop = stop or threading.Event()
        pause_s, last_problem = 0.0, None
        while not stop.wait(max(_POLL_S, pause_s)):
            started_s, state = time.monotonic(), self._state()
            pause_s = _SCAN_PAUSES * (time.monotonic() - started_s)
            if state == self._built:
                continue
            try:
                build()
                self._built, last_problem = state, None
            except DraftmeshError as error:
                if error.status not in (409, 429, 503):  # These errors are temporary, so the build is retried.
                    self._built = state
                if str(error) != last_problem:
                    print(f"The corpus {name!r} stays as it was. {error}", file=sys.stderr, flush=True)
                last_problem = str(error)
            pause_s = max(pause_s, _BUILD_PAUSES * (time.monotonic() - started_s))

    def _state(self) -> object:
        try:
            found = ((source.path, Path(source.path).stat()) for source in self._find())
            return [(path, status.st_ino, status.st_size, status.st_ctime_ns) for path, status in found]
        except (DraftmeshError, OSError) as error:
            return str(error)
