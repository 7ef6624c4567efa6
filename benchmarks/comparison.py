"""Comparing servers that answered the same prompts in turns."""

import statistics
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from draftmesh.client.measure import Run, Sample


@dataclass(frozen=True)
class Entry:
    tokens_per_s: float
    """The speed over all turns together."""
    turns: list[float | None]
    """Tokens per second in each turn; None where an answer came in one piece."""
    tokens_per_step: float | None = None
    equal: str = ""
    """How many answers equal those of its server without speculation."""

    def against(self, other: "Entry") -> float:
        """The median over turns of the ratio of speeds."""
        return statistics.median(a / b for a, b in zip(self.turns, other.turns, strict=True) if a and b)


Comparison = dict[str, Entry]
"""An entry for each server. Our names, such as "off" and "on", have no colon. A peer's is "peer:NAME"."""


def decoding(runs: Mapping[str, Run], cut_short: Container[str] = ()) -> Comparison:
    """Compares decode speeds, with each prompt as a turn. Servers in `cut_short` are not checked for equal answers."""

    def speed(sample: Sample) -> float | None:
        return (sample.tokens - sample.first_chunk_tokens) / sample.decode_s if sample.decode_s else None

    plain_peer = next((run for name, run in runs.items() if name.startswith("peer:")), None)
    comparison = {}
    for name, run in runs.items():
        summary, plain = run.summary(), plain_peer if name.startswith("peer:") else runs["off"]
        comparable = plain is not run and name not in cut_short
        equal = f"{run.equal_outputs(plain)} of {summary.requests}" if plain and comparable else ""
        speeds = list(map(speed, run.samples))
        comparison[name] = Entry(summary.decode_tokens_per_s or 0, speeds, summary.tokens_per_step, equal)
    return comparison


def joined(turns: list[Mapping[str, Run]]) -> dict[str, Run]:
    """Joins each server's turns into one run."""
    return {
        name: Run([sample for turn in turns for sample in turn[name].samples], sum(turn[name].wall_s for turn in turns))
        for name in turns[0]
    }


def rounds(turns: list[Mapping[str, Run]], speed: Callable[[Run], float]) -> Comparison:
    comparison = {}
    for name, whole in joined(turns).items():
        speeds = [speed(turn[name]) for turn in turns]
        comparison[name] = Entry(statistics.harmonic_mean(speeds), list(speeds), whole.summary().tokens_per_step)
    return comparison


def best_peer(comparison: Comparison) -> Entry | None:
    peers = [entry for name, entry in comparison.items() if name.startswith("peer:")]
    return max(peers, key=lambda entry: entry.tokens_per_s, default=None)


def report(title: str, comparison: Comparison) -> None:
    print(f"\n| {title} | Tokens/s | Against off | Median pair | Against the best peer | Tokens per step | Equal |")
    print("|---" * 7 + "|")
    off, peer = comparison["off"], best_peer(comparison)
    for name, entry in comparison.items():
        ratios = [entry.tokens_per_s / off.tokens_per_s, entry.against(off), peer and entry.against(peer)]
        cells = " | ".join(f"{value:.2f}" if value else "" for value in [*ratios, entry.tokens_per_step])
        print(f"| {name} | {entry.tokens_per_s:.1f} | {cells} | {entry.equal} |", flush=True)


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
        sent_s, *token_times_s = self._times_s  # The first call of `put` is for the prompt.
        text = self._tokenizer.decode(output[0, -len(token_times_s) :], skip_special_tokens=True)
        first_s, last_s = token_times_s[0], token_times_s[-1]
        return Sample(text, len(token_times_s), 1, first_s - sent_s, last_s - first_s, None)
