"""The address at which other services reach this one."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

_EVERY_ADDRESS = ("", "0.0.0.0", "::")


def own_url(host: str, port: int) -> str:
    """Returns the URL of a socket that is bound to `host`. If that is every address, the host's name chooses one."""
    if host in _EVERY_ADDRESS:
        host = socket.gethostbyname(socket.gethostname())
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def current_url(bound_host: str, url: str) -> str:
    """Returns `url`, unless the host has lost that address and has another. It may block, to resolve the host's name.

    A container that rejoins its network can get another address, on which a socket for every address still listens.
    """
    if is_lost(bound_host, url):
        with suppress(OSError):  # While a container has no network, its name does not resolve.
            return own_url(bound_host, urlsplit(url).port or 0)
    return url


def is_lost(bound_host: str, url: str) -> bool:
    """Whether a socket for every address can no longer be reached at `url`. It does not block."""
    return bound_host in _EVERY_ADDRESS and not _is_own(urlsplit(url).hostname or "")


def _is_own(ipv4_address: str) -> bool:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((ipv4_address, 0))
        return True
    return False
