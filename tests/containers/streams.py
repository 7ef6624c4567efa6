"""Eight clients that stream answers without a pause, and hold each against the text from before any fault."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import aiohttp

from tests.harness.calls import events
from tests.harness.processes import until

CLIENTS, TOKENS = 8, 64
_TOPICS = ("a lighthouse", "two rivers", "an old map", "a night train", "bees", "a clock", "the first snow", "a bridge")


async def streamed_text(gateway, client):
    """Each request has its own scope, or a worker would draft the answer from an earlier one and end at once."""
    prompt = f"Write a long story about {_TOPICS[client]}."
    body = {"messages": [{"role": "user", "content": prompt}], "seed": client, "temperature": client % 2}
    body |= {"max_tokens": TOKENS, "ignore_eos": True, "stream": True, "cache_salt": secrets.token_hex(8)}
    timeout = aiohttp.ClientTimeout(total=120)
    async with aiohttp.request("POST", f"{gateway.url}/v1/chat/completions", json=body, timeout=timeout) as response:
        chunks = [chunk async for chunk in events(response)]
    assert "error" not in chunks[-1], chunks[-1]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


async def texts_of(gateway):
    return await asyncio.gather(*(streamed_text(gateway, client) for client in range(CLIENTS)))


class Streams:
    def __init__(self, gateway, expected):
        self._gateway, self._expected = gateway, expected
        self._answers = [0] * CLIENTS
        self._is_ending = False

    @asynccontextmanager
    async def running(self):
        """Fails as soon as a request fails or has another text. The last requests run to their end."""
        async with asyncio.TaskGroup() as group:
            for client in range(CLIENTS):
                group.create_task(self._repeat(client))
            yield self
            self._is_ending = True

    async def next_answers(self):
        """Waits until each client has ended the request that it has now."""
        before = list(self._answers)
        await until(lambda: all(map(int.__gt__, self._answers, before)), "an answer for every client", 150)

    async def _repeat(self, client):
        while not self._is_ending:
            assert await streamed_text(self._gateway, client) == self._expected[client]
            self._answers[client] += 1
