"""Mixed requests, disconnects and corpus swaps on Redis and two workers, on Linux: python -m benchmarks.soak

It fails on a 5xx or any other unexpected status, an error event, a traceback in a log, memory that grows after the
warm-up, or a KV page that is not returned. The warm-up is the first half. Every cache has a small cap, to fill by then.
"""

import argparse
import asyncio
import io
import os
import random
import statistics
import string
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout

from benchmarks.tiny_model import write_tiny_model
from tests.harness.calls import events
from tests.harness.cluster import Cluster
from tests.harness.usage import cpu_s, resident_mib

CORE_SHARE = 0.25
SWAP_INTERVAL_S = 20
ALLOWED_GROWTH_MIB = 4
"""How far a process's median memory may grow from the third quarter of the run to the last."""
ROWS = 20
EXPECTED = ("200", "dropped")
SAMPLERS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"top_k": 20, "repetition_penalty": 1.2},
    {"min_p": 0.05, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"temperature": 1.5, "top_n_sigma": 1.0},
]


class Load:
    def __init__(self, client: ClientSession) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self._client = client
        self._rng = random.Random(0)
        # The warm-up must see every word, or the tokenizers' caches (10,000 words, 4 MiB) would look like a leak.
        self._words = ["".join(self._rng.choices(string.ascii_lowercase, k=3)) for _ in range(500)]
        self._prefixes = [self._text(40) for _ in range(8)]

    async def burst(self) -> None:
        await asyncio.gather(*(self._generate() for _ in range(self._rng.randint(1, 8))))

    async def swap_corpus(self) -> None:
        await self._send("corpus swap", "PUT", "/v1/corpora/soak", {"documents": [*self._prefixes, self._text(5000)]})

    def _text(self, words: int) -> str:
        return " ".join(self._rng.choices(self._words, k=words))

    async def _generate(self) -> None:
        rng = self._rng
        prompt = rng.choice(self._prefixes) + self._text(rng.randrange(20))
        kind, fields = self._feature(prompt)
        body = {"max_tokens": rng.randint(8, 96), "seed": rng.randrange(4), "stream": rng.random() < 0.5}
        body |= rng.choice(SAMPLERS) | fields
        if kind == "completion":
            await self._send(kind, "POST", "/v1/completions", body)
            return
        body["messages"] = [{"role": "user", "content": prompt}]
        patience_s = rng.uniform(0, 0.1) if kind == "disconnect" else None
        try:
            await asyncio.wait_for(self._send(kind, "POST", "/v1/chat/completions", body), patience_s)
        except TimeoutError:
            self.outcomes[kind, "dropped"] += 1

    def _feature(self, prompt: str) -> tuple[str, dict[str, Any]]:
        """Picks a kind of request. Salts and schemas never repeat, so memory that is kept for each shows as growth."""
        answer = {"type": "object", "properties": {"a": {"enum": self._text(3).split()}}, "required": ["a"]}
        schema = {"name": "answer", "schema": answer | {"additionalProperties": False}}
        features = {
            "chat": {},
            "completion": {"prompt": prompt, "echo": True, "logprobs": 1, "stop": ["e"]},
            "n": {"n": 3},
            "logprobs": {"logprobs": True, "top_logprobs": 5},
            "grammar": {"response_format": {"type": "json_schema", "json_schema": schema}},
            "prediction": {"prediction": {"type": "content", "content": prompt}},
            "salt": {"cache_salt": self._text(4)},
            "disconnect": {"max_tokens": 600, "ignore_eos": True},
        }
        return self._rng.choice(list(features.items()))

    async def _send(self, kind: str, method: str, path: str, body: dict[str, Any]) -> None:
        try:
            async with self._client.request(method, path, json=body) as response:
                outcome = await _outcome(response)
        except (ClientError, AssertionError, TimeoutError) as error:
            outcome = type(error).__name__
        self.outcomes[kind, outcome] += 1


async def _outcome(response: ClientResponse) -> str:
    if response.content_type == "text/event-stream":
        errors = [event["error"] async for event in events(response) if "error" in event]
        return f"error event: {errors[0]['message']}" if errors else "200"
    body = await response.json()
    return "200" if response.status == 200 else f"{response.status}: {body['error']['message']}"


