"""ZeroMQ sockets as both ends of a KV-event stream need them."""

import zmq
import zmq.asyncio

from draftmesh.errors import DraftmeshError

END_OF_REPLAY = b"\xff" * 8
"""The sequence number that ends the answer to a request for replay."""

_PING_MS = 1000
_PING_TIMEOUT_MS = 5000
_MAX_SOCKETS = 16384  # A followed rank takes up to four, and the default is 1,023.


def open_socket(kind: int, max_frame_bytes: int) -> zmq.asyncio.Socket:
    """It closes at once, and drops a peer that sends a larger frame or freezes."""
    context = zmq.asyncio.Context.instance()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = max_frame_bytes
    if kind == zmq.SUB:  # A publisher that pinged would drop a subscriber for being behind.
        socket.heartbeat_ivl = _PING_MS
        socket.heartbeat_timeout = _PING_TIMEOUT_MS
    return socket


def make_private(socket: zmq.asyncio.Socket) -> bytes:
    """Before `bind`. Gives the server's CURVE key, which is never sent, and without which no handshake can begin."""
    key, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    return key


def connect(socket: zmq.asyncio.Socket, endpoint: str, key: bytes | None = None) -> None:
    if key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = key
    socket.ipv6 = "[" in endpoint
    socket.connect(endpoint)


def bind(socket: zmq.asyncio.Socket, endpoint: str, flag: str) -> str:
    """Returns the endpoint with the port that it got."""
    socket.ipv6 = "[" in endpoint
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        cause = zmq.strerror(error.errno or 0).lower()
        raise DraftmeshError(f"Cannot listen on {endpoint} ({cause}); choose another {flag}.") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
