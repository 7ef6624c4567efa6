"""What --cache-dir gains after a restart, and costs before: python -m benchmarks.disk_cache MODEL.gguf

Each round has four workers in turn: one without the disk cache, one that fills it, and two that find it filled. The
first two swap places every round. Each is asked as soon as it is ready, but for the last, which first idles for 3 s.
All decode without speculation.

The files are never in the system's page cache: they are written and read past it, and dropped from it for good measure.
"""

import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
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


@dataclass
class Run:
    start_s: float
    first_token_s: float
    decode_s: float
    cached_tokens: int
    logprobs: list[Logprobs]


async def run(command: list[str], request: GenerateRequest, idle_s: float) -> Run:
    started_s, steps, times = time.perf_counter(), list[Step](), []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as client:
        with running(command) as (server, url):
            await until_ready(client, server, url)
            await asyncio.sleep(idle_s)
            asked_s, body = time.perf_counter(), msgspec.msgpack.encode(request)
            async with client.post(f"{url}/generate", data=body, headers=HEADERS, raise_for_status=True) as response:
                async for frame in read_frames(response.content):
                    if isinstance(frame, Failure):
                        sys.exit(frame.message)
                    steps.append(frame)
                    times.append(time.perf_counter())
    logprobs = [each for step in steps for each in step.logprobs]
    return Run(asked_s - idle_s - started_s, times[0] - asked_s, times[-1] - times[0], steps[0].cached_tokens, logprobs)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


async def main(
    model: Path, *, prompt_tokens: int = 4000, tokens: int = 64, rounds: int = 3, folder: Path | None = None
) -> None:
    """Parameters
    ----------
    folder
        A place on the disk to measure; the system's temporary folder by default.
    """
    prompt = random.Random(0).choices(range(100, 20_000), k=prompt_tokens)
    request = GenerateRequest(
        prompt_ids=prompt, max_tokens=tokens, ignore_eos=True, speculation=False, logprobs=5, may_learn=True
    )
    runs: dict[str, list[Run]] = {"off": [], "on": [], "restarted": [], "idled": []}
    with tempfile.TemporaryDirectory(dir=folder) as data_dir:
        cache = PrefixFolder(data_dir)
        for number in range(rounds):
            cache.erase()
            for name in ("on", "restarted", "idled", "off") if number % 2 else ("off", "on", "restarted", "idled"):
                drop_from_page_cache(cache.root)
                flags = () if name == "off" else ("--cache-dir", data_dir)
                runs[name].append(
                    last := await run(worker_command(model, data_dir, *flags), request, IDLE_S * (name == "idled"))
                )
                print(
                    f"{name:9}  start {last.start_s:5.2f} s, first token {last.first_token_s:6.2f} s, "
                    f"decode {last.decode_s:5.2f} s, {last.cached_tokens} tokens cached",
                    flush=True,
                )
                if last.logprobs != next(own[0] for own in runs.values() if own).logprobs:
                    sys.exit("The logprobs differ.")
        print(f"The cache has {cache.size_bytes() / 1e6:.0f} MB. All logprobs are equal.")
    for title, name, seconds, digits in (
        ("First token after a restart, times sooner", "restarted", lambda each: each.first_token_s, 1),
        ("The same with the worker's start", "restarted", lambda each: each.start_s + each.first_token_s, 1),
        ("First token of a restarted worker that has idled", "idled", lambda each: each.first_token_s, 1),
        ("Prefill speed, on against off", "on", lambda each: each.first_token_s, 3),
        ("Decode speed, on against off", "on", lambda each: each.decode_s, 3),
    ):
        ratios = [seconds(off) / seconds(other) for off, other in zip(runs["off"], runs[name], strict=True)]
        print(f"{title}: {spread(ratios, digits)}")


if __name__ == "__main__":
    cyclopts.run(main)
