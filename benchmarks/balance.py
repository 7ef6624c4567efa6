"""How evenly a pass would occupy many threads: python -m benchmarks.balance MODEL

It needs one core. It runs the tasks that N threads would share, times each, and then deals those times to N imagined
threads as the pool does. For each operation it prints the tasks in one layer, and the imbalance: the operation's time
over a perfect share of its work, so 1.00 is even. The last line is that ratio for the whole pass.

Barriers and memory bandwidth are left out, so a real machine scales less well than this says.

That ratio on Zen 5 with --context 1024, for SmolLM2-1.7B and for granite-3.1-1b-a400m, both in Q4_K_M:

    Rows  8 threads  16         64
    384   1.01/1.03  1.03/1.08  1.12/1.27
    1     1.07/1.18  1.17/1.43  1.83/3.39

Decoding gives a thread at least 32 outputs of a matrix on AVX-512, so a model with a hidden size of 2,048 cannot use
more than 64.
"""

import heapq
from collections import defaultdict
from pathlib import Path

import cyclopts
import numpy as np
from rich.console import Console
from rich.table import Table

from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels
from draftmesh.services.worker.runners.cpu.loading import load_cpu_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model


def elapsed_s(tasks_s: np.ndarray, threads: int) -> float:
    """Each thread works through its own range, and then through what is left of the ranges after it."""
    starts = [-(-len(tasks_s) * thread // threads) for thread in range(threads + 1)]
    next_task, free, end_s = starts[:-1], [(0.0, 0, thread) for thread in range(threads)], 0.0
    while free:
        now_s, turn, thread = heapq.heappop(free)
        owner, end_s = (thread + turn) % threads, max(end_s, now_s)
        if next_task[owner] < starts[owner + 1]:
            heapq.heappush(free, (now_s + tasks_s[next_task[owner]], turn, thread))
            next_task[owner] += 1
        elif turn + 1 < threads:
            heapq.heappush(free, (now_s, turn + 1, thread))
    return end_s


def measure(kernels: CpuKernels, batch: Batch, threads: int, rounds: int) -> dict[str, tuple[int, float, float]]:
    """Returns for each kind of operation its usual number of tasks, their total seconds, and the elapsed seconds."""
    views = [batch.view(window=window, outputs_only=outputs_only) for window, outputs_only, *_ in kernels._plans]
    runs = [kernels._program.time_tasks(batch, views, threads) for _ in range(rounds)]
    timings = defaultdict(list)
    for repeats in zip(*runs, strict=True):
        if len(tasks_s := np.min([np.diff(marks) for _, marks in repeats], axis=0)):
            timings[repeats[0][0]].append((len(tasks_s), tasks_s.sum(), elapsed_s(tasks_s, threads)))
    return {name: (int(np.median(own, axis=0)[0]), *np.sum(own, axis=0)[1:]) for name, own in timings.items()}


def report(title: str, by_threads: dict[int, dict[str, tuple[int, float, float]]]) -> Table:
    table = Table("operation", "of the work", *(f"{threads}: tasks, imbalance" for threads in by_threads), title=title)
    most = by_threads[max(by_threads)]
    work_s = sum(total_s for _, total_s, _ in most.values())
    for name, (_, total_s, _) in most.items():
        cells = (
            f"{own[name][0]}, {own[name][2] * threads / own[name][1]:.2f}" if name in own else ""
            for threads, own in by_threads.items()
        )
        table.add_row(name, f"{total_s / work_s:.1%}", *cells)
    sums = {threads: np.sum(list(own.values()), axis=0) for threads, own in by_threads.items()}
    table.add_row("pass", "", *(f"{own[2] * threads / own[1]:.2f}" for threads, own in sums.items()))
    return table


def main(
    model: Path,
    *,
    threads: tuple[int, ...] = (8, 16, 64),
    rows: tuple[int, ...] = (1, 8, 384),
    context: int = 2048,
    rounds: int = 3,
) -> None:
    """Parameters
    ----------
    rows
        The new tokens of a pass. Up to 64 are a drafted chain, which all get logits; more are part of a prompt.
    context
        The tokens before them. Their keys and values are never computed, so they are read faster than real ones.
    """
    settings = EngineSettings(threads=1, mtp=False, max_batch_tokens=max(16, *rows))
    runner = load_cpu_model(open_model(str(model)), settings)
    for count in rows:
        tokens = np.random.default_rng(0).integers(runner.vocab_size, size=count).tolist()
        pages, trunk = range(pages_for(context + count)), 1 if count <= 64 else count
        batch, nodes = Batch(len(pages)), count - trunk
        batch.add(pages, context, tokens[:trunk], tokens[trunk:], range(-1, nodes - 1), outputs=nodes + 1)
        runner.run(batch)
        by_threads = {each: measure(runner.kernels, batch, each, rounds) for each in threads}
        Console().print(report(f"{count} rows after {context} tokens", by_threads))


if __name__ == "__main__":
    cyclopts.run(main)
