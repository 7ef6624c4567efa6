"""How much later a first token comes during idle training: python -m benchmarks.idle_training PROMPTS [FLAGS...]

A mesh with --train answers the prompts until a training is due. Then requests take turns: one arrives while the
training runs, and the next while it is still stopped. It reads /proc, so it needs Linux.

On SmolLM2-135M and two shared Zen 5 cores, a request that arrived during training got its first token at most 41 ms
later.
"""

import asyncio
import secrets
import statistics
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import cyclopts

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.measure import Target, connect
from draftmesh.services.worker.training import background
from draftmesh.services.worker.training.idle import IDLE_AFTER_S
from draftmesh.simulator.request_log import read_prompts

ANSWER_TOKENS = 64
RUNNING_S = 0.3
"""How long the training has run again when a request interrupts it."""


def training_state(data_dir: str) -> str | None:
    """Returns the state letter of the mesh's training process, which is T while it is stopped."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_training = background.__name__.encode() in (folder / "cmdline").read_bytes()
            if is_training and data_dir.encode() in (folder / "environ").read_bytes():
                return (folder / "stat").read_text().rpartition(") ")[2][0]
    return None


async def first_token_s(target: Target, prompt: str) -> float:
    """A new salt keeps the prompt out of the prefix cache, and the answer out of the examples."""
    fields = target.fields | {"max_tokens": 1, "cache_salt": secrets.token_hex(8)}
    return (await replace(target, fields=fields).sample(prompt)).first_token_s


async def measure(url: str, data_dir: str, prompts: list[str], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {"running": [], "stopped": []}
    async with connect(url, max_tokens=ANSWER_TOKENS, ignore_eos=True) as target:
        await asyncio.gather(*map(target.sample, prompts))
        await asyncio.sleep(IDLE_AFTER_S + 1)  # The training starts, and imports its modules.
        for _ in range(rounds):
            await asyncio.sleep(RUNNING_S)
            if training_state(data_dir) in (None, "T"):
                break
            seconds["running"].append(await first_token_s(target, prompts[0]))
            await asyncio.sleep(RUNNING_S)
            seconds["stopped"].append(await first_token_s(target, prompts[0]))
            await asyncio.sleep(IDLE_AFTER_S + RUNNING_S)
    return seconds


def main(
    prompts: Path,
    *flags: Annotated[str, cyclopts.Parameter(allow_leading_hyphen=True)],
    model: str = SMOLLM,
    count: int = 200,
    rounds: int = 10,
) -> None:
    """Parameters
    ----------
    flags
        Flags of `draftmesh up`, such as --workers 2.
    count
        How many of the prompts to answer. The training must outlast the rounds.
    """
    texts = read_prompts(prompts)[:count]
    due = "--train-after-tokens", str(len(texts) * ANSWER_TOKENS // 2)
    with running_mesh(model, "--train", *due, *flags) as mesh:
        seconds = asyncio.run(measure(mesh.url, mesh.settings.data_dir, texts, rounds))
    if not seconds["running"]:
        sys.exit("No training ran; give more prompts.")
    delays = [running - stopped for running, stopped in zip(seconds["running"], seconds["stopped"], strict=True)]
    print(f"The first token, in {len(delays)} rounds:")
    for state, times in seconds.items():
        print(f"  training {state}: {_described(times)}")
    print(f"  delay: {_described(delays)}")


def _described(seconds: list[float]) -> str:
    return f"median {1000 * statistics.median(seconds):.0f} ms, at most {1000 * max(seconds):.0f} ms"


if __name__ == "__main__":
    cyclopts.run(main)
