"""Where a step's time and a worker's memory go, beside the time to read the weights: python -m benchmarks.step PROMPTS

Clients decode through HTTP. Each prompt is sent once beforehand, so the steps hold no prefill to speak of.

Measured on two shared virtual cores of an AMD EPYC (Zen 4, AVX-512). Models are SmolLM2-Instruct.

A plain step of one client takes 12.6 ms on 135M and 28.2 on 360M, of which the forward pass takes 12.0 and 27.8. With
about two drafted nodes it takes 14.5 and 29.3 ms, of which drafting takes 0.65 and 0.52. At 64 clients of 135M the
drafter takes 1.9 of 184 ms.

Reading the weights once takes 8.3 and 24.7 ms, and one row's arithmetic 2.0 and 4.3. So decoding is memory-bound up to
four to six rows, which is why trees stay small there. The worker holds 518 and 973 MB, KV pages included, for 269 and
724 MB of weights.
"""

import asyncio
import time
import timeit
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cyclopts
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.measure import Target, connect, speculation_variants
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store import open_store
from draftmesh.simulator.request_log import read_prompts

PHASES = ("forward", "schedule", "draft", "verify", "commit")


def reading_s(size_bytes: int) -> float:
    """The least time in which all cores read that many bytes from memory."""
    parts = np.array_split(np.ones(size_bytes // 4, np.float32), EngineSettings().thread_count)
    with ThreadPoolExecutor(len(parts)) as threads:
        return min(timeit.repeat(lambda: list(threads.map(np.max, parts)), number=1, repeat=20))


async def scrape(target: Target, worker_url: str) -> Counter[str]:
    """Returns the value of each of the worker's series, keyed by NAME:LABEL."""
    async with target.client.get(f"{worker_url}/metrics") as response:
        samples = [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]
    return Counter({":".join([s.name.removeprefix("draftmesh_worker_"), *s.labels.values()]): s.value for s in samples})


async def profile(name: str, target: Target, worker_url: str, batches: list[list[str]]) -> None:
    spent: Counter[str] = Counter()
    wall_s = 0.0
    for batch in batches:
        await asyncio.gather(*map(target.with_fields(max_tokens=1, speculation=False).sample, batch))
        before, started = await scrape(target, worker_url), time.perf_counter()
        await asyncio.gather(*map(target.sample, batch))
        wall_s += time.perf_counter() - started
        spent += await scrape(target, worker_url) - before
    steps, phases = spent["steps_total"], [spent[f"step_seconds_total:{phase}"] for phase in PHASES]
    seconds = [*phases, wall_s - sum(phases), wall_s]
    cells = " | ".join(f"{1000 * part / steps:.2f}" for part in seconds)
    rows = " | ".join(f"{spent[f'rows_total:{kind}'] / steps:.1f}" for kind in ("decode", "draft"))
    print(f"| {name} | {rows} | {cells} |")


async def main(prompts: Path, *, model: str = SMOLLM, clients: int = 1, count: int = 6) -> None:
    """Each client sends `count` prompts."""
    every = read_prompts(prompts)[: clients * count]
    batches = [every[start : start + clients] for start in range(0, len(every), clients)]
    files = open_model(model, weights=True)
    weights = sum(
        path.stat().st_size for path in (files.path.glob("*.safetensors") if files.path.is_dir() else [files.path])
    )
    with running_mesh(model) as mesh:
        async with (
            open_store(mesh.settings) as store,
            connect(mesh.url, max_tokens=128, temperature=0) as server,
        ):
            [worker] = await store.workers(model)
            print("| ms per step | Requests | Nodes |", " | ".join(PHASES), "| between steps | all |")
            print("|---" * 10 + "|")
            for name, target in speculation_variants(server).items():
                await profile(name, target, worker.url, batches)
            resident = (await scrape(server, worker.url))["process_resident_memory_bytes"]
    print(f"\nThe worker holds {resident / 1e6:.0f} MB for {weights / 1e6:.0f} MB of weights.")
    print(f"Reading the weights takes {1000 * reading_s(weights):.1f} ms.")


if __name__ == "__main__":
    cyclopts.run(main)
