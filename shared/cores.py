"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of cores that this process may run on, capped by any cgroup CPU quota (`docker --cpus`)."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quotas, in cores, of this process's cgroups and their ancestors.

    A cgroup without a quota yields nothing: version 2 writes "max" for it, and version 1 writes "-1".
    """
    groups = {PurePosixPath("/")}
    with suppress(OSError):
        groups |= {
            PurePosixPath(line.split(":", 2)[2]) for line in (root / "proc/self/cgroup").read_text().splitlines()
        }
    mount = root / "sys/fs/cgroup"
    for group in {str(each).lstrip("/") for own in groups for each in (own, *own.parents)}:
        version_1 = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for paths in [mount / group / "cpu.max"], version_1:
            with suppress(OSError, ValueError):
                quota, period = (int(word) for path in paths for word in path.read_text().split())
                if quota > 0:
                    yield quota / period
