"""Telling a worker that hangs while it loads from one that is only slow, by what the kernel counts for its processes.

No fixed time suits every load, since one may take seconds or an hour. But a load that advances keeps reading, writing
or touching new memory, apart from the passes with which it times itself at the end, which only compute.
"""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ASLEEP_TIMEOUTS = 2
"""A load may do nothing at all for this many times --step-timeout-s."""
_COMPUTING_TIMEOUTS = 20
"""It may only compute for this many. That is as long as two forward passes may take, and ends a loop that spins."""
_POLLS_PER_TIMEOUT = 4
_LEAST_CPU_S = 0.05  # Threads that only wake to look at the clock stay below this for a while.


class Usage(NamedTuple):
    cpu_s: float
    transfers: int
    """Page faults plus bytes read and written. Only whether it changes has a meaning."""


def usage_of(pid: int) -> Usage | None:
    """Sums the process group that `pid` leads, since a worker sleeps while a child compiles and checks GPU kernels.

    Returns None if the group has gone, or if the system has no /proc, as on macOS.
    """
    try:
        folders = [folder for folder in Path("/proc").iterdir() if folder.name.isdecimal()]
    except OSError:
        return None
    members = [usage for folder in folders if (usage := _usage_if_in_group(folder, pid))]
    if not members:
        return None
    return Usage(sum(each.cpu_s for each in members), sum(each.transfers for each in members))


def _usage_if_in_group(folder: Path, group: int) -> Usage | None:
    try:
        if os.getpgid(int(folder.name)) != group:
            return None
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    # Both counts include the children that the process has waited for.
    transfers, ticks = sum(map(int, fields[7:11])), sum(map(int, fields[11:15]))
    with suppress(OSError):  # A kernel may be built without these counts.
        transfers += sum(map(int, (folder / "io").read_text().split()[1::2]))
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), transfers)


async def until_stalled(pid: int, step_timeout_s: float) -> float | None:
    """Returns how long the process has made no progress once that is too long, or None if it cannot be watched.

    Time is counted in polls and not by the clock, so that a machine that was suspended is not taken for a hang.
    """
    asleep = computing = 0
    seen = Usage(0.0, 0)
    while usage := usage_of(pid):
        if usage.transfers != seen.transfers:
            seen, asleep, computing = usage, 0, 0
        elif usage.cpu_s - seen.cpu_s >= _LEAST_CPU_S:
            seen, asleep, computing = usage, 0, computing + 1
        else:
            asleep, computing = asleep + 1, computing + 1
        for polls, timeouts in (asleep, _ASLEEP_TIMEOUTS), (computing, _COMPUTING_TIMEOUTS):
            if polls >= timeouts * _POLLS_PER_TIMEOUT:
                return timeouts * step_timeout_s
        await asyncio.sleep(step_timeout_s / _POLLS_PER_TIMEOUT)
    return None
