"""Real draftmesh processes on loopback ports, and waiting for what they do."""

import asyncio
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftmesh.mesh.lifeline import LIFELINE

DRAFTMESH = [sys.executable, "-m", "draftmesh"]
_PROBE = aiohttp.ClientTimeout(total=10)
# These ports lie below the kernel's ephemeral range, so no socket bound to port 0 takes one before its service does.
# Each of pytest-xdist's processes has its own share of them.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(20_000, 32_000, 2)[_PROCESS :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
_unused_ports = islice(cycle(_PORTS), random.randrange(len(_PORTS)), None)  # Two runs at once start far apart.


def free_port():
    """Returns a free port whose successor is free too."""
    while True:
        port = next(_unused_ports)
        with suppress(OSError):
            for number in port, port + 1:
                socket.create_server(("127.0.0.1", number)).close()
            return port


async def until(condition, what, timeout_s=60):
    """The first true result of `condition`, which may be async."""
    deadline = time.monotonic() + timeout_s
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        if time.monotonic() > deadline:
            pytest.fail(f"Waited {timeout_s} s for {what}.")
        await asyncio.sleep(0.05)


def environment(**variables):
    """The developer's own DRAFTMESH_* settings stay out of the tests."""
    return {name: value for name, value in os.environ.items() if not name.startswith("DRAFTMESH_")} | variables


async def run_command(*arguments, **variables):
    """Runs `draftmesh ARGUMENTS` to its end."""
    command = [*DRAFTMESH, *map(str, arguments)]
    return await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, env=environment(**variables), timeout=120
    )


def live_processes():
    """The parent and the command line of every live process, by id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(folder.name)] = int(parent), (folder / "cmdline").read_bytes().decode(errors="replace")
    return found


def child_commands(parent_pid, excluded=()):
    """The ids of a process's children, by the last word of their command line, which for a service is its command."""
    own = {pid: line for pid, (parent, line) in live_processes().items() if parent == parent_pid}
    return {line.rstrip("\0").rpartition("\0")[2]: pid for pid, line in own.items() if pid not in excluded}


class NoSeriesError(AssertionError):
    pass


def metric_value(exposition, name, **labels):
    """The sum of the series that have this name and these labels, of which there must be one."""
    values = [
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    if not values:
        raise NoSeriesError(f"no series {name} {labels}")
    return sum(values)


class Service:
    """A command that listens. It keeps its port through `kill` and `start`, and never outlives pytest."""

    def __init__(self, folder, command, *arguments):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log_path = folder / f"{command}-{self.port}.log"
        self._command = [*DRAFTMESH, command, "--port", str(self.port), *map(str, arguments)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # This ends the service's children too.
            self.kill()
            print(self.log())  # pytest shows it if the test failed.

    def start(self):
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment(**{LIFELINE: "1"}),
                process_group=0,
            )

    def stop(self):
        """Sends SIGTERM, and returns the exit code."""
        self.thaw()
        self.process.terminate()
        return self.process.wait(timeout=30)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def restart(self):
        self.kill()
        self.start()
        await until_healthy(self)

    async def exit_code(self, timeout_s=30):
        """Waits for the end without holding up the event loop."""
        return await asyncio.to_thread(self.process.wait, timeout_s)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    def log(self):
        return self._log_path.read_text()

    async def healthy(self):
        assert self.process.poll() is None, f"{self._command} exited:\n{self.log()}"
        try:
            async with aiohttp.request("GET", f"{self.url}/health", timeout=_PROBE) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def metric(self, name, **labels):
        async with aiohttp.request("GET", f"{self.url}/metrics", timeout=_PROBE, raise_for_status=True) as response:
            return metric_value(await response.text(), name, **labels)

    async def until_metric(self, name, value, *, timeout_s=60, **labels):
        async def reached():
            with suppress(NoSeriesError):
                return await self.metric(name, **labels) == value

        await until(reached, f"{name} {labels or ''} to be {value}", timeout_s)


async def until_healthy(*services):
    async def all_healthy():
        return all([await service.healthy() for service in services])

    await until(all_healthy, "the services to be healthy", timeout_s=180)
