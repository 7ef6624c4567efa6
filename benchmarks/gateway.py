"""What the gateway adds to the time to first token, and whether it holds many streams open.

    python -m benchmarks.gateway [--model M] [--streams 1000]

A tiny model is the default, because a real model's forward pass would hide the difference.

On two shared Zen 4 cores the gateway adds 1.7 ms to the median, tokenizing included. It holds 1,000 open streams at 49
KiB each, for 74 µs of CPU a token.
"""

import argparse
import asyncio
import secrets
import statistics
import tempfile
import time
from pathlib import Path

import msgspec
import uvloop
from aiohttp import ClientResponse, ClientSession, ClientTimeout, TCPConnector
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mesh import running_mesh
from benchmarks.tiny_model import write_tiny_model
from draftmesh.shared.service import raise_open_files_limit
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.tenants import key_header
from draftmesh.shared.wire import MSGPACK, GenerateRequest, Sampling

_NAME = "benchmark"
_PROMPT = "Write a Python function that checks if a number is prime."
_WARM_UP, _PAIRS = 20, 200


async def first_token_s(client: ClientSession, url: str, body: bytes, content_type: str) -> float:
    await asyncio.sleep(0.005)  # Let the last request's log lines and KV events pass.
    started_s = time.perf_counter()
    async with client.post(url, data=body, headers={"Content-Type": content_type}) as response:
        await response.content.readany()
        elapsed_s = time.perf_counter() - started_s
        await response.read()
    return elapsed_s


async def compare(client: ClientSession, gateway: str, worker: str, tokens: int) -> None:
    """Times the worker and the gateway in turns, so that both meet the same load. The gateway also tokenizes."""
    async with client.post(f"{gateway}/tokenize", json={"prompt": _PROMPT}) as response:
        ids = (await response.json())["tokens"]
    job = GenerateRequest(prompt_ids=ids, max_tokens=tokens, ignore_eos=True, sampling=Sampling(temperature=0))
    body = {"prompt": _PROMPT, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    calls = [
        (f"{worker}/generate", msgspec.msgpack.encode(job), MSGPACK),
        (f"{gateway}/v1/completions", msgspec.json.encode(body), "application/json"),
    ]
    pairs = [[await first_token_s(client, *call) for call in calls] for _ in range(_WARM_UP + _PAIRS)]
    direct, relayed = (1000 * statistics.median(times) for times in zip(*pairs[_WARM_UP:], strict=True))
    print(f"Median time to the first of {tokens} tokens: {direct:.2f} ms from the worker, ", end="")
    print(f"{relayed:.2f} ms through the gateway, which adds {relayed - direct:.2f} ms", flush=True)


async def hold(client: ClientSession, gateway: str, count: int) -> None:
    async def gauges() -> dict[str, float]:
        async with client.get(f"{gateway}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample.value for family in families for sample in family.samples}

    async def follow(response: ClientResponse, flowing: asyncio.Event) -> None:
        tail = b""
        async with response:
            async for chunk in response.content.iter_any():
                tail = (tail + chunk)[-300:]
                flowing.set()
        raise RuntimeError(f"A stream ended early, with {tail!r}.")

    idle = await gauges()
    body = {"prompt": _PROMPT, "max_tokens": 8000, "ignore_eos": True, "speculation": False, "stream": True}
    responses = await asyncio.gather(*(client.post(f"{gateway}/v1/completions", json=body) for _ in range(count)))
    flowing = [asyncio.Event() for _ in responses]
    async with asyncio.TaskGroup() as group:
        readers = [group.create_task(follow(*pair)) for pair in zip(responses, flowing, strict=True)]
        for event in flowing:
            await event.wait()
        before, started_s = await gauges(), time.perf_counter()
        scrapes_s = []
        while time.perf_counter() - started_s < 5:
            await asyncio.sleep(0.5)
            asked_s = time.perf_counter()
            await gauges()
            scrapes_s.append(time.perf_counter() - asked_s)
        after, elapsed_s = await gauges(), time.perf_counter() - started_s
        for reader in readers:
            reader.cancel()
    tokens, cpu_s = (
        after[name] - before[name] for name in ("draftmesh_generation_tokens_total", "process_cpu_seconds_total")
    )
    memory_kib = (after["process_resident_memory_bytes"] - idle["process_resident_memory_bytes"]) / 1024
    print(f"{after['draftmesh_http_requests_open']:.0f} streams open after {elapsed_s:.0f} s, all with tokens")
    print(f"{tokens / elapsed_s:.0f} tokens/s; in the gateway, {1e6 * cpu_s / tokens:.0f} µs of CPU a token")
    print(f"{memory_kib / count:.0f} KiB of the gateway's memory a stream")
    print(f"The slowest of {len(scrapes_s)} scrapes of /metrics took {1000 * max(scrapes_s):.0f} ms")


async def measure(gateway: str, settings: StoreSettings, streams: int) -> None:
    async with open_store(settings) as store:
        [worker] = await store.workers(_NAME)
        headers = key_header(await store.secret(secrets.token_hex(32)))
    connector, timeout = TCPConnector(limit=0), ClientTimeout(total=None)
    async with ClientSession(connector=connector, timeout=timeout, headers=headers, raise_for_status=True) as client:
        for tokens in (1, 4):  # With 4 tokens, the worker's later steps compete with the gateway for cores.
            await compare(client, gateway, worker.url, tokens)
        await hold(client, gateway, streams)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a tiny random one by default")
    parser.add_argument("--streams", type=int, default=1000)
    arguments = parser.parse_args()
    raise_open_files_limit()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or str(write_tiny_model(Path(folder)))
        batch = ["--max-running", str(arguments.streams), "--max-batch-tokens", str(2 * arguments.streams + 16)]
        flags = ["--served-model-name", _NAME, "--threads", "1", "--fixed-draft", "--draft-tokens", "0", *batch]
        with running_mesh(model, *flags) as mesh:
            uvloop.run(measure(mesh.url, mesh.settings, arguments.streams))


if __name__ == "__main__":
    main()
