"""SUB sockets: routing each message to its source, and noticing disconnects."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from uuid import uuid4

import structlog
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from draftmesh.cython_ext.kv.events import Batch
from draftmesh.services.kv_index.feed import Feed
from draftmesh.services.kv_index.settings import KvIndexSettings
from draftmesh.services.kv_index.stream import Sink, Stream, decoded
from draftmesh.shared.kv_transport import END_OF_REPLAY, bind, connect, open_socket
from draftmesh.shared.tasks import repeating

GRACE_S = 3.0
"""How long a source is kept after its connection ends.

Dropping it at once would lose blocks for good, since an external backend cannot replay what it stored long ago.
"""

_REBUILD_S = 0.1
_BURST_MESSAGES = 64
_BURST_BYTES = 256 << 10
_MAX_SOURCES = 4096
_MAX_TOPIC_BYTES = 4096
_NOBLOCK, _SRCFD = int(zmq.NOBLOCK), int(zmq.SRCFD)

_SourceId = tuple[str, str, int]
"""A source's pod, model and rank."""

log = structlog.get_logger()


@dataclass(slots=True)
class _Sender:
    stream: Stream
    connection: int | None = None
    expiry: asyncio.TimerHandle | None = None


class _Subscriber(ABC):
    def __init__(self, sink: Sink, endpoint: str, default_model: str | None, *, count_duplicates: bool) -> None:
        self._sink = sink
        self._endpoint = endpoint
        self._default_model = default_model or ""
        self._count_duplicates = count_duplicates
        self._senders: dict[_SourceId, _Sender] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    def _deliver(self, first: zmq.Frame, number: int, payload: bytes) -> None: ...

    @abstractmethod
    def _on_monitor_event(self, event: int, value: int) -> None:
        """Handles a connect or disconnect event from the socket's monitor."""

    @contextmanager
    def _socket(self) -> Iterator[tuple[zmq.asyncio.Socket, zmq.asyncio.Socket]]:
        with open_socket(zmq.SUB, self._sink.max_frame_bytes) as socket:
            socket.subscribe(b"")
            events = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            # The monitor gets a unique name. The default is made from a file descriptor, and libzmq frees names late,
            # so it could still be in use.
            with socket.get_monitor_socket(events, f"inproc://monitor-{uuid4()}") as monitor:
                try:
                    yield socket, monitor
                finally:
                    socket.disable_monitor()

    async def _pump(self, socket: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket) -> None:
        """Delivers messages and monitor events until it is cancelled.

        It reads in short non-blocking bursts, because a future for each message would cost more than handling it, and
        yields to the event loop after each burst.
        """
        poller = zmq.asyncio.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        messages: zmq.Socket[bytes] = zmq.Socket.shadow(socket.underlying)
        events: zmq.Socket[bytes] = zmq.Socket.shadow(monitor.underlying)
        while True:
            burst = _read_burst(messages)
            # The monitor is read after the burst, so that a connection's event is always handled before its messages.
            while int(events.get(zmq.EVENTS)) & zmq.POLLIN:
                event = parse_monitor_message(events.recv_multipart())
                self._on_monitor_event(event["event"], event["value"])
            for frames in burst:
                if len(frames) == 3 and len(frames[0]) <= _MAX_TOPIC_BYTES and _is_number(number := frames[1].bytes):
                    self._deliver(frames[0], int.from_bytes(number), frames[2].bytes)
                else:
                    self._sink.metrics.errors["bad_frames"] += 1
            await (asyncio.sleep(0) if burst else poller.poll())

    def _sender(self, name: _SourceId) -> _Sender | None:
        if sender := self._senders.get(name):
            return sender
        if len(self._senders) >= _MAX_SOURCES:
            self._sink.metrics.errors["too_many_sources"] += 1
            return None
        pod, model, rank = name
        source = self._sink.index.add_source(pod, rank, model, count_duplicates=self._count_duplicates)
        sender = self._senders[name] = _Sender(Stream(self._sink, source, self._tasks))
        return sender

    def _attach(self, sender: _Sender, connection: int, replay: str | None) -> None:
        if sender.expiry:
            sender.expiry.cancel()
        sender.connection, sender.expiry = connection, None
        sender.stream.connected(replay)

    def _detach(self, connection: int) -> None:
        self._sink.metrics.disconnects += 1
        for name, sender in self._senders.items():
            if sender.connection == connection:
                sender.connection = None
                sender.expiry = asyncio.get_running_loop().call_later(GRACE_S, self._drop, name)

    def _drop(self, name: _SourceId) -> None:
        sender = self._senders.pop(name)
        if sender.expiry:
            sender.expiry.cancel()
        sender.stream.close()

    async def _close(self) -> None:
        for name in list(self._senders):
            self._drop(name)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class _Disconnected(Exception):
    pass


