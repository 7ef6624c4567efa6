"""Applies each source's batches of KV events to the index, in order and never twice.

A source is one rank of one pod. Every batch has a sequence number. Waiting for one source's replay holds up no other.

    What happens                                          What kv-index does
    A number is skipped                                   Asks for replay, and again for as long as that makes progress.
                                                          If the batches are gone, or no answer comes in 3 s, it clears
                                                          the source and goes on
    A number does not go up                               The backend has restarted: clears the source
    The connection ends, or a ping has no answer for 5 s  Forgets the source after 3 s, unless it is back by then
    The connection comes back                             Keeps the source if replay returns the last applied batch byte
                                                          for byte, and otherwise clears it. Then it fetches what it
                                                          lacks
    A frame is over `--max-frame-bytes`                   Drops the connection and makes a new one. The batch is lost,
                                                          like any other gap
    A message or an event cannot be read                  Counts it and goes on. A bad event does not cost the rest of
                                                          its batch
    A flood                                               Reads at most 64 messages between two turns of the HTTP
                                                          server. What the backend drops meanwhile is a gap
    kv-index restarts                                     Replays every source from its first batch
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

import zmq

from draftmesh.cython_ext.kv.block_index import BlockIndex, Source
from draftmesh.cython_ext.kv.events import Batch, BatchError, decode_batch
from draftmesh.services.kv_index.metrics import IndexMetrics
from draftmesh.shared.kv_transport import END_OF_REPLAY, connect, open_socket

_REPLY_TIMEOUT_MS = 3000
_MAX_BACKLOG_BYTES = 16 << 20
_MESSAGE_OVERHEAD_BYTES = 200


class Reply(NamedTuple):
    topic: bytes | None
    """None from older backends, which send no topic in a replay."""
    number: int
    payload: bytes


@dataclass(frozen=True)
class Sink:
    """The index, the metrics and the connection settings that all streams share."""

    index: BlockIndex
    metrics: IndexMetrics
    max_frame_bytes: int
    keys: dict[str, bytes] = field(default_factory=dict)
    """The CURVE keys of our workers' private sockets, by endpoint."""

    async def replay(self, endpoint: str, start: int) -> AsyncGenerator[Reply, None]:
        """Asks a backend to replay its batches from number `start`, and yields them until they end or time out.

        Each request has its own socket, so that a late reply cannot be taken for part of a later replay.
        """
        self.metrics.replays += 1
        with open_socket(zmq.DEALER, self.max_frame_bytes) as dealer:
            connect(dealer, endpoint, self.keys.get(endpoint))
            await dealer.send_multipart([b"", start.to_bytes(8)])
            while await dealer.poll(_REPLY_TIMEOUT_MS):
                frames = await dealer.recv_multipart()
                if len(frames) not in (3, 4) or len(frames[-2]) != 8:
                    self.metrics.errors["bad_frames"] += 1
                    return
                if frames[-2] == END_OF_REPLAY:
                    return
                yield Reply(frames[1] if len(frames) == 4 else None, int.from_bytes(frames[-2]), frames[-1])
                await asyncio.sleep(0)  # Receiving a queued message does not yield to the event loop, so yield here.

    async def first_reply(self, endpoint: str, start: int) -> Reply | None:
        async with aclosing(self.replay(endpoint, start)) as replies:
            return await anext(replies, None)


def decoded(payload: bytes) -> Batch | BatchError:
    try:
        return decode_batch(payload)
    except BatchError as error:
        return error.with_traceback(None)


