"""The images' sizes, and the time from `docker compose up` to the first token: python -m benchmarks.compose

It needs what `make test-containers` needs, and has the same stand-ins for the base images. The first build does
without the builder's cache. A cold start has the image but no volumes, and so downloads the model. A warm one
follows `docker compose down`.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import cyclopts

from tests.containers.engine import NAME, STAND_IN, build, build_stand_ins, size_mb
from tests.containers.project import Project


async def first_token_s(project: Project) -> float:
    started_s = time.perf_counter()
    starting = asyncio.create_task(project.compose("up", "--detach"))
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    while True:
        try:
            url = f"{project.gateway.url}/v1/chat/completions"
            async with aiohttp.request("POST", url, json=body, raise_for_status=True):
                break
        except aiohttp.ClientError:
            if starting.done():
                starting.result()
            await asyncio.sleep(0.1)
    seconds = time.perf_counter() - started_s
    await starting
    return seconds


async def timed_build_s(project: Project, *flags: str) -> float:
    started_s = time.perf_counter()
    await project.compose("build", *flags)
    return time.perf_counter() - started_s


async def main(*, rounds: int = 3, torch: bool = False) -> None:
    """Parameters
    ----------
    torch
        Also build the images with torch.
    """
    build_stand_ins()
    with tempfile.TemporaryDirectory() as folder:
        async with Project(Path(folder)) as project:
            print(f"Build: {await timed_build_s(project, '--no-cache'):.0f} s")
            with (project.folder / "services/gateway/app.py").open("a") as file:
                file.write("# Changed.\n")
            print(f"Build after a change to a Python file: {await timed_build_s(project):.0f} s")
            seconds: dict[str, list[float]] = {"cold": [], "warm": []}
            for _ in range(rounds):
                for kind, flags in ("cold", ()), ("warm", ("--volumes",)):
                    seconds[kind].append(await first_token_s(project))
                    await project.compose("down", *flags)
            for kind, each in seconds.items():
                print(f"First token, {kind}: {statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})")
            base_mb = size_mb(f"{STAND_IN}:python")
            for target in ("service", "worker", "worker-cuda") if torch else ("service",):
                build(project.folder, target, f"{NAME}:{target}")
                print(f"Image {target}: {size_mb(f'{NAME}:{target}'):,.0f} MB, of which {base_mb:.0f} are the base's")


if __name__ == "__main__":
    cyclopts.run(main)
