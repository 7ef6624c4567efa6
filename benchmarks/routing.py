"""Time to first token with routing by kv-index, against round-robin.

Two workers have small caches. The prompts share more long prefixes than one cache holds, but not more than both do.

With SmolLM2-135M-Instruct on two shared Zen 4 cores and eight prefixes of 224 tokens, the median was 27 ms by prefix
and 548 by round-robin. The index predicted the 5,376 cached tokens exactly.
"""

import argparse
import asyncio
import random
import statistics
import time

from aiohttp import ClientSession
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mesh import SMOLLM, running_mesh

WORKERS = 2
PREFIXES = 8
QUESTION_TOKENS = 8


async def measure(url: str, passes: int) -> float:
    """Prints one run's figures and returns its median. Each pass takes every prefix once, in a new random order."""
    async with ClientSession(url, raise_for_status=True) as client:

        async def series(name: str) -> tuple[float, dict[str, str]]:
            async with client.get("/metrics") as response:
                families = text_string_to_metric_families(await response.text())
            return next((s.value, s.labels) for f in families for s in f.samples if s.name == f"draftmesh_{name}")

        while (await series("workers_ready"))[0] < WORKERS:  # noqa: ASYNC110 - the state is in another process
            await asyncio.sleep(0.1)
        _, layout = await series("cache_config_info")
        pages = int(layout["num_gpu_blocks"]) // WORKERS
        prefix_tokens = (pages - 2) // (PREFIXES // WORKERS) * int(layout["block_size"])

        rng = random.Random(0)
        prefixes = [rng.choices(range(100, 20_000), k=prefix_tokens) for _ in range(PREFIXES)]
        times_s, hits = [], 0
        for measured in [False] + [True] * passes:
            for prefix in rng.sample(prefixes, PREFIXES):
                body = {"prompt": prefix + rng.choices(range(100, 20_000), k=QUESTION_TOKENS), "max_tokens": 1}
                started_s = time.perf_counter()
                async with client.post("/v1/completions", json=body) as response:
                    usage = (await response.json())["usage"]
                if measured:
                    times_s.append(time.perf_counter() - started_s)
                    hits += usage["prompt_tokens_details"]["cached_tokens"] == prefix_tokens
        predicted, actual = [(await series(f"routing_{kind}_tokens_total"))[0] for kind in ("predicted", "actual")]

    median_s = statistics.median(times_s)
    print(
        f"median {median_s * 1e3:.0f} ms, mean {statistics.mean(times_s) * 1e3:.0f} ms; {hits} of {len(times_s)} found "
        f"their whole prefix of {prefix_tokens} tokens; of {predicted:.0f} tokens predicted, {actual:.0f} were cached"
    )
    return median_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--kv-cache-gb", default="0.04", help="of each worker; the prefixes are sized to it")
    parser.add_argument("--passes", type=int, default=3, help="after one that fills the caches")
    arguments = parser.parse_args()
    medians_s = {}
    for routing in ("round-robin", "prefix"):
        flags = ["--workers", str(WORKERS), "--kv-cache-gb", arguments.kv_cache_gb, "--routing", routing]
        with running_mesh(arguments.model, *flags) as mesh:
            print(f"{routing}: ", end="", flush=True)
            medians_s[routing] = asyncio.run(measure(mesh.url, arguments.passes))
    print(f"Routing by prefix makes the median {medians_s['round-robin'] / medians_s['prefix']:.1f} times shorter.")


if __name__ == "__main__":
    main()
