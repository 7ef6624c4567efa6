"""The time of an engine step under each sampler, against greedy: python -m benchmarks.sampling [--batch 1 8]

The settings take turns step by step, on requests of equal length and without drafts, so only sampling differs.

Measured on two shared virtual cores of an AMD EPYC (Zen 4, AVX-512). Models are SmolLM2-Instruct.

On 135M, at batches of 1 and 8, `top_n_sigma` costs up to 3% more and `top_p` up to 5%. `top_k`, `top_p` and `min_p`
together cost 6% and 20%.
"""

import random
import statistics
import time
from typing import Annotated

import cyclopts

from benchmarks.mesh import SMOLLM
from draftmesh.services.worker.engine.engine import Engine, load_engine
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Sampling

PROMPT = "The old lighthouse keeper had one story that he never told, and it began"
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "temperature 1": Sampling(),
    "top_n_sigma 1": Sampling(top_n_sigma=1),
    "top_n_sigma 5, temperature 10": Sampling(top_n_sigma=5, temperature=10),
    "top_p 0.9": Sampling(top_p=0.9),
    "top_p 0.9, temperature 10": Sampling(top_p=0.9, temperature=10),
    "top_p 0.1, temperature 10": Sampling(top_p=0.1, temperature=10),
    "top_k 50, top_p 0.9, min_p 0.05": Sampling(top_k=50, top_p=0.9, min_p=0.05),
}


def step_times(engine: Engine, prompt_ids: list[int], batch: int, rounds: int) -> dict[str, list[float]]:
    def request(sampling: Sampling, seed: int) -> GenerateRequest:
        steps = rounds * len(SAMPLINGS)
        return GenerateRequest(
            prompt_ids=prompt_ids, max_tokens=steps + 10, ignore_eos=True, seed=seed, sampling=sampling
        )

    sequences = [engine.admit(request(Sampling(), seed), lambda frame: None) for seed in range(batch)]
    for sequence in sequences:
        engine.add(sequence)
    while not all(sequence.output_length for sequence in sequences):
        engine.step()
    times: dict[str, list[float]] = {name: [] for name in SAMPLINGS}
    for turn in range(rounds):
        # In a fixed order, the steps that open a new KV page would always fall to one setting.
        for name, sampling in random.Random(turn).sample(list(SAMPLINGS.items()), len(SAMPLINGS)):
            for index, sequence in enumerate(sequences):
                sequence.sampler = Sampler(request(sampling, turn * batch + index))
            started = time.perf_counter()
            engine.step()
            times[name].append(time.perf_counter() - started)
    for sequence in sequences:
        engine.end(sequence)
    return times


def main(
    *,
    model: str = SMOLLM,
    batch: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (1, 8),
    rounds: int = 40,
) -> None:
    files = open_model(model, weights=True)
    engine = load_engine(files, EngineSettings(draft_tokens=0))
    prompt_ids = files.tokenizer(control_tokens=False).encode(PROMPT).ids
    for size in batch:
        times = step_times(engine, prompt_ids, size, rounds)
        print(f"\nBatch of {size}: median ms per step, and median ratio to the greedy step of the same round")
        for name, own in times.items():
            ratio = statistics.median(step / greedy for step, greedy in zip(own, times["greedy"], strict=True))
            print(f"  {name:34}{statistics.median(own) * 1e3:7.2f}{ratio:8.3f}")


if __name__ == "__main__":
    cyclopts.run(main)
