"""Workers that take turns on the cores, with real files and a made-up clock."""

import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from draftmesh.services.worker import turns
from draftmesh.services.worker.turns import PATIENCE_S, TURNS_FOLDER, CoreTurns


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, time=turns.time.time)

    def monotonic():
        clock.now += 1e-7
        return clock.now

    clock.monotonic = monotonic
    monkeypatch.setattr(turns, "time", clock)
    monkeypatch.setattr(CoreTurns, "_await_wake", lambda _: None)
    return clock


@pytest.fixture
def join(tmp_path):
    with ExitStack() as stack:
        yield lambda threads=8, folder=tmp_path: stack.enter_context(closing(CoreTurns(folder, threads, cores=8)))


@pytest.mark.parametrize("steps_s", [(0.003, 0.3), (0.1, 0.11), (0.004, 0.03, 0.7)])
def test_busy_workers_never_overlap_and_get_equal_time(clock, join, steps_s):
    steps_s = {join(): step_s for step_s in steps_s}
    ends_s, used_s = dict.fromkeys(steps_s, 0.0), Counter()
    while clock.now < 1030:
        for worker, step_s in steps_s.items():
            if ends_s[worker] <= clock.now and worker.try_take():
                assert max(ends_s.values()) <= clock.now
                ends_s[worker] = clock.now + step_s
                used_s[worker] += step_s
        clock.now = max(clock.now, min(max(ends_s.values()), clock.now + 0.2))
    assert min(used_s[worker] for worker in steps_s) > 0.9 * 30 / len(steps_s)


@pytest.mark.parametrize(
    ("threads", "running"),
    [((4, 4), [1, 1]), ((4, 4, 4), [1, 1, 0]), ((8, 1), [1, 0]), ((4, 8, 4), [1, 0, 0]), ((1,) * 10, [1] * 10)],
)
def test_workers_run_together_if_their_threads_fit(clock, join, threads, running):
    assert [worker.try_take() for worker in map(join, threads)] == running


def test_a_newcomer_waits_for_one_step_of_a_worker_that_was_alone(clock, join):
    first, second = join(), join()
    assert first.try_take()
    assert not first.is_contended
    assert not second.try_take()
    assert not first.try_take()
    assert second.try_take()
    second.leave()
    assert first.try_take()


def test_a_worker_that_stops_in_its_turn_delays_the_others_once(clock, join):
    frozen, other = join(), join()
    assert frozen.try_take()
    assert not other.try_take()
    clock.now += PATIENCE_S
    assert all(other.try_take() for _ in range(3))
    assert not frozen.try_take()  # It has thawed, and queues again.


def test_the_row_of_a_killed_worker_is_taken_over(clock, join, tmp_path):
    script = (
        "import os, pathlib, sys; from draftmesh.services.worker.turns import CoreTurns;"
        "turns = CoreTurns(pathlib.Path(sys.argv[1]), 8); turns.take(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    assert join().try_take()
    assert [path.name for path in tmp_path.glob("*/*/*.lock")] == ["0.lock"]


def test_a_waiting_worker_is_woken(join, monkeypatch):
    monkeypatch.setattr(turns, "_RENEWAL_S", 600)
    monkeypatch.setattr(turns, "PATIENCE_S", 600)
    first, second = join(), join()
    first.take()
    is_waiting, await_wake = threading.Event(), second._await_wake
    monkeypatch.setattr(second, "_await_wake", lambda: (is_waiting.set(), await_wake()))
    waiting = threading.Thread(target=second.take, daemon=True)
    waiting.start()
    assert is_waiting.wait(60)
    first.leave()
    waiting.join(60)
    assert not waiting.is_alive()


def test_workers_with_other_folders_or_none_do_not_wait(clock, join, tmp_path):
    (tmp_path / "file").touch()
    assert all(join(folder=tmp_path / name).try_take() for name in ("a", "b", "file", "file"))


def test_the_folder_of_an_old_boot_is_deleted(join, tmp_path):
    for name in "old", "recent":
        (tmp_path / TURNS_FOLDER / name).mkdir(parents=True)
        (tmp_path / TURNS_FOLDER / name / "table-1").touch()
    os.utime(tmp_path / TURNS_FOLDER / "old/table-1", (0, 0))
    join()
    assert [(tmp_path / TURNS_FOLDER / name).exists() for name in ("old", "recent")] == [False, True]
