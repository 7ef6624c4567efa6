"""A logit processor hangs the engine, or ends its thread. The worker exits, and the others go on."""

import os

import pytest

from tests.harness.calls import answer, complete

PROCESSORS = """
import time
from draftmesh.processors import LogitsProcessor

class Sleep(LogitsProcessor):
    def __call__(self, logits, prompt, output):
        time.sleep(3600)

class Quit(LogitsProcessor):
    def __call__(self, logits, prompt, output):
        raise BaseException
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(PROCESSORS)
    (info := tmp_path / "stuck-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stuck\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[draftmesh.logits_processors]\nsleep = stuck:Sleep\nquit = stuck:Quit\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


async def test_a_hung_engine_fails_its_request_and_exits(start_cluster):
    cluster = await start_cluster(workers=2, worker_flags=["--allow-processor", "sleep", "--step-timeout-s", 3])
    text = await answer(cluster.gateway)
    assert (
        "hung"
        in (await complete(cluster.gateway, status=500, logits_processors=[{"name": "sleep"}]))["error"]["message"]
    )
    [stuck] = [worker for worker in cluster.workers if "--step-timeout-s" in worker.log()]
    assert await stuck.exit_code() == 1
    assert await answer(cluster.gateway) == text


async def test_a_dead_engine_thread_ends_the_worker(start_cluster):
    cluster = await start_cluster(worker_flags=["--allow-processor", "quit"])
    await complete(cluster.gateway, status=503, logits_processors=[{"name": "quit"}])
    assert await cluster.workers[0].exit_code() == 1
