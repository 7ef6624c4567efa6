"""Server-sent events."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import msgspec
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.shared.tasks import repeating

KEEP_ALIVE_S = 15.0
"""The interval of keep-alives.

A stream is never silent for twice as long, so a proxy does not cut one that is queued or prefilling.
"""
_EVENT_STREAM = "text/event-stream; charset=utf-8"
_RESPONSE = web.RequestKey("stream", web.StreamResponse)
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
# JSON allows these line separators unescaped, but clients that use str.splitlines would cut an event at them.
_UNICODE_LINE_ENDS = "\x85\u2028\u2029"


def json_line(body: object) -> bytes:
    """Returns JSON that no client takes for several lines. It has no line end."""
    data = msgspec.json.encode(body)
    if not data.isascii():
        for char in _UNICODE_LINE_ENDS:
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return data


def event(body: object, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: %b\n\n" % json_line(body)


def _comment() -> bytes:
    return b": keep-alive\n\n"


@dataclass(frozen=True, kw_only=True)
class StreamFormat:
    """What a dialect's stream may hold before its answer has begun."""

    error: Callable[[DraftmeshError], bytes]
    ping: Callable[[], bytes] = _comment
    content_type: str = _EVENT_STREAM


class EventStream:
    """Holds back its headers and events until `open`, so that an error before then keeps its HTTP status.

    If the request's stream was opened while its model loaded, this continues it.
    """

    def __init__(self, request: web.Request, content_type: str = _EVENT_STREAM) -> None:
        if _RESPONSE not in request:
            request[_RESPONSE] = web.StreamResponse(headers={"Content-Type": content_type} | _HEADERS)
        self.response: web.StreamResponse = request[_RESPONSE]
        self._request = request
        self._held: list[bytes] | None = None if self.response.prepared else []
        self._is_silent = False

    async def open(self) -> None:
        await self.response.prepare(self._request)
        held, self._held = self._held, None
        if held:
            await self.response.write(b"".join(held))

    async def send(self, data: bytes) -> None:
        if self._held is None:
            self._is_silent = False
            await self.response.write(data)
        else:
            self._held.append(data)

    @asynccontextmanager
    async def kept_alive(self, ping: Callable[[], bytes] = _comment) -> AsyncIterator[None]:
        """A keep-alive also opens the stream, because an external backend admits only with its first token."""

        async def keep_alive() -> None:
            if self._is_silent:
                with suppress(ConnectionError):  # The handler is about to be cancelled.
                    await self.open()
                    await self.response.write(ping())
            self._is_silent = True

        async with repeating("keeping a stream alive", keep_alive, KEEP_ALIVE_S):
            yield
