"""Clients for the fault drills: one that follows a stream, and one that can stop half-way."""

import asyncio
import json
import socket
from collections import defaultdict
from contextlib import asynccontextmanager

import aiohttp
import pytest

LONG = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "speculation": False}


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=1 << 20) as session:
        yield session


class Streamed:
    """A completion, of which each choice has begun."""

    def __init__(self, response):
        self._response = response
        self.events = []

    @classmethod
    async def open(cls, http, gateway, body, **options):
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        stream = cls(await http.post(f"{gateway.url}/v1/completions", json=body, **options))
        assert stream._response.ok, await stream._response.text()
        while len(stream.choices()) < body.get("n", 1):
            assert await stream._next()
        return stream

    async def _next(self):
        data = (await self._response.content.readuntil(b"\n\n")).removeprefix(b"data: ").strip()
        if data != b"[DONE]":
            self.events.append(json.loads(data))
        return data != b"[DONE]"

    async def finish(self):
        while await self._next():
            pass
        return self

    def choices(self):
        """What each choice said, however it was cut into chunks."""
        joined = defaultdict(lambda: defaultdict(list))
        for choice in (choice for event in self.events for choice in event.get("choices", [])):
            own = joined[choice["index"]]
            own["text"] += choice["text"]
            own["finish_reason"] += filter(None, [choice["finish_reason"]])
            for name, values in (choice["logprobs"] or {}).items():
                own[name] += values
        return joined

    def completion_tokens(self):
        assert "error" not in self.events[-1], self.events[-1]
        return self.events[-1]["usage"]["completion_tokens"]


@asynccontextmanager
async def raw_request(port, line, body, *, withhold=0, content_type="application/json", headers=None):
    """Sends all but the last `withhold` bytes, and reads next to nothing until asked. Leaving drops the connection."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", port))
    reader, writer = await asyncio.open_connection(sock=sock, limit=1024)
    headers = {"Host": "localhost", "Content-Type": content_type, "Content-Length": len(body)} | (headers or {})
    head = "\r\n".join([f"{line} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "\r\n"])
    writer.write(head.encode() + body[: len(body) - withhold])

    async def status(*, complete=True):
        if complete:
            writer.write(body[len(body) - withhold :])
        return int((await reader.readline()).split()[1])

    try:
        yield status
    finally:
        writer.transport.abort()
