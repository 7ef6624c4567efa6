"""What one client's request costs the others: python -m benchmarks.fairness

The worker has one thread. Each time is compared with that of the same request alone, in the same run.

On two shared virtual cores of an AMD EPYC (Zen 3, AVX2), with SmolLM2-135M-Instruct:

- While a prompt of 7,000 tokens is read, a running stream's gaps are 6.9 times its usual 14 ms in the median, and 9.0
  at most. The long prompt takes 56 s, against 48 s alone.
- A one-token request, which takes 0.02 s alone, takes 0.41 s beside that prompt and 0.74 s beside a request with
  `n=128`.
- A request with a schema of 207 KB takes 0.48 s, with `n=1` and with `n=64`.
"""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from itertools import pairwise

import cyclopts
from aiohttp import ClientSession, ClientTimeout

from benchmarks.mesh import SMOLLM, running_mesh

STREAM = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "temperature": 0, "speculation": False}
SHORT = {"prompt": "Hello", "max_tokens": 1}


async def seconds(client: ClientSession, body: dict[str, object], status: int = 200) -> float:
    started_s = time.perf_counter()
    async with client.post("/v1/completions", json=body) as response:
        assert response.status == status, await response.text()
        await response.read()
    return time.perf_counter() - started_s


@asynccontextmanager
async def beside(work: Awaitable[object]) -> AsyncIterator[None]:
    task = asyncio.ensure_future(work)
    await asyncio.sleep(3)
    yield
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def long_prompt(client: ClientSession, tokens: int) -> None:
    def prompt() -> dict[str, object]:
        return {"prompt": random.choices(range(100, 1000), k=tokens), "max_tokens": 1}

    times_s: list[float] = []

    async def stream() -> None:
        async with client.post("/v1/completions", json=STREAM | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    times_s.append(time.perf_counter())

    alone_s = await seconds(client, prompt())
    async with beside(stream()):
        before = len(times_s)
        beside_s = await seconds(client, prompt())
        gaps = [later - earlier for earlier, later in pairwise(times_s)]
    usual_s, during = statistics.median(gaps[: before - 1]), sorted(gaps[before:])
    ratios = ", ".join(f"{during[int(share * (len(during) - 1))] / usual_s:.1f}" for share in (0.5, 0.99, 1))
    print(f"A stream's gaps against its usual {1000 * usual_s:.0f} ms: {ratios} (median, p99, most)")
    print(f"The long prompt: {beside_s:.1f} s beside the stream, {alone_s:.1f} s alone")
    async with beside(seconds(client, prompt())):
        print(f"One token beside the long prompt: {await seconds(client, SHORT):.2f} s")


def with_schema(properties: int, **fields: object) -> dict[str, object]:
    names = {f"field_{random.getrandbits(40)}": {"type": "string", "maxLength": 20} for _ in range(properties)}
    form = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "object", "properties": names, "required": list(names)}},
    }
    return SHORT | {"response_format": form} | fields


async def main(*, model: str = SMOLLM, tokens: int = 7000) -> None:
    with running_mesh(model, "--threads", "1") as mesh:
        async with ClientSession(mesh.url, timeout=ClientTimeout(total=None)) as client:
            await seconds(client, with_schema(1))
            print(f"One token alone: {await seconds(client, SHORT):.2f} s")
            await long_prompt(client, tokens)
            async with beside(seconds(client, STREAM | {"n": 128, "max_tokens": 400})):
                print(f"One token beside n=128: {await seconds(client, SHORT):.2f} s")
            print(f"A schema of 207 KB: {await seconds(client, with_schema(2500)):.2f} s")
            large = asyncio.create_task(seconds(client, with_schema(2500, n=64)))
            await asyncio.sleep(1)
            small_s = await seconds(client, with_schema(1))
            print(f"A small schema beside it with n=64: {small_s:.2f} s, and that {await large:.2f} s")
            logprobs = STREAM | {"n": 64, "logprobs": 20, "max_tokens": 1500}
            print(f"Too many logprobs are refused in {await seconds(client, logprobs, 400):.3f} s")


if __name__ == "__main__":
    cyclopts.run(main)
