"""Keeping a child's port while the child starts or restarts."""

import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def reserved(addresses: Iterable[tuple[str, int]]) -> Iterator[None]:
    """Keeps the kernel from giving these ports to an outgoing connection, or to a server that asks for any port.

    Linux lets a server listen on a port that a socket has only bound, if both set SO_REUSEADDR. Other systems do not,
    so nothing is reserved there.
    """
    with ExitStack() as sockets:
        for host, port in addresses if sys.platform == "linux" else ():
            holder = sockets.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with suppress(OSError):  # The child reports a port that has been taken already.
                holder.bind((host, port))
        yield
