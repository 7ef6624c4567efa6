import os
import sys

import pytest

from draftmesh.shared.cores import mac_cores, numa_nodes, usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "100000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_quota_is_rounded_up_and_at_most_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": "0::/a/b"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def machine(siblings, files=(), **by_cpu):
    """The files under /sys/devices of a machine whose CPU n has the hyperthreads `siblings[n]`."""
    names = {"siblings": "topology/thread_siblings_list", "capacity": "cpu_capacity", "khz": "cpufreq/cpuinfo_max_freq"}
    return dict(files) | {
        f"system/cpu/cpu{cpu}/{names[kind]}": value
        for kind, values in (by_cpu | {"siblings": siblings}).items()
        for cpu, value in enumerate(values)
    }


def adjacent(cores, threads):
    return [f"{cpu - cpu % threads}-{cpu - cpu % threads + threads - 1}" for cpu in range(cores * threads)]


def nodes(has_memory, **cpus):
    return {"system/node/has_memory": has_memory} | {f"system/node/{node}/cpulist": own for node, own in cpus.items()}


# The figures of these five are from the sysfs recordings in hwloc's tests/hwloc/linux, named in each comment.
CORE_I7_1370P = machine(  # 20em64t-hybrid-1p6c2t+2ca4co1t
    [*adjacent(6, 2), *range(12, 20)],
    nodes("0", node0="0-19"),
    khz=[5200000 if cpu in (4, 5, 8, 9) else 5000000 for cpu in range(12)] + [3900000] * 8,
)
DGX_SPARK = machine(  # nvidia-dgx-gb10
    range(20),
    capacity=[718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024],
    khz=([2808000] * 5 + [3900000] * 5) * 2,
)
TWO_XEONS = machine(  # 32intel64-2p8co2t+8ve
    [f"{cpu % 16},{cpu % 16 + 16}" for cpu in range(32)], nodes("0-1", node0="0-7,16-23", node1="8-15,24-31")
)
ARM_SERVER = machine(range(128), capacity=[1024] * 128)  # 128arm-2pa2n8cluster4co
POWER_WITH_GPUS = machine(adjacent(26, 4), nodes("0,8,250-255", node0="0-87", node8="88-175"))  # nvidiagpunumanodes

# These are not recordings. Each is the least that shows one rule.
INTEL_WITH_PMUS = machine(range(16), {"cpu_core/cpus": "0-5"}, khz=[5100000] * 6 + [4400000] * 8 + [2500000] * 2)
THREE_CLASSES = machine(range(8), capacity=[260] * 4 + [740] * 3 + [1024])
ONE_PRIME_CORE = machine(range(8), capacity=[600] * 7 + [1024])
COMPACT_CORES = machine(adjacent(12, 2), khz=[5100000] * 8 + [3300000] * 16)


@pytest.fixture
def boot(tmp_path, monkeypatch):
    def write(files, allowed):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
        monkeypatch.setattr(sys, "platform", "linux")
        for name, value in files.items():
            path = tmp_path / "sys/devices" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (CORE_I7_1370P, range(20), 6),
        (CORE_I7_1370P, range(12, 20), 8),  # Only efficiency cores.
        (CORE_I7_1370P, [0, 1, 2, 19], 2),
        (DGX_SPARK, range(20), 10),
        (TWO_XEONS, range(32), 16),
        (TWO_XEONS, range(8), 8),
        (TWO_XEONS, [0, 16], 1),
        (ARM_SERVER, range(128), 128),
        (POWER_WITH_GPUS, [*range(16), *range(88, 104)], 8),
        (INTEL_WITH_PMUS, range(16), 6),
        (INTEL_WITH_PMUS, range(6, 14), 8),
        (THREE_CLASSES, range(8), 4),
        (ONE_PRIME_CORE, range(8), 8),
        (COMPACT_CORES, range(24), 12),
    ],
)
def test_only_physical_performance_cores_count(boot, files, allowed, cores):
    assert usable_cores(boot(files, allowed)) == cores


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (TWO_XEONS, range(32), [0, 1]),
        (TWO_XEONS, range(24, 32), [1]),
        (POWER_WITH_GPUS, [*range(16), *range(88, 104)], [0, 8]),
        (CORE_I7_1370P, range(20), [0]),
        ({}, range(4), []),
    ],
)
def test_memory_goes_on_the_nodes_of_the_allowed_cpus(boot, files, allowed, expected):
    assert numa_nodes(boot(files, allowed)) == expected


@pytest.mark.parametrize(
    ("physical", "levels", "cores"),
    [
        # The first four have the figures of `sysctl hw` that owners of these Macs have published.
        pytest.param(10, [(None, 8), (None, 2)], 8, id="M1 Pro, before levels had names"),
        pytest.param(16, [("Performance", 12), ("Efficiency", 4)], 12, id="M3 Max"),
        pytest.param(18, [("Super", 6), ("Performance", 12)], 18, id="M5 Max"),
        pytest.param(12, [("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6, id="M6"),
        pytest.param(4, [], 4, id="no levels"),
    ],
)
def test_a_mac_uses_all_but_its_efficiency_cores(physical, levels, cores):
    lines = [f"hw.physicalcpu: {physical}", *([f"hw.nperflevels: {len(levels)}"] if levels else [])]
    for level, (name, count) in enumerate(levels):
        lines += [f"hw.perflevel{level}.physicalcpu: {count}", *([f"hw.perflevel{level}.name: {name}"] if name else [])]
    assert mac_cores("\n".join(lines)) == cores
