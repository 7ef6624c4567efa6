"""A worker's start, idle use and exit: python -m benchmarks.worker_start MODEL.gguf [--peer "llama-server -m MODEL"]

This is the part of loading a model on demand that is the worker's own. The first round is reported apart: it finds the
file in the page cache, but nothing of the model in the data folder.
"""

import asyncio
import shlex
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import cyclopts

from benchmarks.starting import running
from benchmarks.workers import generate, worker_command

PROMPT = [1000, 1001, 1002]
POLL_S = 0.02


async def ask_peer(client: aiohttp.ClientSession, url: str) -> None:
    async with client.post(f"{url}/v1/completions", json={"prompt": PROMPT, "max_tokens": 1}) as response:
        response.raise_for_status()
        await response.read()


def cpu_s(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


async def main(model: Path, *, peer: str | None = None, rounds: int = 5, idle_s: float = 10) -> None:
    """Parameters
    ----------
    peer
        The command line of an OpenAI-compatible server on the same file. It is given --port.
    """
    with model.open("rb") as file:
        while file.read(1 << 24):
            pass
    with tempfile.TemporaryDirectory() as data_dir:
        commands = {"worker": worker_command(model, data_dir)} | ({"peer": shlex.split(peer)} if peer else {})
        starts, exits = ({name: list[float]() for name in commands} for _ in range(2))
        async with aiohttp.ClientSession() as client:
            for number in range(rounds + 1):
                for name, command in commands.items():
                    started_s = time.perf_counter()
                    with running(command) as (server, url):
                        while server.poll() is None:
                            with suppress(aiohttp.ClientError):
                                await (generate(client, url, PROMPT, 1) if name == "worker" else ask_peer(client, url))
                                break
                            await asyncio.sleep(POLL_S)
                        else:
                            raise SystemExit(f"{shlex.join(command)} ended before it answered.")
                        starts[name].append(time.perf_counter() - started_s)
                        if name == "worker" and number == rounds and idle_s:
                            await asyncio.sleep(1)
                            before_s = cpu_s(server.pid)
                            await asyncio.sleep(idle_s)
                            print(f"The idle worker takes {(cpu_s(server.pid) - before_s) / idle_s:.2%} of a core.")
                        started_s = time.perf_counter()
                    exits[name].append(time.perf_counter() - started_s)
    for name, (first, *later) in starts.items():
        print(
            f"{name}: first token after {statistics.median(later):.2f} s ({min(later):.2f} to {max(later):.2f}; "
            f"{first:.2f} in the first round), exit after {statistics.median(exits[name]):.2f} s"
        )


if __name__ == "__main__":
    cyclopts.run(main)
