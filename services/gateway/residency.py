"""The gateway's client of the launcher. `shared.launcher_api` has the protocol."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
from aiohttp import ClientError, ClientSession, ClientWebSocketResponse, WSMsgType

from draftmesh.errors import DraftmeshError
from draftmesh.shared.launcher_api import (
    LAUNCHER,
    SOCKET_PATH,
    Acquire,
    Call,
    Event,
    Offer,
    Release,
    Reply,
    Rescan,
    Unload,
    Update,
)
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.settings import ServiceStoreSettings
from draftmesh.shared.tasks import repeating

_RECONNECT_S = 0.5
_FIRST_UPDATE_S = 10.0
_UNREACHED = "The launcher of `draftmesh up` does not answer, so no model can be loaded."
_EVENT = msgspec.json.Decoder[Event](Event)


class Residency:
    """The models that `up` offers, and the leases that keep them loaded. It polls nothing."""

    def __init__(self, url: str, settings: ServiceStoreSettings) -> None:
        self.offers: dict[str, Offer] = {}
        """By name, in the order in which the operator gave the models."""
        self._url = url.rstrip("/")
        # The launcher keeps the secret that it started the gateway with, so this copy does not follow the store.
        self._secret = MeshSecret(settings)
        self._connected = asyncio.Event()
        self._ids = itertools.count()
        self._outbox: asyncio.Queue[Call] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[Reply]] = {}

    def unready_reason(self) -> str | None:
        return None if self._connected.is_set() else _UNREACHED

    @asynccontextmanager
    async def following(self, client: ClientSession, on_change: Callable[[], None]) -> AsyncIterator[None]:
        """Keeps `offers` current, and calls `on_change` after each change. Entering waits for the first offers."""
        async with repeating("following the launcher", lambda: self._follow(client, on_change), _RECONNECT_S):
            with suppress(TimeoutError):  # `unready_reason` reports it.
                await asyncio.wait_for(self._connected.wait(), _FIRST_UPDATE_S)
            yield

    @asynccontextmanager
    async def using(self, name: str, keep_alive_s: float | None = None) -> AsyncIterator[Offer]:
        """Enters when the model's workers answer, and keeps it loaded until the block ends.

        Give `keep_alive_s` only for the operator. Do not nest these blocks: a model that has to make room takes no new
        lease, and would wait for the outer one forever.
        """
        if (offer := self.offers.get(name)) and offer.stays:
            yield offer
            return
        lease = next(self._ids)
        try:
            await self._call(Acquire(lease, name, keep_alive_s))
            yield self.offers[name]
        finally:
            if self._connected.is_set():
                self._outbox.put_nowait(Release(lease))

    async def unload(self, name: str) -> None:
        """Unpins the model and unloads it, or has it unload after its open requests. It never loads one."""
        await self._call(Unload(next(self._ids), name))

    async def refresh(self) -> None:
        """Takes up models that were pulled or removed. Call it before listing the offers, or refusing a name."""
        with suppress(DraftmeshError):  # The known offers are still good.
            await self._call(Rescan(next(self._ids)))

    async def _call(self, call: Call) -> None:
        if reason := self.unready_reason():
            raise DraftmeshError(reason, status=503)
        self._replies[call.id] = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait(call)
        try:
            reply = await self._replies[call.id]
        finally:
            del self._replies[call.id]
        if reply.error:
            raise DraftmeshError(reply.error, status=reply.status, param="model", code=reply.code)

    async def _follow(self, client: ClientSession, on_change: Callable[[], None]) -> None:
        try:
            async with client.get(f"{self._url}/health", headers=self._secret.challenge()) as health:
                await health.read()
            if not self._secret.is_proved(health, LAUNCHER):
                raise DraftmeshError(f"The launcher at {self._url} does not have the mesh's secret.")
            async with client.ws_connect(self._url + SOCKET_PATH, headers=self._secret.header) as socket:
                await self._exchange(socket, on_change)
        except ClientError:
            raise DraftmeshError(_UNREACHED) from None

    async def _exchange(self, socket: ClientWebSocketResponse, on_change: Callable[[], None]) -> None:
        async def send() -> None:
            while True:
                await socket.send_bytes(msgspec.json.encode(await self._outbox.get()))

        sending = asyncio.create_task(send())
        try:
            async for message in socket:
                if message.type != WSMsgType.BINARY:
                    break
                if isinstance(event := _EVENT.decode(message.data), Update):
                    known = self.offers | {offer.name: offer for offer in event.changed}
                    self.offers = {name: known[name] for name in event.names}
                    self._connected.set()
                    on_change()
                else:
                    self._resolve(event)
        finally:
            self._connected.clear()
            self._outbox = asyncio.Queue()
            for call_id in self._replies:
                self._resolve(Reply(call_id, _UNREACHED, 503))
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    def _resolve(self, reply: Reply) -> None:
        if (waiting := self._replies.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)
