import re
from pathlib import Path

import pytest

from draftmesh.shared import memory
from draftmesh.shared.memory import GIB, machine_bytes, memory_budget

VERSION_1 = "4:memory:/a/b\n3:cpu,cpuacct:/other\n0::/"


@pytest.mark.parametrize(
    ("groups", "files", "target_gb", "limit_gb"),
    [
        ("0::/a/b", {}, 30, 40),
        ("0::/a/b", {"a/b/memory.max": "max"}, 30, 40),
        ("0::/a/b", {"a/b/memory.max": 10 * GIB}, 9, 10),
        ("0::/a/b", {"a/b/memory.max": 20 * GIB, "a/memory.max": 10 * GIB}, 9, 10),
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.high": 10 * GIB}, 9, 10),
        ("0::/a/b", {"memory.max": 38 * GIB}, 30, 38),
        ("0::/a/b", {"a/c/memory.max": GIB}, 30, 40),
        (VERSION_1, {"memory/a/b/memory.limit_in_bytes": 9223372036854771712}, 30, 40),
        (VERSION_1, {"memory/a/memory.limit_in_bytes": 10 * GIB}, 9, 10),
        (VERSION_1, {"memory/memory.limit_in_bytes": 10 * GIB}, 9, 10),  # A container sees its own group as the root.
        (VERSION_1, {"memory/other/memory.limit_in_bytes": GIB}, 30, 40),
    ],
)
def test_the_tightest_limit_sets_the_budget(tmp_path, monkeypatch, groups, files, target_gb, limit_gb):
    monkeypatch.setattr(memory, "machine_bytes", lambda: 40 * GIB)
    for name, text in ({f"sys/fs/cgroup/{name}": files[name] for name in files} | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    budget = memory_budget(root=tmp_path)
    assert (budget.target_bytes, budget.limit_bytes) == (target_gb * GIB, limit_gb * GIB)
    assert ("cgroup" in budget.source) == (limit_gb < 40)
    assert memory_budget(64, tmp_path).limit_bytes == memory_budget(64, tmp_path).target_bytes == 64 * GIB


def test_the_machine_has_what_the_kernel_says():
    assert machine_bytes() == 1024 * int(re.search(r"MemTotal: *(\d+)", Path("/proc/meminfo").read_text())[1])
