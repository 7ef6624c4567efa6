"""Telling systemd how a unit of Type=notify is doing, as sd_notify(3) describes."""

import os
import socket
from contextlib import suppress


def notify(**state: object) -> None:
    """Does nothing outside such a unit. It never blocks or fails, since serving does not depend on it."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    message = "".join(f"{name}={value}\n" for name, value in state.items())
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        # A leading @ stands for the NUL of an abstract socket's name.
        sender.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
