"""Running services as child processes: starting them, restarting them, and stopping them together."""

import asyncio
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import msgspec
from aiohttp import ClientError, ClientSession, ClientTimeout

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.console import MeshConsole
from draftmesh.mesh.lifeline import LIFELINE
from draftmesh.mesh.load_watch import until_stalled
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.settings import ListenSettings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0
_STABLE_AFTER_S = 60.0
_CLEANUP_S = 10.0
_MAX_LINE_BYTES = 1 << 30
_ERROR_PREFIX = b"Error: "  # A command prints this before the message of a DraftmeshError.


def environment(settings: "DataclassInstance") -> dict[str, str]:
    """Puts a child's settings in its environment, because any user of the machine can read a command line."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DRAFTMESH_")}
    own = {
        f"DRAFTMESH_{name.upper()}": json.dumps(value) if isinstance(value, tuple) else str(value)
        for name, value in asdict(settings).items()
        if value not in (None, ()) and (name, value) != ("model", "")
    }
    return inherited | own | {LIFELINE: "1"}


def longest_stop_s(settings: ListenSettings) -> float:
    """How long a service may take to end before it is killed."""
    return settings.drain_s + _CLEANUP_S


def local_url(settings: ListenSettings) -> str:
    """Where this machine reaches a service, which may listen on every address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


class Child:
    """One service. Once it has been ready, it is restarted whenever it dies, until `stop`."""

    def __init__(self, command: str, settings: ListenSettings, console: MeshConsole) -> None:
        self.url = local_url(settings)
        self.is_ready = False
        """Whether the service has passed a health check since `start`."""
        self._addresses = {self.url}
        if isinstance(settings, WorkerSettings):
            self._addresses.add(f"tcp://{settings.host}:{settings.kv_events_port}")
        self._command = self._title = command
        self._console = console
        self._settings = settings
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._start_error = b""

    @property
    def start_error(self) -> str:
        """Why the service ended before it was ready."""
        reason = self._start_error.removeprefix(_ERROR_PREFIX).decode(errors="replace").strip()
        return reason or f"The {self._command} was stopped before it was ready."

    def start(self) -> None:
        """Does nothing if the service is running already."""
        if not self._task or self._task.done():
            self.is_ready, self._start_error = False, b""
            self._console.expected_down |= self._addresses
            self._stopping.clear()
            self._task = asyncio.create_task(self._keep_running())

    async def wait_ready(self, client: ClientSession) -> None:
        """Raises the service's own error if it ends before it is ready."""
        while self._task and not self._task.done():
            with suppress(ClientError, TimeoutError):
                async with client.get(f"{self.url}/health", raise_for_status=True):
                    self.is_ready = True
                    self._console.expected_down -= self._addresses
                    return
            await asyncio.sleep(0.1)
        raise DraftmeshError(self.start_error)

    async def stop(self, *, kill: bool = False) -> None:
        """Returns when the process has ended. Without `kill`, the service first finishes its open requests."""
        self._console.expected_down |= self._addresses
        self._stopping.set()
        if self._task:
            if kill:
                self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep_running(self) -> None:
        delay_s = _FIRST_DELAY_S
        while not self._stopping.is_set():
            started_s = time.monotonic()
            ending = await self._run()
            if self._stopping.is_set():
                return
            if not self.is_ready:
                self._start_error = self._start_error or f"The {self._command} {ending} before it was ready.".encode()
                return
            if time.monotonic() - started_s > _STABLE_AFTER_S:
                delay_s = _FIRST_DELAY_S
            self._console.warn(f"The {self._title} at {self.url} {ending}; restarting it in {delay_s:g} s.")
            self._died()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)

    async def _run(self) -> str:
        """Runs one process to its end, and says how it ended."""
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "draftmesh", self._command),
                env=environment(self._settings),
                stdin=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                limit=_MAX_LINE_BYTES,
                # Ctrl-C then reaches only this process, and the child's own children can be killed as one group.
                start_new_session=True,
            )
        except OSError as error:
            return f"could not be run ({error.strerror})"
        assert process.stderr
        loading = asyncio.create_task(self._end_if_stalled(process))
        relaying = asyncio.create_task(self._relay(process.stderr, loading))
        exited, stopping = asyncio.create_task(process.wait()), asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([exited, stopping], return_when=asyncio.FIRST_COMPLETED)
            with suppress(ProcessLookupError):
                process.terminate()
            await asyncio.wait([exited], timeout=longest_stop_s(self._settings))
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            stopping.cancel()
            loading.cancel()
            await asyncio.wait([exited, stopping, relaying, loading])
        if not loading.cancelled() and (stalled_s := loading.result()):
            return f"made no progress for {stalled_s:g} s (see --step-timeout-s), and was ended"
        code = exited.result()
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"

    async def _end_if_stalled(self, process: asyncio.subprocess.Process) -> float | None:
        """Kills a worker that hangs while it loads, and would keep its memory for good. Returns how long it hung."""
        if not isinstance(self._settings, WorkerSettings):
            return None
        if stalled_s := await until_stalled(process.pid, self._settings.step_timeout_s):
            with suppress(ProcessLookupError):
                process.kill()
        return stalled_s

    async def _relay(self, log: asyncio.StreamReader, loading: asyncio.Task[float | None]) -> None:
        async for line in log:
            if not loading.done() and _listening_url(line):  # From here on, the worker watches its own engine.
                loading.cancel()
            if not self.is_ready and (self._start_error or line.startswith(_ERROR_PREFIX)):
                self._start_error += line
            else:
                self._logged(line)

    def _logged(self, line: bytes) -> None:
        self._console.show(self._title, line)

    def _died(self) -> None:
        """Called when a service that has been ready dies, before it is restarted."""


class _Listening(msgspec.Struct):
    event: Literal["listening"]
    url: str


def _listening_url(line: bytes) -> str | None:
    """Returns the address if this is the line with which a service says that it has started."""
    try:
        return msgspec.json.decode(line, type=_Listening).url
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


class OnDemandWorker(Child):
    """A worker that picks a free port at each start, so that no port lies unguarded while its model is unloaded.

    It is ready the moment that it logs its address. If it dies it is restarted, until a start fails.
    """

    def __init__(self, settings: WorkerSettings, console: MeshConsole, on_change: Callable[[], None]) -> None:
        super().__init__("worker", settings, console)
        self._title, self._on_change = f"worker of {settings.model_name}", on_change

    @property
    def has_ended(self) -> bool:
        return self._task is not None and self._task.done()

    def start(self) -> None:
        super().start()
        assert self._task
        self._task.add_done_callback(lambda _: self._on_change())

    def _logged(self, line: bytes) -> None:
        super()._logged(line)
        if not self.is_ready and (url := _listening_url(line)):
            self.url, self.is_ready, self._addresses = url, True, {url}
            self._console.expected_down -= self._addresses
            self._on_change()

    def _died(self) -> None:
        self.is_ready = False
        self._on_change()


async def wait_ready(children: Sequence[Child]) -> None:
    """Returns when every child passes its health check, or raises the error of the first that fails to start."""
    try:
        async with ClientSession(timeout=ClientTimeout(total=5)) as client, asyncio.TaskGroup() as group:
            for child in children:
                group.create_task(child.wait_ready(client))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def stop_all(children: Sequence[Child]) -> None:
    """Lets the children finish their requests. If this is cancelled, it kills them before it returns."""
    try:
        await asyncio.gather(*(child.stop() for child in children))
    except asyncio.CancelledError:
        await asyncio.gather(*(child.stop(kill=True) for child in children))
        raise
