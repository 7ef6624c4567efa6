"""ZeroMQ socket setup, shared by the publishers and subscribers of KV events."""

import zmq
import zmq.asyncio

from draftmesh.errors import DraftmeshError

END_OF_REPLAY = b"\xff" * 8
"""The sequence number that ends the answer to a request for replay."""

_PING_MS = 1000
_PING_TIMEOUT_MS = 5000
_MAX_SOCKETS = 16384  # kv-index takes up to four sockets for each rank, and ZeroMQ's default limit is 1,023.


def open_socket(kind: int, max_frame_bytes: int) -> zmq.asyncio.Socket:
    """Opens a socket that closes without lingering, and disconnects a peer that sends over `max_frame_bytes`.

    A SUB socket also pings its peer, and disconnects one that has frozen.
    """
    context = zmq.asyncio.Context.instance()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = max_frame_bytes
    if kind == zmq.SUB:  # Only subscribers ping: a publisher that did would drop a subscriber that is merely behind.
        socket.heartbeat_ivl = _PING_MS
        socket.heartbeat_timeout = _PING_TIMEOUT_MS
    return socket


def make_private(socket: zmq.asyncio.Socket) -> bytes:
    """Turns on CURVE for a socket that is not yet bound, and returns the server's public key.

    The key is never sent over the socket and no handshake can begin without it, so it acts as a password.
    """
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
    """Binds the socket, and returns the endpoint with its actual port. `flag` is named in the error message."""
    socket.ipv6 = "[" in endpoint
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        cause = zmq.strerror(error.errno or 0).lower()
        raise DraftmeshError(f"Cannot listen on {endpoint} ({cause}); choose another {flag}.") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
