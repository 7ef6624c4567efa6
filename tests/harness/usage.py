"""What a process uses, from Linux's /proc, and what a call allocates."""

import os
import re
import tracemalloc
from contextlib import suppress
from pathlib import Path


def _stat(pid):
    """From the third field of proc_pid_stat(5) on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_s(pid):
    """With that of the children that it has waited for."""
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid):
    """0 once the process has ended."""
    with suppress(OSError):
        if found := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just ended.
            if int(_stat(path.name)[1]) == pid:
                found.append(int(path.name))
    return found


def traced(call):
    """The result of `call`, and the most bytes that it held, from the leanest of three runs.

    Tracing sees the whole process, so one run may be charged for another thread, or for a table of the interpreter
    that happens to grow by megabytes just then. Neither happens every time.
    """
    runs = []
    for _ in range(3):
        tracemalloc.start()
        try:
            runs.append((call(), tracemalloc.get_traced_memory()[1]))
        finally:
            tracemalloc.stop()
    return min(runs, key=lambda run: run[1])
