"""Reruns every CPU benchmark and redraws the plot: python -m benchmarks WORKLOADS [GGUF...] [--peers FILE]

Each benchmark's output is printed and kept in build/benchmarks/. workloads.py says what the inputs are.
"""

import json
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import get_args

import cyclopts

from benchmarks.serving import Name

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
COMPARISONS = [name for name in get_args(Name) if name != "load"]  # `load` runs apart, with more rounds.
GGUF_COMPARISONS = ("spec_bench", "sampled", "prefill", "many_clients", "long_context")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
OUT = Path("build/benchmarks")
PACKAGES = Path(sysconfig.get_path("purelib"))
PLOT = Path("docs/images/speed.png")


def main(workloads: Path, *ggufs: Path, peers: Path | None = None, source: Path = PACKAGES) -> None:
    """Parameters
    ----------
    ggufs
        The quantized models that the plot shows.
    peers
        A JSON object that gives, for each model, the flags of benchmarks.serving that name its peers, such as
        {"MODEL.gguf": "--peer.plain http://127.0.0.1:8080"}.
    source
        A folder of source code to make large corpora from.
    """
    peer_flags: dict[str, str] = json.loads(peers.read_bytes()) if peers else {}
    failed: list[str] = []
    OUT.mkdir(parents=True, exist_ok=True)

    def run(output: str, module: str, *arguments: object) -> None:
        command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
        print(f"\n$ {shlex.join(command)}", flush=True)
        with (OUT / output).open("w") as file:
            if subprocess.run(command, stdout=file, check=False).returncode:
                failed.append(output)
        if output.endswith(".txt"):
            print((OUT / output).read_text(), end="")

    results = [OUT / f"{gguf.stem.replace('-Instruct', '')}.json" for gguf in ggufs]
    for gguf, result in zip(ggufs, results, strict=True):
        flags = ["--model", gguf, "--prompts", 12, "--save", result, *shlex.split(peer_flags.get(gguf.name, ""))]
        run(f"{result.stem}.txt", "serving", workloads, *GGUF_COMPARISONS, *flags)
        run(f"{result.stem}-starting.txt", "starting", gguf)
        run(f"{result.stem}-rows.txt", "rows", gguf)
        run(f"{result.stem}-speculation.txt", "speculation", workloads, "--model", gguf, "--temperatures", 0, 1)
    if ggufs:
        run("corpus-gain.txt", "corpus_gain", workloads, "--model", ggufs[0])
        run("idle.txt", "on_demand", "idle", ggufs[0], EMBEDDER)
        run("idle-neighbours.txt", "on_demand", "neighbours", ggufs[0], EMBEDDER)
        run("disk-cache.txt", "disk_cache", ggufs[0])
        run("priority.txt", "priority", workloads, ggufs[-1])
        run("plot.txt", "plot", *results, "--out", PLOT)
    for model in MODELS:
        name = model.rpartition("/")[2].removesuffix("-Instruct")
        run(f"{name}.jsonl", "answer_corpus", workloads / "math/more-prompts.jsonl", "--model", model)
        flags = ["--model", model, "--answers", OUT / f"{name}.jsonl", "--transformers-tokens", 16]
        run(f"{name}.txt", "serving", workloads, *COMPARISONS, *flags, *shlex.split(peer_flags.get(model, "")))
        run(f"{name}-step.txt", "step", workloads / "spec-bench.jsonl", "--model", model)
    run("load.txt", "serving", workloads, "load", "--rounds", 11)  # The math prompts run out after 11 rounds.
    run("load-step.txt", "step", workloads / "math/requests.jsonl", "--clients", 64, "--count", 1)
    run("in-transformers.txt", "in_transformers", workloads / "spec-bench.jsonl")
    run("embeddings.txt", "embeddings", "accuracy", EMBEDDER)
    run("batching.txt", "batching", workloads)
    run("idle-training.txt", "idle_training", workloads / "math/more-prompts.jsonl")
    run("rounding.txt", "rounding", workloads / "math/requests.jsonl")
    run("drafter.txt", "drafter", workloads, "--source", source)
    run("ingest.txt", "ingest", source)
    run("ingest-scaling.txt", "ingest", source, "--scaling", 10_000_000, 100_000_000)
    run("ingest-document.txt", "ingest", source, "--one-document", 200)
    for module in "sampling", "kv_decode", "kv_index", "kv_socket", "routing", "fairness", "gateway", "soak":
        run(f"{module}.txt", module)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    cyclopts.run(main)
