"""A worker's planned memory against its real peak: python -m benchmarks.footprint MODEL [--flags="--quantize q4_0"]

The worker gets a small cache, and requests that fill it, run a full batch and compile a grammar. The drafter's history
is made small too, since filling it would take hours of traffic; its nodes have a known size.
"""

import asyncio
import random
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import aiohttp
import cyclopts
import msgspec
from cyclopts import Parameter

from benchmarks.starting import running
from benchmarks.workers import HEADERS, generate, until_ready, worker_command
from draftmesh.services.worker.footprint import footprint_of
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.memory import memory_budget
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import EmbedRequest, GenerateRequest, Grammar

SMALL = "--kv-cache-gb 0.05 --history-nodes 10000 --max-running 4"
DEFAULTS = EngineSettings()


def parse(flags: list[str]) -> EngineSettings:
    def settings_of(*, settings: Annotated[EngineSettings, Parameter(name="*")] = DEFAULTS) -> None: ...

    settings: EngineSettings = cyclopts.App(default_command=settings_of).parse_args(flags)[1].kwargs["settings"]
    return settings


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


async def post(client: aiohttp.ClientSession, url: str, request: msgspec.Struct) -> None:
    async with client.post(url, data=msgspec.msgpack.encode(request), headers=HEADERS, raise_for_status=True) as reply:
        await reply.read()


async def main(model: Path, *, flags: str = "") -> None:
    arguments = shlex.split(f"{SMALL} {flags}")
    files, settings, rng = open_model(str(model)), parse(arguments), random.Random(0)
    draft = open_model(settings.draft_model, allow_head=True) if settings.draft_model else None
    plan = footprint_of(files, settings, draft).plan(memory_budget())
    context = plan.context or 0

    def tokens(count: int) -> list[int]:
        return [rng.randrange(10, 250) for _ in range(count)]

    with tempfile.TemporaryDirectory() as folder, running(worker_command(model, folder, *arguments)) as (server, url):
        async with aiohttp.ClientSession() as client:
            await until_ready(client, server, url)
            loaded = peak_bytes(server.pid)
            if files.task != "generate":
                await post(client, f"{url}/embed", EmbedRequest(inputs=[tokens(context) for _ in range(16)]))
            else:
                await generate(client, url, tokens(context - 8), 8)
                grammar = Grammar(source="start: /[a-z ]+/", param="grammar")
                await post(client, f"{url}/generate", GenerateRequest(prompt_ids=[10], max_tokens=4, grammar=grammar))
                await asyncio.gather(*(generate(client, url, tokens(8), 16) for _ in range(4)))
            peak = peak_bytes(server.pid)
    print(
        f"{model.name} {flags}: planned {plan.total_bytes >> 20} MiB, peak {peak >> 20} MiB "
        f"({peak / plan.total_bytes:.2f} of the plan), {loaded >> 20} MiB once loaded"
    )


if __name__ == "__main__":
    cyclopts.run(main)
