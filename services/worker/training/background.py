"""A child process that uses only idle time: it can be stopped at once, and never outlives its parent."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module

_PR_SET_PDEATHSIG = 1
NICENESS = 10
"""Against a program that cannot stop it, the child gets a tenth of a core. With less it could take minutes to exit."""


class BackgroundProcess:
    """Calls a module's `run_job(job: bytes) -> bytes`. That may take no lock, since it can be stopped at any time."""

    def __init__(self, module: str, job: bytes) -> None:
        """`job` is one short line. Linux kills the child when the calling thread ends, so call this on the main one."""
        self.is_paused = False
        # When its parent dies, a stopped process in a group of its own is woken and sent SIGHUP by any POSIX system.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `exit_code` tells of a child that has died already.
            self._process.stdin.write(job + b"\n")

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def pause(self) -> None:
        if not self.is_paused:
            self._process.send_signal(signal.SIGSTOP)
            self.is_paused = True

    def resume(self) -> None:
        if self.is_paused:
            self._process.send_signal(signal.SIGCONT)
            self.is_paused = False

    def end(self) -> bytes:
        """Kills the child unless it has exited, and returns the job's result, which is empty if it has none."""
        self._process.kill()
        output, _ = self._process.communicate()
        return output


def _exit_at_end_of_input() -> None:
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    # The priority is lowered before the module is imported, so that the threads which numpy starts inherit it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(OSError):
        os.nice(NICENESS)
    if job := sys.stdin.buffer.readline():
        threading.Thread(target=_exit_at_end_of_input, name="lifeline", daemon=True).start()
        results, sys.stdout = sys.stdout.buffer, sys.stderr  # Logs must not mix with the result.
        results.write(import_module(sys.argv[1]).run_job(job))
        results.flush()


if __name__ == "__main__":
    _main()
