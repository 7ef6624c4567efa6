"""The gateway's connections to its backends and to the other services."""

import socket
import sys

from aiohttp import AddrInfoType, ClientSession, ClientTimeout, DummyCookieJar, TCPConnector

_KEEPALIVE_S, _KEEPALIVE_PROBES = 3, 10
_KEEPALIVE_IDLE: int = getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE")


def backend_client() -> ClientSession:
    # aiohttp's defaults (100 connections, 5 minutes in all) would queue and cut streams.
    return ClientSession(
        connector=TCPConnector(limit=0, socket_factory=_socket_with_keepalive),
        timeout=ClientTimeout(total=None, sock_connect=5),
        cookie_jar=DummyCookieJar(),
    )


def _socket_with_keepalive(address: AddrInfoType) -> socket.socket:
    """A container can vanish without closing its connections, and another can take its address before a probe fails.

    The gateway only reads from a stream, so it would then wait forever. The new owner answers a keepalive packet
    with a reset.
    """
    family, kind, protocol, *_ = address
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, _KEEPALIVE_IDLE, _KEEPALIVE_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
    return sock
