"""A TCP relay that stops at given bytes, so that a fault can strike at an exact step of a real process."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, suppress
from socketserver import ThreadingTCPServer


class Tripwire(ThreadingTCPServer):
    """Relays its own `port` to another on loopback. It has threads, so it outlasts any one test's event loop."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.target_port = self.server_address[1], target_port
        self._marker = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @asynccontextmanager
    async def holding(self, marker, action, *, skip=0, deliver=True):
        """Starts `action` and gives its task once a client has sent `marker`, after `skip` times that pass.

        What holds the marker is kept back until the block ends; then it is delivered, or its connection is cut.
        """
        self._reached, self._released = threading.Event(), threading.Event()
        self._skip, self._deliver, self._marker = skip, deliver, marker
        task = asyncio.ensure_future(action)
        try:
            assert await asyncio.to_thread(self._reached.wait, 60), f"Nobody sent {marker}; the action is {task}."
            yield task
        finally:
            self._marker = None
            self._released.set()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            threading.Thread(target=_copy, args=[server, client, lambda _: True], daemon=True).start()
            _copy(client, server, self._may_pass)

    def _may_pass(self, data):
        if (marker := self._marker) is None or marker not in data:
            return True
        self._skip -= 1
        if self._skip >= 0:
            return True
        self._marker = None
        self._reached.set()
        self._released.wait()
        return self._deliver


def _copy(source, sink, may_pass):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(1 << 20)) and may_pass(data):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
