"""How often rounding changes an answer, where the same bits are not promised: python -m benchmarks.rounding PROMPTS

The generic path without speculation is compared with itself with speculation, and with the fast path, which stands for
a worker of another fingerprint. The manual's figure is for math/requests.jsonl, greedy and sampled.
"""

import asyncio
from pathlib import Path

import cyclopts

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.measure import connect, measure, speculation_variants
from draftmesh.simulator.request_log import read_prompts

CLIENTS = 8


async def compare(generic_url: str, fast_url: str, prompts: list[str], tokens: int) -> None:
    print("| Temperature | Against generic, off | Tokens per step | Equal answers |", "|---" * 4 + "|", sep="\n")
    for temperature in 0, 1:
        fields = {"max_tokens": tokens, "ignore_eos": True, "temperature": temperature, "seed": 0}
        async with connect(generic_url, **fields) as generic, connect(fast_url, **fields) as fast:
            targets = speculation_variants(generic)
            runs = await measure({"off": targets["off"], "generic, on": targets["on"], "fast": fast}, prompts, CLIENTS)
        plain = runs.pop("off")
        for name, run in runs.items():
            per_step, equal = run.summary().tokens_per_step, run.equal_outputs(plain)
            print(f"| {temperature} | {name} | {per_step:.2f} | {equal} of {len(prompts)} |", flush=True)


def main(prompts: Path, *, model: str = SMOLLM, count: int = 100, tokens: int = 64) -> None:
    drafting = ["--fixed-draft", "--draft-tokens", "4"]  # Otherwise a busy worker would draft nothing.
    with running_mesh(model, "--implementation", "generic", *drafting) as generic, running_mesh(model) as fast:
        asyncio.run(compare(generic.url, fast.url, read_prompts(prompts)[:count], tokens))


if __name__ == "__main__":
    cyclopts.run(main)
