"""Prefill and decode speed, in turns with `llama-bench`: python -m benchmarks.llama_bench MODEL.gguf PEER...

A PEER is the command of a `llama-bench` with its settings, such as 'llama.cpp/llama-bench -fa 0' or
'ik_llama.cpp/llama-bench -fa 1 -rtr 1'. Give one for each setting to try. Both sides do what that tool does: forward
passes over random tokens from an empty cache, with logits for the last token of each, and no sampling or speculation.

Cells have the median tokens per second. The last column is the median over rounds of our speed against that of the
peer that is fastest in that row.
"""

import re
import shlex
import statistics
import subprocess
from pathlib import Path

import cyclopts

from benchmarks.comparison import Entry
from benchmarks.rows import pass_s
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model


def own_speed(model: Runner, tokens: int, chunk: int) -> float:
    return tokens / sum(pass_s(model, tokens, first, min(chunk, tokens - first)) for first in range(0, tokens, chunk))


def peer_speed(peer: str, model: Path, threads: int, prompt_tokens: int, new_tokens: int) -> float:
    options = ["-m", model, "-t", threads, "-p", prompt_tokens, "-n", new_tokens, "-r", 1, "-o", "json"]
    done = subprocess.run([*shlex.split(peer), *map(str, options)], capture_output=True, text=True, check=False)
    speeds = re.findall(r'"avg_ts": ([\d.]+)', done.stdout)  # ik_llama.cpp may print other lines amid the JSON.
    if done.returncode or len(speeds) != 1:
        raise SystemExit(f"{peer} should have given one result:\n{done.stdout}{done.stderr}")
    return float(speeds[0])


def main(
    model: Path,
    *peers: str,
    prefill: tuple[int, ...] = (1024, 4096),
    decode: int = 64,
    rounds: int = 3,
    threads: int | None = None,
) -> None:
    """Parameters
    ----------
    prefill
        Lengths of prompts; --empty-prefill times none.
    decode
        The number of tokens to decode; 0 times none.
    """
    if not peers:
        raise SystemExit("Name at least one llama-bench.")
    settings = EngineSettings(device="cpu", threads=threads)
    ours, chunk = load_model(open_model(str(model), weights=True), settings), settings.batch().tokens
    own_speed(ours, max(chunk, decode, *prefill), chunk)  # Like llama-bench, touch the cache before timing.
    print("| Tokens/s | draftmesh |", " | ".join(f"`{peer}`" for peer in peers), "| Against the fastest |")
    print("|---" * (len(peers) + 3) + "|")
    for prompt_tokens, new_tokens in [(length, 0) for length in prefill] + [(0, decode)] * bool(decode):
        turns = [
            [
                own_speed(ours, prompt_tokens + new_tokens, 1 if new_tokens else chunk),
                *(peer_speed(peer, model, settings.thread_count, prompt_tokens, new_tokens) for peer in peers),
            ]
            for _ in range(rounds)
        ]
        own, *others = (Entry(statistics.median(speeds), list(speeds)) for speeds in zip(*turns, strict=True))
        ratio = own.against(max(others, key=lambda entry: entry.tokens_per_s))
        cells = " | ".join(f"{entry.tokens_per_s:.1f}" for entry in (own, *others))
        title = f"Decode of {new_tokens}" if new_tokens else f"Prefill of {prompt_tokens:,}"
        print(f"| {title} | {cells} | {ratio:.2f}\u00d7 |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
