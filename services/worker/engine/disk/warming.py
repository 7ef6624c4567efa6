"""Getting memory for the prompt that is most likely to come back, while a new worker waits for its first request.

The first touch of memory can take longer than reading the files: 2 to 3 s a GB, in a virtual machine that hands its
free memory back to the host.
"""

import ctypes
import mmap
import sys
import threading
from contextlib import suppress

from draftmesh.services.worker.engine.disk.files import Bytes
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.shared.prefix_folder import latest_depth

_MADV_POPULATE_WRITE = 23  # It changes no byte, so it may overlap with a pass. Before Linux 5.14 it just fails.
_STEP_BYTES = 8 << 20


def warm_until(stop: threading.Event, shelf: Shelf) -> None:
    if sys.platform == "linux":
        threading.Thread(target=_warm, args=(stop, shelf), name="disk warmer", daemon=True).start()


def _warm(stop: threading.Event, shelf: Shelf) -> None:
    with suppress(OSError):
        _populate(stop, shelf.first_pages(latest_depth(shelf.path)))


def _populate(stop: threading.Event, memory: Bytes) -> None:
    madvise, address = ctypes.CDLL(None).madvise, memory.ctypes.data
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    end = address + memory.nbytes
    for start in range(address + -address % mmap.PAGESIZE, end, _STEP_BYTES):
        if stop.is_set() or madvise(start, min(_STEP_BYTES, end - start), _MADV_POPULATE_WRITE):
            return