class Stream:
    """The sequence of batches from one source.

    While a task waits for a replay, live batches queue in a backlog, and no other source is held up.
    """

    def __init__(self, sink: Sink, source: Source, tasks: set[asyncio.Task[None]]) -> None:
        self._sink = sink
        self._metrics = sink.metrics
        self._source = source
        self._tasks = tasks
        self._replay: str | None = None
        self._next = 0
        self._last_live = -1
        self._last_payload = b""
        self._backlog: deque[tuple[int, bytes]] = deque()
        self._backlog_bytes = 0
        self._recovery: asyncio.Task[None] | None = None
        self._metrics.sources += 1

    def connected(self, replay: str | None) -> None:
        """Starts on a new connection. Call it before passing that connection's first batch to `receive`."""
        self._interrupt()
        self._replay = replay
        if replay:
            self._start_recovery(reconnected=True)
        else:
            self._restart()

    def receive(self, number: int, payload: bytes, batch: Batch | BatchError) -> None:
        if number <= self._last_live:
            self._interrupt()
            self._restart()
        self._last_live = number
        if not self._recovery and (number <= self._next or not self._replay):
            self._apply_live(number, payload, batch)
            return
        self._backlog.append((number, payload))
        self._backlog_bytes += len(payload) + _MESSAGE_OVERHEAD_BYTES
        while self._backlog_bytes > _MAX_BACKLOG_BYTES and len(self._backlog) > 1:
            self._pop()  # The dropped batch is recovered as a gap.
        if not self._recovery:
            self._start_recovery(reconnected=False)

    def close(self) -> None:
        self._interrupt()
        self._sink.index.drop(self._source)
        self._metrics.sources -= 1

    def _start_recovery(self, *, reconnected: bool) -> None:
        self._recovery = asyncio.create_task(self._recover(reconnected))
        self._tasks.add(self._recovery)
        self._recovery.add_done_callback(self._tasks.discard)

    async def _recover(self, reconnected: bool) -> None:
        try:
            if reconnected:
                await self._catch_up()
            answers = True
            while self._backlog:
                number, payload = self._pop()
                before = self._next
                while answers and number > self._next:
                    answers = (
                        await self._request_replay()
                    )  # After one failure, the rest of the backlog does not wait again.
                if before < number <= self._next:
                    self._metrics.gaps += 1
                self._apply_live(number, payload, decoded(payload))
                await asyncio.sleep(0)
        finally:
            if self._recovery is asyncio.current_task():
                self._recovery = None

    async def _catch_up(self) -> None:
        """Replays what was missed during a disconnect.

        The last applied batch is fetched first. Unless it comes back unchanged, the backend may have restarted, and the
        source is cleared.
        """
        assert self._replay
        if self._next:
            reply = await self._sink.first_reply(self._replay, self._next - 1)
            if not reply or (reply.number, reply.payload) != (self._next - 1, self._last_payload):
                self._restart()
        while not self._backlog and await self._request_replay():
            pass

    async def _request_replay(self) -> bool:
        """Requests a replay from the next missing batch, and applies it. Returns whether any batch was applied."""
        assert self._replay
        start = self._next
        async with aclosing(self._sink.replay(self._replay, start)) as replies:
            async for _, number, payload in replies:
                if number > self._next > start:
                    break  # The backend still has the skipped batches, but its socket dropped them. Ask again.
                self._apply(number, payload, decoded(payload))
        return self._next > start

    def _apply_live(self, number: int, payload: bytes, batch: Batch | BatchError) -> None:
        if number > self._next:
            self._metrics.gaps += 1
        if number >= self._next and isinstance(batch, Batch):
            self._metrics.observe_lag(time.time() - batch.ts)
        self._apply(number, payload, batch)

    def _apply(self, number: int, payload: bytes, batch: Batch | BatchError) -> None:
        if number < self._next:
            return
        if number > self._next > 0:
            self._metrics.unfilled_gaps += 1
            self._sink.index.clear(self._source)
        self._next, self._last_payload = number + 1, payload
        if isinstance(batch, Batch):
            self._sink.index.apply(self._source, batch)
            self._metrics.batches += 1
        else:
            self._metrics.errors[batch.kind] += 1

    def _pop(self) -> tuple[int, bytes]:
        number, payload = self._backlog.popleft()
        self._backlog_bytes -= len(payload) + _MESSAGE_OVERHEAD_BYTES
        return number, payload

    def _interrupt(self) -> None:
        if self._recovery:
            self._recovery.cancel()
        self._recovery = None
        self._backlog.clear()
        self._backlog_bytes = 0
        self._last_live = -1

    def _restart(self) -> None:
        if self._next:
            self._metrics.restarts += 1
            self._sink.index.clear(self._source)
            self._next = 0
