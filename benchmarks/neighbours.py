"""Two busy workers on the same cores: python -m benchmarks.neighbours MODEL OTHER_MODEL

Each decodes without drafts, first alone and then beside the other, and its share is its speed then over its speed
alone. Shares that add up to 1 are as good as one worker after the other. Workers divide the cores only if they have the
same data folder, so a second pair, with a folder each, shows what happens when both keep all their threads.
"""

import asyncio
import shlex
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import cyclopts

from benchmarks.starting import running
from benchmarks.workers import generate, until_ready, worker_command

STEPS = "draftmesh_worker_steps_total"


async def steps(client: aiohttp.ClientSession, url: str) -> float:
    async with client.get(f"{url}/metrics") as response:
        [line] = (each for each in (await response.text()).splitlines() if each.startswith(STEPS))
    return float(line.split()[-1])


async def speeds(client: aiohttp.ClientSession, urls: list[str], seconds: float) -> list[float]:
    """Returns the tokens a second of each worker, while all of them decode."""
    streams = [asyncio.create_task(generate(client, url, [1000], 4000, speculation=False)) for url in urls]
    await asyncio.sleep(0.2)
    before, started_s = [await steps(client, url) for url in urls], time.perf_counter()
    await asyncio.sleep(seconds)
    after, elapsed_s = [await steps(client, url) for url in urls], time.perf_counter() - started_s
    for stream in streams:
        stream.cancel()
    await asyncio.gather(*streams, return_exceptions=True)
    return [(last - first) / elapsed_s for first, last in zip(before, after, strict=True)]


async def main(model: Path, other_model: Path, *, other_flags: str = "", seconds: float = 3, rounds: int = 3) -> None:
    """Parameters
    ----------
    other_flags
        Flags of the other model's worker, as in --other-flags="--implementation generic".
    """
    flags = shlex.split(other_flags)
    with ExitStack() as stack:
        shared, own = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        urls = []
        async with aiohttp.ClientSession() as client:
            for arguments in (model, shared), (other_model, shared, *flags), (other_model, own, *flags):
                server, url = stack.enter_context(running(worker_command(*arguments)))
                await until_ready(client, server, url)
                urls.append(url)
            first, second, stranger = urls
            shares: dict[str, list[list[float]]] = {"cores divided": [], "all threads each": []}
            for _ in range(rounds):
                alone = [(await speeds(client, [url], seconds))[0] for url in (first, second)]
                print(f"alone: {alone[0]:.1f} and {alone[1]:.1f} tokens/s")
                for name, neighbour in zip(shares, (second, stranger), strict=True):
                    together = await speeds(client, [first, neighbour], seconds)
                    shares[name].append([speed / most for speed, most in zip(together, alone, strict=True)])
    for name, measured in shares.items():
        one, other = map(statistics.median, zip(*measured, strict=True))
        print(f"{name}: shares of {one:.2f} and {other:.2f}, together {one + other:.2f}")


if __name__ == "__main__":
    cyclopts.run(main)
