"""The time of a forward pass on a CPU, by its number of rows: python -m benchmarks.rows MODEL [INSTRUCTION_SET...]

A pass verifies a chain of drafted tokens behind a prompt, so every row gets logits. Row counts and instruction sets
take turns. A cell has the median milliseconds, and in brackets their ratio to those of the first row count.
"""

import random
import statistics
import time
from collections import defaultdict

import cyclopts

from draftmesh.cython_ext.cpu.program import instruction_sets
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 96)


def pass_s(model: Runner, length: int, cached: int, trunk: int, nodes: int = 0) -> float:
    """Times one pass over random tokens, in a sequence with room for `length`. The nodes form a chain."""
    tokens, pages = random.choices(range(model.vocab_size), k=trunk + nodes), range(pages_for(length))
    batch = Batch(len(pages))
    batch.add(pages, cached, tokens[:trunk], tokens[trunk:], range(-1, nodes - 1), outputs=nodes + 1)
    started = time.perf_counter()
    model.run(batch)
    return time.perf_counter() - started


def main(
    model: str,
    *sets: str,
    rows: tuple[int, ...] = ROWS,
    context: int = 256,
    rounds: int = 9,
    threads: int | None = None,
) -> None:
    """Parameters
    ----------
    sets
        Values of --instruction-set; by default the best that this processor has.
    """
    files, length = open_model(model, weights=True), context + max(rows)
    models: dict[str, Runner] = {}
    for name in sets or instruction_sets()[:1]:
        settings = EngineSettings(device="cpu", instruction_set=name, threads=threads, max_batch_tokens=max(16, length))  # type: ignore[arg-type]
        models[name] = load_model(files, settings)
        pass_s(models[name], length, 0, context)
    times_s = defaultdict(list)
    for _ in range(rounds):
        for count in rows:
            for name, runner in models.items():
                times_s[name, count].append(pass_s(runner, length, context, 1, count - 1))
    print("| Rows |", " | ".join(map(str, rows)), "|")
    print("|---" * (len(rows) + 1) + "|")
    for name in models:
        medians = [statistics.median(times_s[name, count]) for count in rows]
        print(f"| {name} |", " | ".join(f"{1000 * each:.1f} ({each / medians[0]:.2f})" for each in medians), "|")


if __name__ == "__main__":
    cyclopts.run(main)
