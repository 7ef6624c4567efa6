"""The cores that this process should keep busy, and the memory that is near them."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_SAME_CLASS = 0.8
"""Cores of one kind differ a little in speed, since the better ones are clocked higher, but by less than this ratio."""


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of physical performance cores that this process may run on, within any cgroup CPU quota.

    A pass waits for its slowest thread at every operation, so hyperthreads and efficiency cores would delay it.
    """
    if sys.platform == "darwin":
        with suppress(OSError, KeyError, ValueError):
            return mac_cores(subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout)
    return min([_performance_cores(root / "sys/devices", _allowed_cpus()), *map(math.ceil, _quotas(root))])


def core_pool(root: Path = Path("/")) -> tuple[list[int], list[str]]:
    """Returns a value that is equal for those processes of a host that compete for the same cores.

    Processes that a quota holds to a part of the cores compete only within their container or cgroup.
    """
    cpus = _allowed_cpus()
    is_limited = any(math.ceil(quota) < len(cpus) for quota in _quotas(root))
    return sorted(cpus), [os.uname().nodename, *sorted(own_cgroups("cpu", root))] if is_limited else []


def mac_cores(sysctl_output: str) -> int:
    """Counts every level of cores but the efficiency ones, because some Macs have two levels of fast cores."""
    values = dict(line.split(": ", 1) for line in sysctl_output.splitlines() if ": " in line)
    count = int(values.get("hw.nperflevels", 0))
    fast = [
        level
        for level in range(count)
        if values.get(f"hw.perflevel{level}.name", "Efficiency" if level else "") != "Efficiency"
    ]
    return sum(int(values[f"hw.perflevel{level}.physicalcpu"]) for level in fast) or int(values["hw.physicalcpu"])


def numa_nodes(root: Path = Path("/")) -> list[int]:
    """Returns the NUMA nodes that have both memory and a CPU that this process may run on."""
    nodes, allowed = root / "sys/devices/system/node", _allowed_cpus()
    return [node for node in sorted(_list(nodes / "has_memory")) if _list(nodes / f"node{node}/cpulist") & allowed]


def own_cgroups(controller: str, root: Path = Path("/")) -> set[str]:
    """Returns this process's cgroups for a controller, with their ancestors, as paths below the hierarchy's mount."""
    groups = {PurePosixPath("/")}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # Version 2 names no controllers.
                groups.add(PurePosixPath(path))
    return {str(each).lstrip("/") for own in groups for each in (own, *own.parents)}


def _allowed_cpus() -> set[int]:
    return set(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _performance_cores(devices: Path, cpus: set[int]) -> int:
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in cpus}
    cores = {cpu: _list(folder / "topology/thread_siblings_list") | {cpu} for cpu, folder in folders.items()}
    if intel_performance := _list(devices / "cpu_core/cpus"):
        fast = cpus & intel_performance
    else:
        # No efficiency core has SMT. AMD's compact cores do, and differ from its others only in their top frequency.
        fast = cpus - {cpu for cpu in _slowest_class(folders) if len(cores[cpu]) == 1}
    physical = {frozenset(cores[cpu]) for cpu in fast}
    # Many slow cores outrun a single fast one.
    return len(physical if len(physical) > 1 else set(map(frozenset, cores.values())))


def _slowest_class(folders: dict[int, Path]) -> set[int]:
    """Returns the slowest kind of these CPUs, or none if they are all alike.

    The scheduler's capacity is the better measure, but on x86 it is usually the same for all, or missing.
    """
    for name in "cpu_capacity", "cpufreq/cpuinfo_max_freq":
        with suppress(OSError, ValueError):
            speeds = {cpu: int((folder / name).read_text()) for cpu, folder in folders.items()}
            least, most = min(speeds.values()), max(speeds.values())
            if least < most:
                return {cpu for cpu, speed in speeds.items() if speed < min(most * _SAME_CLASS, least / _SAME_CLASS)}
    return set()


def _list(path: Path) -> set[int]:
    """Reads a list such as 0-3,8. A missing file is an empty list."""
    try:
        ranges = [[int(end) for end in part.split("-")] for part in path.read_text().split(",")]
    except (OSError, ValueError):
        return set()
    return {number for ends in ranges for number in range(ends[0], ends[-1] + 1)}


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quotas, in cores, of this process's cgroups and their ancestors.

    A cgroup without a quota yields nothing: version 2 writes "max" for it, and version 1 writes "-1".
    """
    mount = root / "sys/fs/cgroup"
    for group in own_cgroups("cpu", root):
        version_1 = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for paths in [mount / group / "cpu.max"], version_1:
            with suppress(OSError, ValueError):
                quota, period = (int(word) for path in paths for word in path.read_text().split())
                if quota > 0:
                    yield quota / period
