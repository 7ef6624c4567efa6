"""Workers that divide the cores, through real files."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from draftmesh.services.worker import core_share
from draftmesh.services.worker.core_share import CORES_FOLDER, STALE_S, CoreShare
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest
from tests.harness.models import output_of, run_engine


@pytest.fixture
def join(tmp_path):
    with ExitStack() as stack:
        yield lambda threads=8, folder=tmp_path: stack.enter_context(closing(CoreShare(folder, threads, cores=8)))


@pytest.mark.parametrize(
    ("threads", "shares"),
    [
        ((8,), [8]),
        ((16,), [16]),
        ((8, 8), [4, 4]),
        ((4, 4), [4, 4]),
        ((8, 1), [7, 1]),
        ((8, 8, 8), [2, 3, 3]),
        ((8, 2, 8), [3, 2, 3]),
        ((16, 16), [8, 8]),
        ((8,) * 10, [1] * 10),
    ],
)
def test_busy_workers_divide_the_cores_and_idle_ones_take_none(join, threads, shares):
    idle, *busy = map(join, (8, *threads))
    for worker in idle, *busy:
        worker.claim()
    idle.leave()
    assert [worker.claim() for worker in busy] == shares


def test_background_work_takes_the_cores_that_others_leave(join):
    person, batch = join(6), join()
    person.claim()
    for _ in range(2):
        assert not batch.pause(is_background=True)
        assert (batch.claim(), person.claim()) == (2, 6)


def test_background_work_pauses_for_others_but_not_for_ever(join, monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(core_share, "time", SimpleNamespace(**vars(clock), time=time.time))
    person, batch, steps = join(), join(), 0
    while clock.now < 118:
        if batch.pause(is_background=True):
            assert person.claim() == 8
        else:
            person.claim()
            assert (batch.claim(), person.claim()) == (4, 4)
            clock.sleep(0.2)
            steps += 1
    assert steps == 10
    assert not batch.pause(is_background=False)
    person.leave()
    assert not batch.pause(is_background=True)


def test_a_worker_that_stops_while_busy_loses_its_share(join, monkeypatch):
    frozen, other = join(), join()
    assert (frozen.claim(), other.claim()) == (8, 4)
    monkeypatch.setattr(core_share, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + STALE_S))
    assert other.claim() == 8
    assert (frozen.claim(), other.claim()) == (4, 4)


def test_the_row_of_a_killed_worker_is_taken_over(join, tmp_path):
    script = (
        "import os, pathlib, sys; from draftmesh.services.worker.core_share import CoreShare;"
        "cores = CoreShare(pathlib.Path(sys.argv[1]), 8); cores.claim(); os.kill(os.getpid(), 9)"
    )
    survivor = join()
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    assert survivor.claim() == 4
    join()
    assert survivor.claim() == 8


def test_workers_with_other_folders_or_none_keep_their_threads(join, tmp_path):
    (tmp_path / "file").touch()
    assert [join(folder=tmp_path / name).claim() for name in ("a", "b", "file", "file")] == [8] * 4


def test_the_folder_of_an_old_boot_is_deleted(join, tmp_path):
    for name in "old", "recent":
        (tmp_path / CORES_FOLDER / name).mkdir(parents=True)
        (tmp_path / CORES_FOLDER / name / "table-1").touch()
    os.utime(tmp_path / CORES_FOLDER / "old/table-1", (0, 0))
    join()
    assert [(tmp_path / CORES_FOLDER / name).exists() for name in ("old", "recent")] == [False, True]


def test_a_neighbour_changes_neither_the_output_nor_the_costs_of_running_alone(join, tiny_chat_model):
    own, neighbour = join(), join()
    engine = load_engine(open_model(str(tiny_chat_model)), EngineSettings(device="cpu", threads=8), own)
    request = GenerateRequest(prompt_ids=list(range(3, 90)), max_tokens=20, ignore_eos=True, logprobs=1)

    def answer():
        engine.flush()
        engine.use_threads(own.claim())
        [frames] = run_engine(engine, [request])
        return output_of(frames), [each.own for frame in frames for each in frame.logprobs]

    alone, cost = answer(), engine.speculator.cost
    curve = cost.curve
    neighbour.claim()
    assert answer() == alone
    assert cost.curve != curve
    neighbour.leave()
    engine.use_threads(own.claim())
    assert cost.curve == curve
