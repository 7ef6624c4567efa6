"""What --cache-dir costs, and gains after a restart: python -m benchmarks.disk_cache MODEL.gguf

Cost: a worker with the disk cache and one without take turns, because a machine's speed drifts by more than the
difference. They read the prompt in growing slices, and then decode short answers without speculation. A slice is timed
to its token, and also until its last page is on disk, which counts if the next request follows without a pause.

Gain: a new worker computes the prompt, and in each round two new ones find it on disk. One is asked as soon as it is
ready, and one after it has idled. The files are never in the system's page cache: they are written and read past it,
and dropped from it for good measure.
"""

import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import cyclopts
import msgspec

from benchmarks.starting import running
from benchmarks.workers import HEADERS, until_ready, worker_command
from draftmesh.shared.prefix_folder import PrefixFolder
from draftmesh.shared.wire import Failure, GenerateRequest, Logprobs, Step, read_frames

IDLE_S = 3.0
SLICES, ANSWERS, ANSWER_TOKENS = 10, 10, 20


@dataclass
class Answer:
    first_token_s: float
    decode_s: float
    cached_tokens: int
    logprobs: list[Logprobs]


async def ask(client: aiohttp.ClientSession, url: str, prompt: list[int], tokens: int, seed: int = 0) -> Answer:
    request = GenerateRequest(
        prompt_ids=prompt, max_tokens=tokens, seed=seed, ignore_eos=True, speculation=False, logprobs=5, may_learn=True
    )
    asked_s, body, steps, times = time.perf_counter(), msgspec.msgpack.encode(request), list[Step](), []
    async with client.post(f"{url}/generate", data=body, headers=HEADERS, raise_for_status=True) as response:
        async for frame in read_frames(response.content):
            if isinstance(frame, Failure):
                sys.exit(frame.message)
            steps.append(frame)
            times.append(time.perf_counter())
    logprobs = [each for step in steps for each in step.logprobs]
    return Answer(times[0] - asked_s, times[-1] - times[0], steps[0].cached_tokens, logprobs)


async def until_written(client: aiohttp.ClientSession, url: str) -> None:
    while True:
        async with client.get(f"{url}/metrics", raise_for_status=True) as response:
            if "disk_cache_pending_writes 0.0" in await response.text():
                return
        await asyncio.sleep(0.005)


async def measure_cost(client: aiohttp.ClientSession, commands: dict[str, list[str]], prompt: list[int]) -> None:
    prefill, written, decode = ({name: list[float]() for name in commands} for _ in range(3))
    with ExitStack() as stack:
        urls = {}
        for name, command in commands.items():
            server, urls[name] = stack.enter_context(running(command))
            await until_ready(client, server, urls[name])
        await asyncio.sleep(IDLE_S)
        for number in range(1, SLICES + ANSWERS + 1):
            for name in sorted(urls, reverse=number % 2 == 0):
                started_s = time.perf_counter()
                if number <= SLICES:
                    await ask(client, urls[name], prompt[: len(prompt) * number // SLICES], 1)
                    prefill[name].append(time.perf_counter() - started_s)
                    await until_written(client, urls[name])
                    written[name].append(time.perf_counter() - started_s)
                else:
                    decode[name].append((await ask(client, urls[name], prompt, ANSWER_TOKENS, number)).decode_s)
    for title, seconds in ("Prefill", prefill), ("Prefill and write", written), ("Decode", decode):
        off, on = sum(seconds["off"]), sum(seconds["on"])
        turns = spread([off / on for off, on in zip(seconds["off"], seconds["on"], strict=True)], 3)
        print(f"{title} speed, on against off: {off / on:.3f} ({on:.2f} s against {off:.2f} s); by turn {turns}")


async def ask_new_worker(client: aiohttp.ClientSession, command: list[str], prompt: list[int], idle_s: float) -> Answer:
    with running(command) as (server, url):
        await until_ready(client, server, url)
        await asyncio.sleep(idle_s)
        return await ask(client, url, prompt, 8)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


async def main(model: Path, *, prompt_tokens: int = 4000, rounds: int = 3, folder: Path | None = None) -> None:
    """Parameters
    ----------
    rounds
        How often the gain is measured; 0 measures only the cost.
    folder
        A place on the disk to measure; the system's temporary folder by default.
    """
    prompt = random.Random(0).choices(range(100, 20_000), k=prompt_tokens)
    with tempfile.TemporaryDirectory(dir=folder) as data_dir:
        cache = PrefixFolder(data_dir)
        commands = {
            "off": worker_command(model, data_dir),
            "on": worker_command(model, data_dir, "--cache-dir", data_dir),
        }
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as client:
            await measure_cost(client, commands, prompt)
            if not rounds:
                return
            computed = await ask_new_worker(client, commands["off"], prompt, 0)
            print(f"First token, computed: {computed.first_token_s:.2f} s. On disk: {cache.size_bytes() / 1e6:.0f} MB.")
            for idle_s in 0, IDLE_S:
                seconds = []
                for _ in range(rounds):
                    drop_from_page_cache(cache.root)
                    await asyncio.sleep(IDLE_S)  # The last worker's memory would otherwise be quicker to get.
                    restored = await ask_new_worker(client, commands["on"], prompt, idle_s)
                    if restored.logprobs != computed.logprobs:
                        sys.exit("The logprobs differ.")
                    seconds.append(restored.first_token_s)
                print(
                    f"Restarted, asked after {idle_s:g} s: first token after {spread(seconds, 2)} s, "
                    f"{spread([computed.first_token_s / each for each in seconds], 1)} times sooner, "
                    f"with {restored.cached_tokens} tokens cached and equal logprobs"
                )


if __name__ == "__main__":
    cyclopts.run(main)
