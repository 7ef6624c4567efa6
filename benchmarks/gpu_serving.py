"""A mesh on the GPU, through HTTP, with a tiny random model: python -m benchmarks.gpu_serving"""

import asyncio
import sys
import tempfile
from pathlib import Path

import cyclopts

from benchmarks.mesh import running_mesh
from benchmarks.tiny_model import write_tiny_model
from draftmesh.client.measure import connect, measure, speculation_variants
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store

FIELDS = {
    "greedy": {"temperature": 0},
    "sampled, with penalties": {"temperature": 0.5, "repetition_penalty": 1.1, "logit_bias": {"70": 3}},
    "with a grammar": {"temperature": 0, "response_format": {"type": "json_object"}},
}


async def compare(url: str, settings: StoreSettings, model: str, device: str) -> bool:
    async with open_store(settings) as store:
        [worker] = await store.workers(model)
    print(f"Fingerprint: {worker.fingerprint}\n\n| Streams | Equal on and off | Tokens per step |\n|---|---|---|")
    is_right = worker.fingerprint.startswith("fast") and f"/{device}/" in worker.fingerprint
    async with connect(url, max_tokens=96, seed=0) as server:
        for name, fields in FIELDS.items():
            prompts = ["one two " * count for count in (1, 20, 400)] * 2
            runs = await measure(speculation_variants(server.with_fields(**fields)), prompts, 3)
            equal = runs["on"].equal_outputs(runs["off"])
            print(f"| {name} | {equal} of {len(prompts)} | {runs['on'].summary().tokens_per_step:.2f} |", flush=True)
            is_right &= equal == len(prompts)
    return is_right


def main(*, device: str = "cuda") -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, flags = str(write_tiny_model(Path(folder))), ("--implementation", "fast", "--kv-cache-gb", "0.1")
        with running_mesh(model, "--device", device, *flags) as mesh:
            sys.exit(not asyncio.run(compare(mesh.url, mesh.settings, model, device)))


if __name__ == "__main__":
    cyclopts.run(main)
