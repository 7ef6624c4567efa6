"""The threads that all programs of a process share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import COLUMNS, Program, Rows, instruction_sets
from draftmesh.services.worker.runners.batch import Batch

KERNELS = Path(__file__).parents[2] / "cython_ext/cpu/kernels"
ROWS = 40

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "stress"
    sources = Path(__file__).with_name("pool_stress.c"), KERNELS / "pool.c"
    subprocess.check_call(["cc", "-O1", "-pthread", "-I", KERNELS, *sources, "-o", program])
    return lambda *threads: int(subprocess.check_output([program, *map(str, threads)]))


@pytest.mark.parametrize("threads", [(2,), (64,), (1, 2, 3, 7)], ids=str)
def test_every_task_runs_once_and_after_those_of_the_operation_before(stress, threads):
    tasks_of_helpers = stress(*threads)
    assert tasks_of_helpers > 0


def test_a_program_with_one_thread_uses_no_helper(stress):
    assert stress(1, 1) == 0


def reverser(threads):
    """Returns a function that runs a program of many tasks, and says whether its output is right."""
    source = np.random.default_rng(0).random((ROWS, 1, COLUMNS), np.float32)
    out = np.zeros_like(source)
    program = Program(instruction_sets()[0], threads, same_sums=True)
    program.select(Rows(source, COLUMNS, False), Rows(out, COLUMNS, True))
    batch = Batch(3)
    batch.add([0, 1, 2], 0, [0] * ROWS, outputs=ROWS)
    batch.output_rows.reverse()

    def run():
        out[:] = 0
        program.run(batch, 0, 1)
        return np.array_equal(out, source[::-1])

    return run


def thread_states():
    """The state of each other thread, and how often it has left its core."""
    wanted = "State", "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"
    return [
        [line.split()[1] for line in (task / "status").read_text().splitlines() if line.startswith(wanted)]
        for task in Path("/proc/self/task").iterdir()
        if task.name != str(os.getpid())
    ]


def in_a_child(check):
    """A forked child has no threads but its own, whatever other tests have started."""
    if not (child := os.fork()):
        status = 1
        try:
            status = 0 if check() else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestInANewProcess:
    def test_programs_share_their_helpers(self):
        def check():
            programs = [reverser(threads) for threads in (3, 3, 2, 4, 1)]
            return all(run() for run in programs) and len(thread_states()) == 3

        in_a_child(check)

    def test_idle_helpers_sleep(self):
        def check():
            assert reverser(3)()
            for _ in range(200):
                before = thread_states()
                time.sleep(0.05)
                if thread_states() == before and [state for state, *_ in before] == ["S", "S"]:
                    return True
            return False

        in_a_child(check)

    def test_the_caller_does_the_tasks_of_helpers_that_never_come(self):
        run = reverser(16)
        in_a_child(lambda: run() and not thread_states())
