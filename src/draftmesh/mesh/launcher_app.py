"""The launcher's side of `shared.launcher_api`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import msgspec
from aiohttp import WSMsgType, web
from aiohttp.typedefs import Handler

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.launcher import Launcher
from draftmesh.mesh.settings import LOOPBACK
from draftmesh.shared.launcher_api import LAUNCHER, SOCKET_PATH, Acquire, Call, Event, Release, Reply, Unload, Update
from draftmesh.shared.responses import error_response
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import listen

_CALL = msgspec.json.Decoder[Call](Call)
_SHUTDOWN_S = 0.1


@asynccontextmanager
async def serving_launcher(
    launcher: Launcher, port: int, secret: MeshSecret, rescan: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    @web.middleware
    async def send_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except DraftmeshError as error:
            return error_response(error, request)

    async def health(request: web.Request) -> web.Response:
        return web.Response()

    async def leases(request: web.Request) -> web.StreamResponse:
        await (socket := web.WebSocketResponse(compress=False)).prepare(request)
        await _Connection(launcher, rescan).serve(socket)
        return socket

    app = web.Application(middlewares=[send_errors])
    secret.guard(app, lambda: LAUNCHER)
    app.add_routes([web.get("/health", health), web.get(SOCKET_PATH, leases)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_S)
    with listen(LOOPBACK, port) as sock:
        try:
            await runner.setup()
            await web.SockSite(runner, sock).start()
            yield
        finally:
            await runner.cleanup()


class _Connection:
    """One gateway's calls. Its leases end when it does."""

    def __init__(self, launcher: Launcher, rescan: Callable[[], Awaitable[None]]) -> None:
        self._launcher, self._rescan = launcher, rescan
        self._outbox: asyncio.Queue[Event] = asyncio.Queue()
        self._leases: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, socket: web.WebSocketResponse) -> None:
        offers = self._launcher.offers
        self._outbox.put_nowait(Update(list(offers), list(offers.values())))
        self._launcher.listeners.append(self._outbox.put_nowait)
        sending = asyncio.create_task(self._send(socket))
        try:
            async for message in socket:
                if message.type == WSMsgType.BINARY:
                    self._handle(_CALL.decode(message.data))
        finally:
            self._launcher.listeners.remove(self._outbox.put_nowait)
            for lease in self._leases:
                self._launcher.release((self, lease))
            for task in (tasks := [sending, *self._tasks]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send(self, socket: web.WebSocketResponse) -> None:
        while True:
            await socket.send_bytes(msgspec.json.encode(await self._outbox.get()))

    def _handle(self, call: Call) -> None:
        """A lease is asked for and released here, without a pause, so that the two cannot pass each other."""
        if isinstance(call, Release):
            self._leases.discard(call.id)
            self._launcher.release((self, call.id))
            return
        outcome: Awaitable[None]
        if isinstance(call, Acquire):
            self._leases.add(call.id)
            outcome = self._launcher.acquire((self, call.id), call.model, call.keep_alive_s)
        else:
            outcome = self._launcher.unload(call.model) if isinstance(call, Unload) else self._rescan()
        self._tasks.add(task := asyncio.create_task(self._reply(call.id, outcome)))
        task.add_done_callback(self._tasks.discard)

    async def _reply(self, call_id: int, outcome: Awaitable[None]) -> None:
        try:
            await outcome
        except DraftmeshError as error:
            self._outbox.put_nowait(Reply(call_id, str(error), error.status, error.code))
        else:
            self._outbox.put_nowait(Reply(call_id))
