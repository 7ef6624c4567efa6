"""Timing streamed completions of any OpenAI-compatible server."""

import asyncio
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from aiohttp import ClientSession

from draftmesh.client.http import client_of, request
from draftmesh.client.models import choose_generating, fetch_cards
from draftmesh.errors import DraftmeshError

_WARM_UP_PROMPT = "Count from one to twenty."
_ROUND_PER_CLIENT = 8


@dataclass(frozen=True)
class Sample:
    """One answer. Token counts come from the server's `usage`, never from counting chunks."""

    text: str
    tokens: int
    first_chunk_tokens: int
    first_token_s: float
    decode_s: float
    """The time from the first chunk to the last."""
    steps: int | None
    """The number of forward passes, if the server reports it."""


@dataclass(frozen=True)
class Summary:
    requests: int
    output_tokens: int
    decode_tokens_per_s: float | None
    """The speed that one client sees after its first token."""
    total_tokens_per_s: float
    """The throughput of all clients together, including the time of prefill."""
    first_token_median_ms: float
    first_token_max_ms: float
    tokens_per_step: float | None


@dataclass
class Run:
    samples: list[Sample] = field(default_factory=list)
    """The answers, in the order of their prompts."""
    wall_s: float = 0.0

    def summary(self) -> Summary:
        samples = self.samples
        tokens = sum(sample.tokens for sample in samples)
        decoded = sum(sample.tokens - sample.first_chunk_tokens for sample in samples)
        decode_s = sum(sample.decode_s for sample in samples)
        steps = [sample.steps for sample in samples if sample.steps]
        return Summary(
            requests=len(samples),
            output_tokens=tokens,
            decode_tokens_per_s=decoded / decode_s if decoded and decode_s else None,
            total_tokens_per_s=tokens / self.wall_s,
            first_token_median_ms=1000 * statistics.median(sample.first_token_s for sample in samples),
            first_token_max_ms=1000 * max(sample.first_token_s for sample in samples),
            tokens_per_step=tokens / sum(steps) if len(steps) == len(samples) else None,
        )

    def equal_outputs(self, other: "Run") -> int:
        return sum((a.text, a.tokens) == (b.text, b.tokens) for a, b in zip(self.samples, other.samples, strict=True))


@dataclass(frozen=True)
class Target:
    """A server, and the fields that every request to it carries."""

    client: ClientSession
    url: str
    is_draftmesh: bool
    fields: Mapping[str, object]
    chat: bool = True
    """Whether a prompt is sent as a user's message or as raw text."""

    def with_fields(self, **fields: object) -> "Target":
        return replace(self, fields={**self.fields, **fields})

    async def sample(self, prompt: str) -> Sample:
        options = {"include_usage": True} | ({"continuous_usage_stats": True} if self.is_draftmesh else {})
        body = {**self.fields, "stream": True, "stream_options": options}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        url = f"{self.url}/v1/{'chat/' if self.chat else ''}completions"
        sent_s = time.perf_counter()
        async with request(self.client, "POST", url, json=body) as response:
            # Events are timed here and parsed later, so that parsing does not slow a server on the same machine.
            events = [(time.perf_counter() - sent_s, line) async for line in response.content if line[:5] == b"data:"]
            return _read_sample(events)


@asynccontextmanager
async def connect(
    url: str, *, model: str | None = None, api_key: str | None = None, chat: bool = True, **fields: object
) -> AsyncIterator[Target]:
    """Yields a `Target` for the server at `url`, which may end in /v1. `model` defaults to its only one."""
    async with client_of(url, api_key) as (client, url):
        cards = await fetch_cards(client, url)
        name = choose_generating(cards, model, url)
        yield Target(client, url, cards[0].is_draftmesh, {"model": name, **fields}, chat)


def speculation_variants(target: Target) -> dict[str, Target]:
    """Returns the target with speculation off and on. Each has its own salt, so they share no cache or history."""
    return {
        name: target.with_fields(speculation=name == "on", cache_salt=secrets.token_hex(8)) for name in ("off", "on")
    }


async def measure(
    targets: Mapping[str, Target], prompts: Sequence[str], concurrency: int = 1, *, fresh: bool = True
) -> dict[str, Run]:
    """Sends every prompt to every target. Targets take turns, so a change in the machine's speed hits all alike.

    With `fresh`, each server is first warmed up.
    """
    for target in targets.values() if fresh else ():
        await target.sample(_WARM_UP_PROMPT)
    runs = {name: Run() for name in targets}
    order = list(targets)
    round_size = len(prompts) if len(targets) == 1 else 1 if concurrency == 1 else _ROUND_PER_CLIENT * concurrency
    for start in range(0, len(prompts), round_size):
        for name in order:
            started_s = time.perf_counter()
            runs[name].samples += await _sample_all(targets[name], prompts[start : start + round_size], concurrency)
            runs[name].wall_s += time.perf_counter() - started_s
        order.reverse()
    return runs


async def _sample_all(target: Target, prompts: Sequence[str], concurrency: int) -> list[Sample]:
    slots = asyncio.Semaphore(concurrency)

    async def sample(prompt: str) -> Sample:
        async with slots:
            return await target.sample(prompt)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(sample(prompt)) for prompt in prompts]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _read_sample(events: Sequence[tuple[float, bytes]]) -> Sample:
    text, tokens, first_chunk_tokens, steps = "", 0, 1, None
    times_s: list[float] = []
    for time_s, line in events:
        if (data := line[5:].strip()) == b"[DONE]":
            break
        chunk = msgspec.json.decode(data, type=dict[str, Any])
        if error := chunk.get("error"):
            raise DraftmeshError(error.get("message", "the stream broke") if isinstance(error, dict) else error)
        tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        steps = (chunk.get("metrics") or {}).get("num_steps", steps)
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            piece = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
            # Some servers open with a chunk that holds the role and no token.
            if piece or tokens or choice.get("finish_reason"):
                if not times_s:
                    first_chunk_tokens = tokens or 1
                times_s.append(time_s)
                text += piece
    if not tokens or not times_s:
        raise DraftmeshError("the stream ended without an answer and its `usage`, so tokens cannot be counted")
    return Sample(text, tokens, first_chunk_tokens, times_s[0], times_s[-1] - times_s[0], steps)
