"""Decode speed through HTTP, speculation on against off and against peers: python -m benchmarks.decode PROMPTS

The contestants take turns on every prompt. History starts cold, and no answer is drafted from its own earlier run.
"""

import statistics
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import cyclopts

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.cli.measure import Run, Sample, connect, measure, speculation_variants
from draftmesh.cli.request_log import read_prompts


class Transformers:
    """`generate` in float32 in this process, timed like a server."""

    is_draftmesh = False

    def __init__(self, model: str, max_tokens: int) -> None:
        import torch
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._max_tokens = max_tokens
        self._times_s: list[float] = []

    def put(self, tokens: object) -> None:
        self._times_s.append(time.perf_counter())

    def end(self) -> None:
        """With `put`, this makes the object a streamer."""

    async def sample(self, prompt: str) -> Sample:
        inputs = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        self._times_s = []
        output = self._network.generate(**inputs, max_new_tokens=self._max_tokens, do_sample=False, streamer=self)
        sent_s, *token_times_s = self._times_s  # The first call brings the prompt.
        text = self._tokenizer.decode(output[0, -len(token_times_s) :], skip_special_tokens=True)
        first_s, last_s = token_times_s[0], token_times_s[-1]
        return Sample(text, len(token_times_s), 1, first_s - sent_s, last_s - first_s, None)


def median_ratio(run: Run, baseline: Run) -> float:
    """The median over prompts of the ratio of decode speeds."""
    pairs = [pair for pair in zip(run.samples, baseline.samples, strict=True) if all(s.decode_s for s in pair)]
    speeds = [[(s.tokens - s.first_chunk_tokens) / s.decode_s for s in pair] for pair in pairs]
    return statistics.median(ours / theirs for ours, theirs in speeds)


def report(runs: dict[str, Run]) -> None:
    print("| | Decode, tokens/s | Against off | Median pair | Total tokens/s | Tokens per step | Equal to off |")
    print("|---" * 7 + "|")
    off = runs["off"]
    for name, run in runs.items():
        summary = run.summary()
        decode, steps = summary.decode_tokens_per_s or 0, summary.tokens_per_step
        print(
            f"| {name} | {decode:.1f} | {decode / (off.summary().decode_tokens_per_s or 1):.2f} "
            f"| {median_ratio(run, off):.2f} | {summary.total_tokens_per_s:.1f} | {f'{steps:.2f}' if steps else ''} "
            f"| {run.equal_outputs(off)} of {summary.requests} |"
        )


async def main(
    prompts: Path,
    *,
    model: str = SMOLLM,
    corpus: Path | None = None,
    every: int = 10,
    limit: int | None = None,
    max_tokens: int = 128,
    temperature: float = 0.0,
    clients: int = 1,
    transformers_tokens: int = 0,
    peer: dict[str, str] | None = None,
) -> None:
    """Parameters
    ----------
    transformers_tokens
        Also run transformers, for this many tokens of each answer.
    peer
        Other servers, as --peer.NAME URL.
    """
    chosen = read_prompts(prompts)[::every][:limit]
    fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": 0}
    async with AsyncExitStack() as stack:
        url = stack.enter_context(running_mesh(model, *(["--corpus", str(corpus)] if corpus else [])))
        targets: dict[str, Any] = speculation_variants(await stack.enter_async_context(connect(url, **fields)))
        for name, peer_url in (peer or {}).items():
            targets[name] = await stack.enter_async_context(connect(peer_url, **fields))
        if transformers_tokens:
            targets["transformers"] = Transformers(model, transformers_tokens)
        report(await measure(targets, chosen, clients))


if __name__ == "__main__":
    cyclopts.run(main)
