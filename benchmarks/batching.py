"""`draftmesh batch` against hand-made clients, and `replay --speed` against `bench`.

python -m benchmarks.batching WORKLOADS

The figures are of SmolLM2-135M-Instruct on two shared Zen 3 cores. The script measures as `bench` does, 24 to 64 greedy
answers of up to 96 tokens, and then gives those answers to `replay --speed`.

    Set, clients               Chat, 1  Math, 1  SQL, 1  Math, 4  Math, 32
    Predicted decode speed-up  1.30x    1.80x    1.79x   1.07x    1.00x
    Measured                   1.27x    1.70x    1.94x   1.03x    0.99x

A prediction holds only while the machine's speed does. Here a neighbour can double a row's cost, which moves the gain
by a fifth.

It then sends the 81 SQL prompts, shuffled, for 64 tokens each, in four turns. `draftmesh batch` made 245 tokens/s in
total, with the second that it takes to start. A client in the benchmark's own process made 253 with 16 in flight, 237
with 16 and sorted prompts, and 235 with all at once. The worker is saturated by each, and they differ by less than the
machine drifts.
"""

import asyncio
import json
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cyclopts

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.measure import connect, measure, speculation_variants
from draftmesh.simulator.request_log import read_prompts

BATCH_TOKENS = 64


def draftmesh(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "draftmesh", *map(str, arguments)], text=True)


async def by_hand(url: str, bodies: list[dict], in_flight: int) -> None:
    slots = asyncio.Semaphore(in_flight)
    async with connect(url) as server:

        async def send(body: dict) -> None:
            async with slots, server.client.post(f"{url}/v1/chat/completions", json=body) as response:
                response.raise_for_status()
                await response.read()

        await asyncio.gather(*map(send, bodies))


def batching(url: str, prompts: list[str], folder: Path, rounds: int) -> None:
    """Times each client on shuffled prompts with a fresh scope. The time of `batch` includes its own start."""
    prompts = random.Random(0).sample(prompts, len(prompts))
    clients, seconds = ["batch", "16, as they come", "16, sorted", "all at once"], Counter()
    for _ in range(rounds):
        for name in clients:
            fields = {
                "max_tokens": BATCH_TOKENS,
                "ignore_eos": True,
                "temperature": 0,
                "cache_salt": secrets.token_hex(8),
            }
            ordered = sorted(prompts) if "sorted" in name else prompts
            bodies = [{"messages": [{"role": "user", "content": prompt}]} | fields for prompt in ordered]
            rows = ({"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies))
            (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
            started_s = time.perf_counter()
            if name == "batch":
                draftmesh("batch", folder / "in.jsonl", "-o", folder / fields["cache_salt"], "--url", url)
            else:
                asyncio.run(by_hand(url, bodies, 16 if "16" in name else len(bodies)))
            seconds[name] += time.perf_counter() - started_s
        clients.reverse()
    print("| Client | Total tokens/s |\n|---|---|")
    for name, total_s in seconds.items():
        print(f"| {name} | {BATCH_TOKENS * len(prompts) * rounds / total_s:.1f} |")


async def predicting(url: str, model: str, name: str, prompts: list[str], clients: int, folder: Path) -> None:
    async with connect(url, max_tokens=96, temperature=0) as server:
        runs = await measure(speculation_variants(server), prompts, clients)
    rows = ({"prompt": prompt, "output": each.text} for prompt, each in zip(prompts, runs["on"].samples, strict=True))
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--model", model, "--speed", "--concurrency", clients, "--json"
    load = json.loads(draftmesh("replay", folder / "log.jsonl", *flags))["load"]
    on, off = runs["on"].summary(), runs["off"].summary()
    speedups = f"{load['decode_speedup']:.2f}, {on.decode_tokens_per_s / off.decode_tokens_per_s:.2f}"
    print(f"| {name}, {clients} | {speedups} | {load['tokens_per_step']:.2f}, {on.tokens_per_step:.2f} |", flush=True)


def main(workloads: Path, *, model: str = SMOLLM, rounds: int = 4) -> None:
    sets = {name: read_prompts(workloads / name / "requests.jsonl") for name in ("chat", "math", "sql")}
    with running_mesh(model) as mesh, tempfile.TemporaryDirectory() as folder:
        print("| Set, clients | Speed-up, predicted and measured | Tokens per step |\n|---|---|---|")
        for name, clients, count in ("chat", 1, 24), ("math", 1, 24), ("sql", 1, 40), ("math", 4, 24), ("math", 32, 64):
            asyncio.run(predicting(mesh.url, model, name, sets[name][:count], clients, Path(folder)))
        print()
        batching(mesh.url, sets["sql"], Path(folder), rounds)


if __name__ == "__main__":
    cyclopts.run(main)
