import os
import subprocess
import sys
import threading
import time

import pytest

from draftmesh.services.worker.engine.starvation import Starvation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the wait for a core")


def test_waiting_for_a_core_is_excused_and_sleeping_is_not():
    core, stop, asleep, end = {min(os.sched_getaffinity(0))}, threading.Event(), threading.Event(), threading.Event()

    def compete_and_then_hang():
        os.sched_setaffinity(0, core)
        while not stop.is_set():
            pass
        asleep.set()
        end.wait()

    starvation, thread = Starvation("starved"), threading.Thread(target=compete_and_then_hang, name="starved")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        os.sched_setaffinity(rival.pid, core)
        thread.start()
        try:
            while not starvation.excuses(0.3):
                time.sleep(0.05)
            stop.set()
            asleep.wait()
            time.sleep(0.3)
            assert sum(starvation.excuses(0.01) for _ in range(10)) <= 2
        finally:
            rival.kill()
            stop.set()
            end.set()
            thread.join()
