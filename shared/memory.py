"""The memory that this process may use, and the share of it that models are planned into."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftmesh.shared.cores import own_cgroups

GIB = 1 << 30
_MACHINE_SHARE = 0.75  # The rest is for the system, other programs, and the page cache that makes a reload fast.
_CGROUP_SHARE = 0.9  # A cgroup's limit is meant for its processes alone, so it needs only a margin.


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    target_bytes: int
    """What weights and caches are sized to."""
    limit_bytes: int
    """What a model can never exceed. One that needs more than the target for a short context may go up to this."""
    source: str
    """Where the limit comes from, for messages: "--memory-gb", "this machine's memory" or "the cgroup's limit"."""


def memory_budget(memory_gb: float | None = None, root: Path = Path("/")) -> MemoryBudget:
    """Returns the budget that --memory-gb gives, or else the one that follows from the machine and the cgroup."""
    if memory_gb:
        return MemoryBudget(target_bytes=int(memory_gb * GIB), limit_bytes=int(memory_gb * GIB), source="--memory-gb")
    machine = machine_bytes()
    limit = min([machine, *_cgroup_limits(root)])
    return MemoryBudget(
        target_bytes=int(min(machine * _MACHINE_SHARE, limit * _CGROUP_SHARE)),
        limit_bytes=limit,
        source="this machine's memory" if limit == machine else "the cgroup's limit",
    )


def machine_bytes() -> int:
    """Returns the physical memory, on Linux and macOS alike. Swap does not count, since a pass reads every weight."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def in_gib(size_bytes: float) -> str:
    """Formats a size for a message, in the unit of --memory-gb and --kv-cache-gb."""
    size = size_bytes / GIB
    return f"{size:.{1 if size >= 10 else 2}f} GiB"


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yields the memory limits of this process's cgroups and their ancestors.

    Past version 2's `memory.high`, a process is not killed but all but stopped. A cgroup without a limit has "max" in
    version 2, and a number beyond any machine's memory in version 1.
    """
    mount = root / "sys/fs/cgroup"
    for group in own_cgroups("memory", root):
        version_2 = [mount / group / name for name in ("memory.max", "memory.high")]
        for path in *version_2, mount / "memory" / group / "memory.limit_in_bytes":
            with suppress(OSError, ValueError):
                yield int(path.read_text())
