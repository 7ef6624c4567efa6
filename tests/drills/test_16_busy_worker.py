"""A worker is alive, but its interpreter is held for longer than a probe. It is never given up."""

import asyncio
import os

import pytest

from tests.harness.calls import answer, call
from tests.harness.clients import LONG, Streamed
from tests.harness.processes import until

pytestmark = pytest.mark.timeout(180)

SLOW = "slow to answer"
PROCESSORS = """
import ctypes
import os
from draftmesh.processors import LogitsProcessor

class Hold(LogitsProcessor):
    def __call__(self, logits, prompt, output):
        if not len(output):
            pipe = os.open(os.environ["RELEASE_PIPE"], os.O_RDWR)
            ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)  # PyDLL keeps the GIL.
        return logits
"""
HELD = {"logits_processors": [{"name": "hold"}], "speculation": False}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Installs a processor that holds the worker's GIL, and gives the function that makes it let go."""
    (tmp_path / "holding.py").write_text(PROCESSORS)
    (info := tmp_path / "holding-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: holding\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[draftmesh.logits_processors]\nhold = holding:Hold\n")
    os.mkfifo(pipe := tmp_path / "release")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("RELEASE_PIPE", str(pipe))
    return lambda: pipe.write_text("!")


async def hold_a_worker(gateway):
    """Gives the task of the request that holds it, once the gateway's probe has timed out."""
    held = asyncio.create_task(answer(gateway, **HELD))
    await until(lambda: SLOW in gateway.log() or held.done(), "a probe to time out")
    return held


async def test_a_lone_worker_keeps_its_answers_and_takes_new_ones(start_cluster, release, http):
    gateway = (await start_cluster(worker_flags=["--allow-processor", "hold"])).gateway
    expected = await answer(gateway)
    stream = await Streamed.open(http, gateway, LONG | {"max_tokens": 3000})
    held = await hold_a_worker(gateway)
    assert not held.done(), held.exception()
    late = asyncio.create_task(answer(gateway))
    await call(gateway, "GET", "/health")
    release()
    assert await held == await late == expected
    assert (await stream.finish()).completion_tokens() == 3000
    assert "failover" not in gateway.log()


async def test_new_requests_go_elsewhere_and_a_freeze_is_still_noticed(start_cluster, release):
    cluster = await start_cluster(
        workers=2, worker_flags=["--allow-processor", "hold"], gateway_flags=["--routing", "round-robin"]
    )
    gateway = cluster.gateway
    held = await hold_a_worker(gateway)
    answers = [await answer(gateway) for _ in range(3)]
    assert not held.done()

    warning = next(line for line in gateway.log().splitlines() if SLOW in line)
    next(worker for worker in cluster.workers if worker.url in warning).freeze()
    await gateway.until_metric("draftmesh_workers_ready", 1)
    release()
    await gateway.until_metric("draftmesh_failovers_total", 1, outcome="resumed")
    assert answers == [await held] * 3