async def run_load(load: Load, pids: dict[str, int], duration_s: float) -> list[dict[str, float]]:
    """Runs the load, and returns each process's memory at even intervals."""

    def spent_s() -> float:
        return sum(map(cpu_s, [os.getpid(), *pids.values()]))

    async def generate() -> None:
        started_s, before_s = time.monotonic(), spent_s()
        while not over.is_set():
            await load.burst()
            await rest((spent_s() - before_s) / CORE_SHARE - (time.monotonic() - started_s))

    async def swap() -> None:
        while not over.is_set():
            await load.swap_corpus()
            await rest(SWAP_INTERVAL_S)

    async def rest(seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(over.wait(), seconds)

    over, samples = asyncio.Event(), []
    print("Resident MiB\n minute requests" + "".join(f"{name:>10}" for name in pids))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(generate())
        tasks.create_task(swap())
        for row in range(1, ROWS + 1):
            await asyncio.sleep(duration_s / ROWS)
            samples.append({name: resident_mib(pid) for name, pid in pids.items()})
            sizes = "".join(f"{mib:10.1f}" for mib in samples[-1].values())
            print(f"{row * duration_s / ROWS / 60:7.1f} {load.outcomes.total():8}{sizes}", flush=True)
        over.set()
    return samples


async def pages_held(cluster: Cluster) -> float:
    """Returns the KV pages in use, after waiting up to 5 s for the last disconnect to reach its worker."""
    for _ in range(50):
        if not (held := sum([await worker.metric("draftmesh_worker_kv_pages_used") for worker in cluster.workers])):
            break
        await asyncio.sleep(0.1)
    return held


async def soak(cluster: Cluster, minutes: float, kv_cache_gb: float) -> list[str]:
    """Runs the soak test, and returns a line for each fault."""
    caps = ["--kv-cache-gb", kv_cache_gb, "--max-model-len", 1024, "--history-nodes", 20_000]
    await cluster.start(
        workers=2,
        redis=True,
        ingest=True,
        kv_index=True,
        worker_flags=["--threads", 1, "--draft-tokens", 16, *caps],
        ingest_flags=["--learn-tokens", 5000],
        gateway_flags=["--learn"],
    )
    parts = {"gateway": cluster.gateway, "ingest": cluster.ingest, "kv-index": cluster.kv_index, "redis": cluster.redis}
    parts |= {f"worker {number}": worker for number, worker in enumerate(cluster.workers, 1)}
    async with ClientSession(cluster.gateway.url, timeout=ClientTimeout(total=120)) as client:
        load = Load(client)
        samples = await run_load(load, {name: part.process.pid for name, part in parts.items()}, 60 * minutes)

    print("\nRequests")
    for (kind, outcome), count in sorted(load.outcomes.items()):
        print(f"{count:8} {kind}: {outcome}")
    faults = [f"{kind}: {outcome}" for kind, outcome in load.outcomes if outcome not in EXPECTED]
    print("\nGrowth after the warm-up, MiB")
    for name in parts:
        sizes = [sample[name] for sample in samples]
        growth = statistics.median(sizes[ROWS * 3 // 4 :]) - statistics.median(sizes[ROWS // 2 : ROWS * 3 // 4])
        print(f"{growth:+8.1f} {name}")
        if growth > ALLOWED_GROWTH_MIB:
            faults.append(f"{name} grew by {growth:.1f} MiB")
    print(f"\nKV pages held at the end: {(held := await pages_held(cluster)):.0f}")
    if held:
        faults.append(f"{held:.0f} KV pages were not returned")
    for service in cluster.services:
        if (start := (log := service.log()).find("Traceback")) >= 0:
            faults.append(f"{service.url} logged: {log[start : start + 4000]}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--model", help="by default a tiny random one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), arguments.model or write_tiny_model(Path(folder)))
        try:
            faults = asyncio.run(soak(cluster, arguments.minutes, 0.1 if arguments.model else 0.002))
        finally:
            with redirect_stdout(io.StringIO()):  # Each service prints its log as it ends.
                cluster.close()
    if faults:
        sys.exit("\n".join(["Failed:", *faults]))
    print("Passed.")


if __name__ == "__main__":
    main()
