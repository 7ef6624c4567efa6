"""The ZeroMQ side of an SGLang or vLLM pod, under a test's control."""

import asyncio
import time
from contextlib import suppress

import msgpack
import zmq
import zmq.asyncio

from tests.harness.processes import free_port


def stored(hashes, tokens, parent=None, *, page=4, **fields):
    return {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent, "token_ids": list(tokens),
            "block_size": page, **fields}  # fmt: skip


def removed(*hashes):
    return {"type": "BlockRemoved", "block_hashes": hashes}


class KvEngine:
    """It binds `port`, or connects to `central`. Its replay port is always bound."""

    def __init__(self, pod="a:1", *, central=None, rank=0, port=None, replay_port=None, old_frames=False):
        self.topic = f"kv@{pod}@m".encode() if pod else b""
        self.port, self.replay_port = port or free_port(), replay_port or free_port()
        self.endpoint = central or f"tcp://127.0.0.1:{self.port}"
        self.replay = f"tcp://127.0.0.1:{self.replay_port}"
        self.lossy = False
        """Whether replay drops its third reply and the end marker."""
        self._central, self._rank, self._old_frames = central, rank, old_frames
        self.number, self.kept = 0, {}

    async def __aenter__(self):
        self._context = zmq.asyncio.Context()
        self._context.linger = self._context.sndhwm = 0
        self.socket = self._context.socket(zmq.XPUB)  # A PUB that also shows when a subscription has arrived.
        self.socket.xpub_verbose = True
        (self.socket.connect if self._central else self.socket.bind)(self.endpoint)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.bind(self.replay)
        self._task = asyncio.create_task(self._answer())
        return self

    async def __aexit__(self, *_):
        self.stop_replay()
        with suppress(asyncio.CancelledError):
            await self._task
        self._context.destroy()

    def stop_replay(self):
        self._task.cancel()

    async def subscribed(self):
        async with asyncio.timeout(30):
            while (await self.socket.recv())[0] != 1:
                pass

    async def publish(self, *events, lost=False, payload=None):
        self.kept[self.number] = payload = payload or msgpack.packb([time.time(), events, self._rank])
        if not lost:
            await self.socket.send_multipart([self.topic, self.number.to_bytes(8), payload])
        self.number += 1

    async def _answer(self):
        while True:
            peer, _, start = await self._router.recv_multipart()
            replies = [
                (self.topic, n.to_bytes(8), batch) for n, batch in self.kept.items() if n >= int.from_bytes(start)
            ]
            if self.lossy and len(replies) > 3:
                del replies[2]
            else:
                replies.append((b"", b"\xff" * 8, b""))
            for reply in replies:
                await self._router.send_multipart([peer, b"", *reply[self._old_frames :]])