class Connector(_Subscriber):
    """Connects to one rank of a backend that binds its event socket."""

    def __init__(self, sink: Sink, feed: Feed, rank: int, default_model: str | None) -> None:
        self._feed = feed.of_rank(rank)
        super().__init__(sink, self._feed.endpoint, default_model, count_duplicates=feed.duplicates == "count")
        self.connected = False
        self._rank = rank
        self._unnamed_pod = feed.endpoint.partition("://")[2]
        self._last_topic: bytes | None = None
        self._last_stream: Stream | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with repeating(f"following {self._endpoint}", self._follow, _REBUILD_S):
                yield
        finally:
            await self._close()

    async def _follow(self) -> None:
        """Follows the backend for one connection.

        Each connection gets a new socket, because a socket that has dropped its peer for an oversized frame never
        reconnects.
        """
        with self._socket() as (socket, monitor), suppress(_Disconnected):
            connect(socket, self._endpoint, self._sink.keys.get(self._endpoint))
            try:
                await self._pump(socket, monitor)
            finally:
                self._last_topic = self._last_stream = None
                if self.connected:
                    self.connected = False
                    self._detach(0)

    def _on_monitor_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_DISCONNECTED:
            if self.connected:
                log.warning("KV events interrupted", endpoint=self._endpoint)
            raise _Disconnected
        log.info("following KV events", endpoint=self._endpoint)
        self.connected = True
        for name in list(self._senders):
            self._stream(name)
        if self._feed.pod and self._feed.model:
            self._stream(self._name(b""))
        elif self._feed.replay and not self._senders:
            self._tasks.add(task := asyncio.create_task(self._ask_name(self._feed.replay)))
            task.add_done_callback(self._tasks.discard)

    async def _ask_name(self, replay: str) -> None:
        """Learns the source's pod and model from a replay, since an idle backend sends no live message with a topic."""
        reply = await self._sink.first_reply(replay, 0)
        if reply and reply.topic is not None and self.connected:
            self._stream(self._name(reply.topic))

    def _deliver(self, first: zmq.Frame, number: int, payload: bytes) -> None:
        if (topic := first.bytes) != self._last_topic:
            self._last_topic, self._last_stream = topic, self._stream(self._name(topic))
        if self._last_stream:
            self._last_stream.receive(number, payload, decoded(payload))

    def _name(self, topic: bytes) -> _SourceId:
        pod, model = _parse_topic(topic)
        return self._feed.pod or pod or self._unnamed_pod, self._feed.model or model or self._default_model, self._rank

    def _stream(self, name: _SourceId) -> Stream | None:
        if not (sender := self._sender(name)):
            return None
        if sender.connection is None:
            self._attach(sender, 0, self._feed.replay)
        return sender.stream


class Listener(_Subscriber):
    """Binds one endpoint, and follows all backends that connect to it. File descriptors tell them apart."""

    def __init__(self, sink: Sink, endpoint: str, settings: KvIndexSettings) -> None:
        super().__init__(sink, endpoint, settings.model_name, count_duplicates=settings.count_duplicates)
        self._replay_port = settings.replay_port
        self._open: set[int] = set()
        self._last_ranks: dict[int, int] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with self._socket() as (socket, monitor):
            log.info("listening for KV events", endpoint=bind(socket, self._endpoint, "--bind"))
            try:
                async with repeating("reading KV events", lambda: self._pump(socket, monitor), _REBUILD_S):
                    yield
            finally:
                await self._close()

    def _on_monitor_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._open.add(value)
        elif event == zmq.EVENT_DISCONNECTED:
            self._open.discard(value)
            self._last_ranks.pop(value, None)
            self._detach(value)

    def _deliver(self, first: zmq.Frame, number: int, payload: bytes) -> None:
        connection = int(first.get(_SRCFD))
        if connection not in self._open:
            return  # The message was queued before its sender disconnected, and must not bring that source back.
        batch = decoded(payload)
        if isinstance(batch, Batch):
            self._last_ranks[connection] = batch.dp_rank or 0
        rank = self._last_ranks.get(connection, 0)
        pod, model = _parse_topic(first.bytes)
        if not 0 <= rank < _MAX_SOURCES:
            self._sink.metrics.errors["bad_batch"] += 1
        elif sender := self._sender((pod, model or self._default_model, rank)):
            if sender.connection != connection:
                self._attach(sender, connection, self._replay_endpoint(first, rank))
            sender.stream.receive(number, payload, batch)

    def _replay_endpoint(self, frame: zmq.Frame, rank: int) -> str | None:
        """Returns the replay endpoint on the host that the backend connected from.

        The host is never taken from the topic, so that a message cannot make kv-index connect to another host.
        """
        if not self._replay_port or self._replay_port + rank > 65535 or not self._endpoint.startswith("tcp://"):
            return None
        host = str(frame.get("Peer-Address"))
        return f"tcp://{f'[{host}]' if ':' in host else host}:{self._replay_port + rank}"


def _read_burst(socket: zmq.Socket[bytes]) -> list[list[zmq.Frame]]:
    burst: list[list[zmq.Frame]] = []
    size = 0
    with suppress(zmq.Again):
        while len(burst) < _BURST_MESSAGES and size < _BURST_BYTES:
            frames = [socket.recv(_NOBLOCK, copy=False)]
            while frames[-1].more:
                frames.append(socket.recv(_NOBLOCK, copy=False))
            burst.append(frames)
            size += len(frames[-1])
    return burst


def _is_number(frame: bytes) -> bool:
    return len(frame) == 8 and frame != END_OF_REPLAY


def _parse_topic(topic: bytes) -> tuple[str, str]:
    """The pod and the model of `kv@POD@MODEL`. Any other topic is a pod's name."""
    text = topic.decode(errors="replace")
    parts = text.split("@")
    return (parts[1], parts[2]) if len(parts) == 3 else (text, "")
