"""Workers that hang while they load, and those that are only slow. Small scripts stand in for them."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from draftmesh.mesh import load_watch, supervisor
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.load_watch import Usage, until_stalled
from draftmesh.mesh.supervisor import OnDemandWorker
from draftmesh.services.worker.settings import WorkerSettings
from tests.harness.processes import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
LISTENING = """echo '{"event": "listening", "level": "info", "url": "http://127.0.0.1:1"}' >&2"""


@pytest.mark.parametrize(
    ("usage", "timeouts"),
    [
        (lambda poll: Usage(1, 1), 2),
        (lambda poll: Usage(1 + poll, 1), 20),
        (lambda poll: Usage(1, 1 + poll // 7), None),
        (lambda poll: Usage(1 + poll, 1 + poll // 70), None),
    ],
    ids=["asleep", "spinning", "a slow disk", "long passes"],
)
async def test_only_a_lack_of_progress_counts(monkeypatch, usage, timeouts):
    polls = map(usage, range(300))
    monkeypatch.setattr(load_watch, "usage_of", lambda pid: next(polls, None))
    assert await until_stalled(0, 1e-6) == (timeouts and timeouts * 1e-6)


async def test_a_hung_load_is_ended_but_not_a_slow_one_or_an_idle_worker(tmp_path, monkeypatch):
    work = "for i in $(seq 75); do sleep 0.02; done"
    # The third only waits for a child that works, as a worker does for the check of its GPU kernels.
    scripts = {"hung": "", "slow": f"{work}; {LISTENING};", "waiting": f"({work}); {LISTENING};"}
    scripts["idle"] = f"{LISTENING};"
    cases = "".join(f"{name}) {script} exec sleep 300;;" for name, script in scripts.items())
    (program := tmp_path / "worker").write_text(f"#!/bin/sh\ncase $DRAFTMESH_MODEL in {cases} esac\n")
    program.chmod(0o700)
    monkeypatch.setattr(supervisor, "sys", SimpleNamespace(executable=program))
    hung, *healthy = workers = [
        OnDemandWorker(WorkerSettings(model=name, step_timeout_s=0.5), MeshConsole("warnings"), lambda: None)
        for name in scripts
    ]
    try:
        for worker in workers:
            worker.start()
        await until(lambda: all(each.is_ready or each.has_ended for each in workers), "the loads to end")
        assert hung.start_error.startswith("The worker made no progress for 1 s")
        assert [each.is_ready for each in healthy] == [True] * 3
    finally:
        await asyncio.gather(*(worker.stop(kill=True) for worker in workers))
