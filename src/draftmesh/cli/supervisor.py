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
from typing import TYPE_CHECKING

from aiohttp import ClientError, ClientSession, ClientTimeout

from draftmesh.cli.console import MeshConsole
from draftmesh.cli.lifeline import LIFELINE
from draftmesh.errors import DraftmeshError
from draftmesh.shared.service import stop_signals
from draftmesh.shared.settings import ListenSettings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0
_STABLE_AFTER_S = 60.0
_CLEANUP_S = 10.0
_HOLD_LOGS_S = 30.0
_MAX_LINE_BYTES = 1 << 30


def environment(settings: "DataclassInstance") -> dict[str, str]:
    """A child's settings travel in its environment, because any user of the machine can read a command line."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DRAFTMESH_")}
    own = {
        f"DRAFTMESH_{name.upper()}": json.dumps(value) if isinstance(value, tuple) else str(value)
        for name, value in asdict(settings).items()
        if value not in (None, ())
    }
    return inherited | own | {LIFELINE: "1"}


class Child:
    def __init__(self, command: str, settings: ListenSettings, console: MeshConsole) -> None:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
        self._command = command
        self._console = console
        self._settings = settings
        self._has_been_ready = False

    async def keep_running(self) -> int:
        """Returns only if the first start fails, with the exit code for the whole mesh."""
        delay_s = _FIRST_DELAY_S
        while True:
            started_s = time.monotonic()
            code = await self._run()
            ending = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"
            if not self._has_been_ready:
                if code == 1:
                    return code  # The child has printed its own error.
                raise DraftmeshError(f"The {self._command} {ending} before it was ready.")
            if time.monotonic() - started_s > _STABLE_AFTER_S:
                delay_s = _FIRST_DELAY_S
            print(f"The {self._command} at {self.url} {ending}; restarting it in {delay_s:g} s.", file=sys.stderr)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)

    async def wait_ready(self, client: ClientSession) -> None:
        while True:
            with suppress(ClientError, TimeoutError):
                async with client.get(f"{self.url}/health", raise_for_status=True):
                    self._has_been_ready = True
                    return
            await asyncio.sleep(0.1)

    async def _run(self) -> int:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "draftmesh", self._command),
            env=environment(self._settings),
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            limit=_MAX_LINE_BYTES,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, and a child's own children form one group.
        )
        assert process.stderr
        relaying = asyncio.create_task(self._relay(process.stderr))
        try:
            return await process.wait()
        finally:
            # Being cancelled once lets the child drain. Being cancelled again cuts that short.
            with suppress(ProcessLookupError, TimeoutError, asyncio.CancelledError):
                process.terminate()
                await asyncio.wait_for(process.wait(), self._settings.drain_s + _CLEANUP_S)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            await relaying

    async def _relay(self, log: asyncio.StreamReader) -> None:
        async for line in log:
            with suppress(OSError):  # Whoever read our output has gone, and the service must not block on its own.
                self._console.show(self._command, line)


async def supervise(children: Sequence[Child], console: MeshConsole, on_ready: Callable[[], None]) -> int:
    """Runs the children until SIGINT or SIGTERM, or until one fails at its first start. Returns the exit code.

    The first child is stopped first, because the requests that it drains need the others.
    """
    stop, hurry = stop_signals()

    async def announce() -> None:
        async with ClientSession(timeout=ClientTimeout(total=5)) as client:
            await asyncio.gather(*(child.wait_ready(client) for child in children))
        on_ready()
        console.release()

    async def stopped() -> int:
        await stop.wait()
        return 0

    asyncio.get_running_loop().call_later(_HOLD_LOGS_S, console.release)  # They may say why the mesh is not ready.
    runs = [asyncio.create_task(child.keep_running()) for child in children]
    stopping, announcing = asyncio.create_task(stopped()), asyncio.create_task(announce())
    try:
        done, _ = await asyncio.wait([stopping, *runs], return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for tasks in ([stopping, announcing], runs[:1], runs[1:]):
            await _end(tasks, hurry)
        console.close()


async def _end(tasks: Sequence[asyncio.Task[object]], hurry: asyncio.Event) -> None:
    """Cancels the tasks and waits for them, cancelling them a second time once `hurry` is set."""

    def cancel() -> None:
        for task in tasks:
            task.cancel()

    async def insist() -> None:
        await hurry.wait()
        cancel()

    cancel()
    insisting = asyncio.create_task(insist())
    await asyncio.gather(*tasks, return_exceptions=True)
    insisting.cancel()
