"""When a head is trained from traffic, and the process that does it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from draftmesh.services.worker.training.activity import HostActivity
from draftmesh.services.worker.training.example_store import ExampleStore
from draftmesh.services.worker.training.rounds import next_round
from tests.harness.examples import random_example
from tests.harness.processes import live_processes, until


class Traffic:
    def __init__(self, root):
        self.root, self.generations = root, {}

    def add(self, tenant, tokens):
        (self.root / f"{tenant}-").mkdir(exist_ok=True)
        folder = self.root / f"{tenant}-" / "traffic-0"
        ExampleStore("traffic", 1 << 30).add(folder, tenant, [random_example(0, tokens, 0, hidden_size=1)])
        return folder

    def due(self):
        return next_round(sorted(self.root.glob("*/traffic-0")), lambda tenant: self.generations.get(tenant, ""), 100)

    def train(self):
        due = self.due()
        due.end(due.begin([]), due.tally_tokens)
        return due.tenant


@pytest.fixture
def traffic(tmp_path):
    return Traffic(tmp_path)


def test_a_round_waits_for_enough_new_text_and_for_more_as_the_text_grows(traffic):
    for too_few, rest in (99, 1), (99, 701), (224, 1):
        traffic.add("ann", too_few)
        assert traffic.due() is None
        traffic.add("ann", rest)
        assert traffic.train() == "ann"
        assert traffic.due() is None


def test_tenants_take_turns_however_much_each_sends(traffic):
    turns = []
    for _ in range(6):
        for tenant, tokens in ("ann", 5000), ("bob", 200), ("eve", 200):
            traffic.add(tenant, tokens)
        turns.append(traffic.train())
    assert turns == ["ann", "bob", "eve"] * 2


def test_an_unfinished_round_keeps_its_examples_unless_the_cap_took_some(traffic):
    folder = traffic.add("ann", 100)
    files = traffic.due().begin([]).files
    traffic.add("ann", 10)
    assert traffic.due().begin([]).files == files
    (folder.parent / next(iter(files))).unlink()
    traffic.add("ann", 10)
    assert traffic.due().begin([]).files.keys().isdisjoint(files)


def test_examples_of_a_deleted_head_are_not_trained_on(traffic):
    traffic.add("ann", 100)
    traffic.generations["ann"] = "ab" * 16
    assert traffic.due() is None


@pytest.mark.parametrize("name", ["round.json", "tally.json"])
def test_a_damaged_record_does_not_end_the_training_for_good(traffic, name):
    folder = traffic.add("ann", 400)
    traffic.train()
    (folder / name).write_bytes(b"\xff{")
    traffic.add("ann", 100)
    assert traffic.train() == "ann"
    assert traffic.due() is None


def test_a_worker_sees_the_requests_of_another(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    own, other = HostActivity(tmp_path / "activity"), HostActivity(tmp_path / "activity")
    now[0] = 5.0
    assert own.quiet_s() == 5
    other.note()
    assert own.quiet_s() == 0
    now[0] = 8.0
    assert own.quiet_s() == 3


PARENT = """
import sys
from draftmesh.services.worker.training.background import BackgroundProcess
child = BackgroundProcess("waiting", sys.argv[1].encode())
for line in sys.stdin:
    child.pause()
"""
WAITING = """
import os, pathlib, signal, time
def run_job(job):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    pathlib.Path(job.decode().strip()).write_text(str(os.getpid()))
    time.sleep(60)
"""


@pytest.mark.parametrize("paused", [False, True])
async def test_the_child_has_a_low_priority_and_dies_with_a_killed_parent(tmp_path, paused):
    (tmp_path / "waiting.py").write_text(WAITING)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-c", PARENT, tmp_path / "pid"], stdin=subprocess.PIPE, bufsize=0, env=variables
    ) as parent:
        pid = int(await until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), "the child"))
        assert os.getpriority(os.PRIO_PROCESS, pid) >= 10
        if paused:
            parent.stdin.write(b"\n")
            await until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), "the child to stop")
        parent.send_signal(signal.SIGKILL)
    await until(lambda: pid not in live_processes(), "the child to die", timeout_s=30)
