"""Announces the prefix cache as KV events over ZeroMQ, in the newest format of SGLang and vLLM.

The engine thread only notes changes. They are encoded and sent here, on the event loop, by sockets that drop rather
than wait.

- A request's scope, a keyed hash of its tenant and `cache_salt`, is the `cache_salt` of its prompt's first page.
- What --cache-dir holds for the model has the medium `DISK`, and hashes of its own, from 2**63 up.
- An idle worker sends an empty batch every second, so that a lost batch shows.
- The last 1,000 batches are kept. A request for an older one is answered with the whole cache, in one batch that has
  the newest number and starts with `AllBlocksCleared`. That takes up to 90 bytes a page, so raise `--max-frame-bytes`
  for a cache of more than 700,000 pages.
"""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import msgpack
import zmq
import zmq.asyncio

from draftmesh.services.worker.engine.page_pool import Change, PageKey
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.kv_transport import END_OF_REPLAY, bind, make_private, open_socket
from draftmesh.shared.tasks import repeating

_IDLE_S = 1.0
_KEPT_BATCHES = 1000
_MAX_REQUEST_BYTES = 4096


_DISK = "DISK"
_MEMORY = "GPU"  # The format's name for the tier that the model computes from, whatever the device.


class KvPublisher:
    """Publishes the cache's changes.

    A block's hash is the serial number of its last page, so it is never reused for other tokens, and is greater than
    its parent's hash.
    """

    def __init__(self, settings: WorkerSettings, own_url: Callable[[], str]) -> None:
        self._settings = settings
        self._own_url = own_url  # The worker's address can change.
        self._cache: dict[int, PageKey] = {}  # The prefix cache, as it has been announced so far.
        self._on_disk: dict[int, PageKey] = {}  # Parents come first.
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_BATCHES)
        self._next = 0
        self._idle = True
        self._keys_by_port: dict[int, bytes] = {}

    @property
    def events_endpoint(self) -> str:
        return self._endpoint(self._events_port)

    @property
    def replay_endpoint(self) -> str:
        return self._endpoint(self._replay_port)

    @property
    def keys(self) -> dict[str, bytes]:
        """The key of each private endpoint."""
        return {self._endpoint(port): key for port, key in self._keys_by_port.items()}

    @property
    def _pod(self) -> str:
        return urlsplit(self._own_url()).netloc

    @property
    def _topic(self) -> bytes:
        return f"kv@{self._pod}@{self._settings.model_name}".encode()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        settings = self._settings
        with (
            open_socket(zmq.PUB, _MAX_REQUEST_BYTES) as events,
            open_socket(zmq.ROUTER, _MAX_REQUEST_BYTES) as self._replay,
        ):
            self._events: zmq.Socket[bytes] = zmq.Socket.shadow(events.underlying)
            self._replay.sndhwm = 2 * _KEPT_BATCHES
            self._events_port = self._bind(events, settings.kv_events_port, "--kv-events-port")
            self._replay_port = self._bind(self._replay, settings.kv_replay_port, "--kv-replay-port")
            async with repeating("idle KV batch", self._beat, _IDLE_S), repeating("KV replay", self._answer, 0):
                yield

    def publish(self, changes: list[Change]) -> None:
        for change in changes:
            if change is None:
                self._cache.clear()
            elif isinstance(change, int):
                del self._cache[change]
            else:
                self._cache[change[0]] = change[1]
        # `AllBlocksCleared` empties every medium, so what the disk still has is announced again.
        self._send(_encode(changes, self._on_disk.items() if None in changes else ()))

    def publish_disk(self, blocks: dict[int, PageKey]) -> None:
        """Announces how the disk's blocks, parents first, differ from those of the last call."""
        before, self._on_disk = self._on_disk, blocks
        removed = [block for block in reversed(before) if block not in blocks]
        changes: list[Change] = [*removed, *(block for block in blocks.items() if block[0] not in before)]
        if changes:
            self._send(_encode((), changes))

    def _send(self, payload: bytes) -> None:
        self._kept.append((self._next, payload))
        self._events.send_multipart([self._topic, self._next.to_bytes(8), payload], zmq.DONTWAIT)
        self._next += 1
        self._idle = False

    def _bind(self, socket: zmq.asyncio.Socket, port: int, flag: str) -> int:
        host = self._settings.host
        address = f"[{host}]" if ":" in host else {"localhost": "127.0.0.1", "": "*"}.get(host, host)
        key = make_private(socket) if self._settings.private_kv_events or not port else None
        port = int(bind(socket, f"tcp://{address}:{port}", flag).rpartition(":")[2])
        if key:
            self._keys_by_port[port] = key
        return port

    def _endpoint(self, port: int) -> str:
        return f"tcp://{self._pod.rpartition(':')[0]}:{port}"

    async def _beat(self) -> None:
        """Sends an empty batch while idle, whose number tells a subscriber if it has missed the last real one."""
        if self._idle:
            self.publish([])
        self._idle = True

    async def _answer(self) -> None:
        match await self._replay.recv_multipart():
            case [peer, b"", start] if len(start) == 8:
                for number, payload in await self._since(int.from_bytes(start)):
                    await self._replay.send_multipart([peer, b"", self._topic, number.to_bytes(8), payload])
                await self._replay.send_multipart([peer, b"", b"", END_OF_REPLAY, b""])

    async def _since(self, start: int) -> list[tuple[int, bytes]]:
        """Returns the batches from number `start` on.

        If that batch is no longer kept, the result is the whole cache as one batch, with the newest number.
        """
        if start >= self._next - len(self._kept):
            return [batch for batch in self._kept if batch[0] >= start]
        in_memory = [None, *sorted(self._cache.items())]
        return [(self._next - 1, await asyncio.to_thread(_encode, in_memory, self._on_disk.items()))]


def _encode(changes: Iterable[Change], on_disk: Iterable[Change] = ()) -> bytes:
    """Encodes the changes to memory and those to the disk as one batch."""
    payload: bytes = msgpack.packb([time.time(), _events(changes, _MEMORY) + _events(on_disk, _DISK), 0])
    return payload


def _events(changes: Iterable[Change], medium: str) -> list[dict[str, Any]]:
    """Consecutive blocks of equal size become one event, and so do consecutive removals."""
    events: list[dict[str, Any]] = []
    for change in changes:
        last = events[-1] if events else {}
        if change is None:
            events.append({"type": "AllBlocksCleared"})
        elif isinstance(change, int):
            if last.get("type") != "BlockRemoved":
                events.append(last := {"type": "BlockRemoved", "block_hashes": [], "medium": medium})
            last["block_hashes"].append(change)
        else:
            serial, (before, tokens) = change
            ids = array("i", tokens)
            if last.get("block_size") != len(ids) or last["block_hashes"][-1] != before:
                events.append(last := _empty_store(before, len(ids), medium))
            last["block_hashes"].append(serial)
            last["token_ids"] += ids
    return events


def _empty_store(before: int | str, block_size: int, medium: str) -> dict[str, Any]:
    """`before` is the parent page's hash or, at the start of a prompt, the scope."""
    event: dict[str, Any] = {
        "type": "BlockStored",
        "block_hashes": [],
        "parent_block_hash": before if isinstance(before, int) else None,
        "token_ids": [],
        "block_size": block_size,
        "lora_id": None,
        "medium": medium,
    }
    return event | {"cache_salt": before} if before and isinstance(before, str) else event
