"""Starting workers without a gateway, and speaking their protocol."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec

from draftmesh.shared.wire import MSGPACK, Failure, GenerateRequest, read_frames

SECRET = "0" * 64
HEADERS = {"Authorization": f"Bearer {SECRET}", "Content-Type": MSGPACK}


def worker_command(model: Path, data_dir: str, *flags: str) -> list[str]:
    own = ["--model", str(model), "--data-dir", data_dir, "--mesh-secret", SECRET]
    return [sys.executable, "-m", "draftmesh", "worker", *own, *flags]


async def until_ready(client: aiohttp.ClientSession, server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(aiohttp.ClientError):
            async with client.get(f"{url}/health", raise_for_status=True):
                return
        await asyncio.sleep(0.05)
    sys.exit(f"The worker ended before it was ready; run it to see why: {server.args}")


async def generate(
    client: aiohttp.ClientSession, url: str, prompt_ids: list[int], tokens: int, *, speculation: bool = True
) -> None:
    request = GenerateRequest(prompt_ids=prompt_ids, max_tokens=tokens, ignore_eos=True, speculation=speculation)
    body = msgspec.msgpack.encode(request)
    async with client.post(f"{url}/generate", data=body, headers=HEADERS, raise_for_status=True) as response:
        async for frame in read_frames(response.content):
            if isinstance(frame, Failure):
                sys.exit(frame.message)
