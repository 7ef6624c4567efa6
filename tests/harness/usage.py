"""What a process uses, from Linux's /proc, and what a call allocates."""

import os
import re
import traceback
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


def traced_number(call):
    """The integer that `call` returns while allocations are traced.

    Tracing sees the whole process, and earlier tests leave threads that allocate megabytes. A forked child has none.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            tracemalloc.start()
            os.write(writer, b"%d" % call())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        number = pipe.read()
    os.waitpid(child, 0)
    assert number, "The call failed in the child."
    return int(number)


def traced(call):
    """The result of `call`, and the most bytes that it holds, from the leaner of two further runs.

    One run may be charged for a table of the interpreter that happens to grow by megabytes just then.
    """

    def peak_bytes():
        tracemalloc.clear_traces()
        call()
        return tracemalloc.get_traced_memory()[1]

    return call(), traced_number(lambda: min(peak_bytes(), peak_bytes()))
