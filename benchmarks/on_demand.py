"""What loading on demand costs: python -m benchmarks.on_demand idle|first-token|neighbours MODEL.gguf ...

It reads /proc, and so needs Linux.
"""

import asyncio
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import aiohttp
import cyclopts

from benchmarks.starting import running
from draftmesh.client.measure import Target

PROMPT = "Write a long story about a lighthouse."

app = cyclopts.App(help=__doc__)


@asynccontextmanager
async def server(command: list[str]) -> AsyncIterator[tuple[subprocess.Popen[bytes], aiohttp.ClientSession, str]]:
    with running(command) as (process, url):
        async with aiohttp.ClientSession(raise_for_status=True) as client:
            while True:
                if process.poll() is not None:
                    sys.exit(f"{shlex.join(command)} ended before it was ready.")
                with suppress(aiohttp.ClientError):
                    await client.get(f"{url}/health")
                    break
                await asyncio.sleep(0.1)
            yield process, client, url


@asynccontextmanager
async def up(models: Sequence[Path]) -> AsyncIterator[tuple[int, Target]]:
    """Yields the id of `up`, and a target that asks for the first model."""
    with tempfile.TemporaryDirectory() as data_dir:
        flags = "--data-dir", data_dir, "--idle-unload-s", "3600"
        async with server([sys.executable, "-m", "draftmesh", "up", *map(str, models), *flags]) as (
            process,
            client,
            url,
        ):
            yield process.pid, Target(client, url, True, {"model": str(models[0]), "temperature": 0, "max_tokens": 1})


async def unload(target: Target, model: Path) -> None:
    await target.client.post(f"{target.url}/api/generate", json={"model": str(model), "keep_alive": 0})


def family(pid: int) -> list[int]:
    lists = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(member for children in lists for child in children for member in family(int(child)))]


def command_of(pid: int) -> str:
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[-2]


def megabytes(pid: int, kind: str) -> float:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition(f"\n{kind}:")[2].split()[0]) * 1024 / 1e6


def cpu_s(pids: Sequence[int]) -> float:
    """From the scheduler's nanoseconds. The ticks of /proc/PID/stat are too coarse for a process that sleeps."""
    paths = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


@app.command
async def idle(*models: Path, seconds: float = 10) -> None:
    """Memory and CPU of all processes with no model loaded: at the start, and after each has come and gone."""

    async def report(title: str, pid: int) -> None:
        await asyncio.sleep(1)
        before = {each: cpu_s([each]) for each in family(pid)}
        await asyncio.sleep(seconds)
        rows = {
            "up" if each == pid else command_of(each): (
                megabytes(each, "Rss"),
                megabytes(each, "Pss"),
                (cpu_s([each]) - before[each]) / seconds,
            )
            for each in before
        }
        print(title)
        for name, (rss, pss, cpu) in (rows | {"in all": map(sum, zip(*rows.values(), strict=True))}).items():
            print(f"  {name:14} RSS {rss:4.0f} MB, PSS {pss:4.0f} MB, {cpu:.2%} of a core")

    async with up(models) as (pid, target):
        await report("At the start:", pid)
        for model in models:
            await use(target, model)
            await unload(target, model)
        await report("After every model was loaded, used and unloaded:", pid)


async def use(target: Target, model: Path) -> None:
    """Sends a request for a model that generates or embeds."""
    body = {"model": str(model), "input": PROMPT}
    if not (await target.client.post(f"{target.url}/v1/embeddings", json=body, raise_for_status=False)).ok:
        await target.with_fields(model=str(model)).sample(PROMPT)


@app.command
async def first_token(model: Path, *, peer: str | None = None, rounds: int = 5) -> None:
    """From a request for an unloaded model to its first token. An untimed round brings the file into the page cache.

    Parameters
    ----------
    peer
        The command line of llama-server. It is given --models-dir and --port, and so runs as a router.
    """
    async with AsyncExitStack() as stack:
        _, ours = await stack.enter_async_context(up([model]))
        targets = {"draftmesh": ours}
        if peer:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / model.name).symlink_to(Path.cwd() / model)
            router, client, url = await stack.enter_async_context(
                server([*shlex.split(peer), "--models-dir", str(folder)])
            )
            targets["peer"] = Target(client, url, False, {**ours.fields, "model": model.stem})
        seconds: dict[str, list[float]] = {name: [] for name in targets}
        for _ in range(rounds + 1):
            for name, target in targets.items():
                seconds[name].append((await target.sample(PROMPT)).first_token_s)
                if target is ours:
                    await unload(ours, model)
                else:
                    await client.post(f"{url}/models/unload", json={"model": model.stem})
                    while len(family(router.pid)) > 1:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
    for name, (_, *timed) in seconds.items():
        print(f"{name}: first token after {statistics.median(timed):.2f} s ({min(timed):.2f} to {max(timed):.2f})")


@app.command
async def neighbours(model: Path, *others: Path, rounds: int = 50, tokens: int = 12) -> None:
    """A model's decode speed without drafts beside the others, which are loaded and idle, against its speed alone.

    For "alone" the others' workers are frozen. Unloading them would put seconds between the two samples of a pair, over
    which a machine's speed drifts by more than the effect. The gateway's probes of them go on in both samples.
    """
    async with up([model, *others]) as (pid, target):
        await use(target, model)
        alone = set(family(pid))
        for other in others:
            await use(target, other)
        idlers = list(set(family(pid)) - alone)
        decoding = target.with_fields(max_tokens=tokens, ignore_eos=True, speculation=False)
        before_s, started_s, ratios = cpu_s(idlers), time.perf_counter(), []
        try:
            for turn in range(rounds):
                speeds = {}
                for state in (SIGSTOP, SIGCONT) if turn % 2 else (SIGCONT, SIGSTOP):
                    for idler in idlers:
                        os.kill(idler, state)
                    sample = await decoding.sample(PROMPT)
                    speeds[state] = (sample.tokens - sample.first_chunk_tokens) / sample.decode_s
                ratios.append(speeds[SIGCONT] / speeds[SIGSTOP])
        finally:
            for idler in idlers:
                os.kill(idler, SIGCONT)
        share = (cpu_s(idlers) - before_s) / (time.perf_counter() - started_s)
    low, median, high = statistics.quantiles(ratios)
    print(f"Beside {len(others)} idle models: {median:.3f} times the speed alone (quartiles {low:.3f} and {high:.3f}).")
    print(f"Over the whole run, their workers took {share:.2%} of a core.")


if __name__ == "__main__":
    app()
