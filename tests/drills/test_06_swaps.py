"""Twenty swaps under load. Workers poll and use no pub/sub, so it is every connection to Redis that is cut once."""

from pathlib import Path

import pytest

from tests.harness.processes import until
from tests.harness.store_drills import NEW, OLD
from tests.harness.usage import resident_mib

pytestmark = pytest.mark.timeout(120)
SWAPS = 20


def mapped_snapshots(worker):
    lines = Path(f"/proc/{worker.process.pid}/maps").read_text().splitlines()
    return {line.rpartition("/")[2] for line in lines if "/data/corpora/" in line}


async def test_no_request_fails_and_memory_is_flat(drill):
    sizes_mib = []
    async with drill.under_load():
        for swap in range(1, SWAPS + 1):
            version = await drill.publish(NEW if swap % 2 == 0 else OLD)
            if swap == SWAPS // 2:
                assert drill.redis.client.client_kill_filter(_type="normal") >= len(drill.services)
            await drill.converged(version)
            sizes_mib.append(sum(resident_mib(worker.process.pid) for worker in drill.workers))
    await drill.serves(version, NEW)
    await until(lambda: all(mapped_snapshots(w) == {version} for w in drill.workers), "old snapshots to go", 10)
    snapshot_mib = await drill.workers[0].metric("draftmesh_worker_corpus_bytes") / 2**20
    # If both workers kept every snapshot, the last ten swaps would add twenty.
    assert min(sizes_mib[-3:]) - max(sizes_mib[7:10]) < 5 * snapshot_mib, sizes_mib
