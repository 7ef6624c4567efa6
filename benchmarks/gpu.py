"""The CUDA kernels beside the GPU's ceilings and transformers: python -m benchmarks.gpu RECORDINGS

Weights are random, so it needs no network. `python -m benchmarks.gpu tokenize WORKLOADS RECORDINGS` makes the file.
"""

import copy
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cyclopts
import numpy as np
import torch

from benchmarks.gpu_replay import Recording, read_recordings, replaying, tokenize
from benchmarks.gpu_shapes import SHAPES, TOY, RandomWeights
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.corpora import CorpusSet
from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.draft.step_cost import StepCost, measure_step_cost
from draftmesh.services.worker.engine.engine import Engine
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.cuda.loading import build_model
from draftmesh.services.worker.runners.cuda.self_check import logits_four_ways
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.runners.torch_device import usable_device
from draftmesh.services.worker.sampling.grammar import GrammarCompiler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.model_files.folder import FolderFiles
from draftmesh.shared.store.base import CorpusKey, Manifest
from draftmesh.shared.wire import GenerateRequest, Sampling

MANIFEST = Manifest(
    key=CorpusKey(model_name="random", name="replay"),
    version="0" * 32,
    **dict.fromkeys(["created", "documents", "tokens", "snapshot_bytes"], 0),
    **dict.fromkeys(["tokens_sha256", "tokenizer_fingerprint", "snapshot_checksum"], ""),
)
GAIN_TARGETS = {"chat": "≥ 2.0x", "math": "≥ 2.7x", "sql": "≥ 3.6x"}
Row = tuple[str, str, str]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    context: int = 1024
    prefill: int = 4096
    nodes: int = 32
    output: int = 192
    """Recorded outputs are cut to this many tokens."""
    requests: int = 10
    """This many requests of each set run one after another."""
    crowds: tuple[int, ...] = (8, 32, 128)
    matrix: int = 8192
    """The side of the square matrices whose products and copies measure the GPU's ceilings."""
    repeats: int = 5


TOY_SIZES = Sizes(context=4, prefill=6, nodes=2, output=3, requests=1, crowds=(2,), matrix=8, repeats=1)


def median_s(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Returns the median time of `call`, after one call to warm up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def ceilings(device: torch.device, dtype: torch.dtype, sizes: Sizes) -> tuple[float, float]:
    """Measures the bytes read plus written per second, and the operations per second. Each timing spans 16 launches."""
    source = torch.randn(16, sizes.matrix, sizes.matrix, device=device, dtype=dtype)
    target = torch.empty_like(source)
    copy_s = median_s(lambda: [target.copy_(source) for _ in source], device, sizes.repeats) / 16
    product_s = median_s(lambda: [torch.mm(m, m.T, out=target[0]) for m in source], device, sizes.repeats) / 16
    return 2 * source.nbytes / copy_s, 2 * sizes.matrix**3 / product_s


def generate_step_s(network: Any, tokens: list[int], sizes: Sizes) -> float:
    """Measures one step of transformers' `generate`, without the prompt's time.

    On a GPU, the static cache makes it compile its step.
    """
    ids = torch.tensor([tokens], device=network.device)

    def seconds(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": "static"}
        return median_s(lambda: network.generate(ids, do_sample=False, **options), network.device, sizes.repeats)

    return (seconds(sizes.output) - seconds(1)) / (sizes.output - 1)


def last_logits(network: Any, tokens: list[int], count: int, dtype: torch.dtype) -> np.ndarray:
    """Returns the last `count` logits in `dtype`.

    Only the parameters change type, because the rotary frequencies must stay in float32.
    """
    own = network.dtype
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    with torch.no_grad():
        logits = network(torch.tensor([tokens], device=network.device), logits_to_keep=count).logits
    for parameter in network.parameters():
        parameter.data = parameter.data.to(own)
    return logits[0].float().cpu().numpy()


class Replay:
    """A new engine, with a set's corpus and with its first `count` prompts in the prefix cache.

    Random tokens go before each prompt, to fill the context. Without a `cost`, every tree has the full size.
    """

    def __init__(
        self,
        model: Runner,
        settings: EngineSettings,
        cost: StepCost | None,
        source: Recording,
        sizes: Sizes,
        count: int,
    ) -> None:
        rng, chosen = random.Random(0), [index % len(source.prompts) for index in range(count)]
        self._outputs = [source.outputs[index][: sizes.output] for index in chosen]
        self._prompts = [
            (rng.choices(range(model.vocab_size), k=sizes.context) + source.prompts[index])[-sizes.context :]
            for index in chosen
        ]
        self.engine = new_engine(replaying(model, self._outputs), settings, cost)
        self.engine.speculator.use_corpora(CorpusSet({MANIFEST: source.corpus()}))
        run(self.engine, [request(prompt, 1, seed) for seed, prompt in enumerate(self._prompts)])

    def step_times(self, *, speculation: bool, together: bool = False) -> list[float]:
        pairs = enumerate(zip(self._prompts, self._outputs, strict=True))
        requests = [request(prompt, len(output), seed, speculation) for seed, (prompt, output) in pairs]
        times, outputs = [], []
        for group in [requests] if together else [[one] for one in requests]:
            own_times, own_outputs = run(self.engine, group)
            times, outputs = times + own_times, outputs + own_outputs
        if outputs != self._outputs:
            raise SystemExit("The engine did not give the recorded outputs.")
        return times

    def gain(self, *, together: bool = False) -> str:
        off, on = (self.step_times(speculation=speculation, together=together) for speculation in (False, True))
        tokens = sum(map(len, self._outputs))
        rates = f"{tokens / sum(on):.0f} against {tokens / sum(off):.0f} tokens/s"
        return f"{sum(off) / sum(on):.2f}x ({rates}, {len(on)} against {len(off)} steps)"


def new_engine(model: Runner, settings: EngineSettings, cost: StepCost | None) -> Engine:
    speculator = Speculator(new_drafter(settings), settings.draft_tokens, copy.deepcopy(cost))
    grammars = GrammarCompiler(FolderFiles(Path()), model.vocab_size, frozenset())  # No request here has a grammar.
    return Engine(model, speculator, grammars, frozenset(), settings)


def request(prompt: list[int], count: int, seed: int = 0, speculation: bool = False) -> GenerateRequest:
    greedy = Sampling(temperature=0)
    return GenerateRequest(prompt_ids=prompt, max_tokens=count, seed=seed, sampling=greedy, speculation=speculation)


def run(engine: Engine, requests: list[GenerateRequest]) -> tuple[list[float], list[list[int]]]:
    """Runs the requests together, and returns each step's time and each request's output."""
    frames, times = [[] for _ in requests], []
    for one, own in zip(requests, frames, strict=True):
        engine.add(engine.admit(one, own.append))
    while not engine.idle:
        started = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - started)
    return times, [[token for frame in own for token in frame.tokens] for own in frames]


def measure(
    shape: dict[str, Any], sets: dict[str, Recording], device: torch.device, dtype: torch.dtype, sizes: Sizes
) -> Iterator[Row]:
    bytes_per_s, operations_per_s = ceilings(device, dtype, sizes)
    yield "Copy bandwidth", f"{bytes_per_s / 1e9:.0f} GB/s", ""
    yield "Matrix products", f"{operations_per_s / 1e12:.1f} TFLOPS", ""

    weights, rng = RandomWeights(shape, device, dtype), random.Random(0)
    config, read_bytes, operations = weights.config, weights.step_bytes(), weights.prefill_operations(sizes.prefill)
    tokens, checked = rng.choices(range(config.vocab_size), k=sizes.context), min(16, sizes.context // 2)
    reference, theirs = (last_logits(weights.network, tokens, checked, kind) for kind in (torch.float32, dtype))
    weights.network.cpu()  # The KV cache needs the GPU's memory.
    gc.collect()
    length = max(sizes.prefill + 1, sizes.context + sizes.output + sizes.nodes)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * dtype.itemsize
    cached_tokens = max(sizes.crowds) * (sizes.context + sizes.output + sizes.nodes + 32) + length
    settings = EngineSettings(
        draft_tokens=sizes.nodes,
        max_batch_tokens=sizes.prefill,
        max_model_len=length,
        max_running=max(sizes.crowds),
        kv_cache_gb=token_bytes * cached_tokens / 2**30,
    )
    model = build_model(config, weights, settings, device, dtype)
    ours, *others = logits_four_ways(model, tokens, checked, 3).values()
    same = all(ours.tobytes() == other.tobytes() for other in others)
    yield "Logits alone, in a tree, in a batch, prefilled", "bit-identical" if same else "DIFFERENT", "bit-identical"
    our_error, their_error = (np.linalg.norm(x - reference) / np.linalg.norm(reference) for x in (ours, theirs))
    yield "Logits' relative error against float32", f"{our_error:.2e}", f"≤ transformers' {their_error:.2e}"

    first = next(iter(sets.values()))
    full = Replay(model, settings, None, first, sizes, 1)
    plain_s, floor_s = statistics.median(full.step_times(speculation=False)), read_bytes / bytes_per_s
    yield "A plain step, against the floor", f"{plain_s / floor_s:.2f}x ({1000 * plain_s:.2f} ms)", "≤ 1.25x"
    times = full.step_times(speculation=True)
    nodes = full.engine.counts.rows["draft"] / len(times)
    yield f"A step with {nodes:.1f} nodes, against plain", f"{statistics.median(times) / plain_s:.2f}x", "≤ 1.15x"

    engine = new_engine(model, settings, None)
    prompts = (rng.choices(range(config.vocab_size), k=sizes.prefill) for _ in range(sizes.repeats))
    prefill_s = statistics.median(sum(run(engine, [request(prompt, 1)])[0]) for prompt in prompts)
    share = operations / prefill_s / operations_per_s
    yield (
        f"Prefill of {sizes.prefill} tokens, of the products' rate",
        f"{share:.0%} ({1000 * prefill_s:.0f} ms)",
        "≥ 55%",
    )

    cost = measure_step_cost(model, sizes.prefill)
    for name, source in sets.items():
        gain = Replay(model, settings, cost, source, sizes, sizes.requests).gain()
        yield f"On against off, one request, {name}", gain, GAIN_TARGETS.get(name, "")
    for crowd in sizes.crowds:
        gain = Replay(model, settings, cost, first, sizes, crowd).gain(together=True)
        yield f"On against off, {crowd} requests, {next(iter(sets))}", gain, "≥ 0.97x"

    del model, engine, full  # Compiling takes longest, so it comes last.
    gc.collect()
    generate_s = generate_step_s(weights.network.to(device), tokens, sizes)
    yield "A plain step, against `generate`", f"{plain_s / generate_s:.2f}x (of {1000 * generate_s:.2f} ms)", "< 1x"


app = cyclopts.App(help=__doc__)
app.command(tokenize)


@app.default
def main(recordings: Path, *, shape: Literal[*SHAPES] = "llama-3.1-8b", device: str = "cuda") -> None:
    """With --device cpu it rehearses on a toy shape, and needs TRITON_INTERPRET=1."""
    try:
        torch_device = usable_device(device)
    except DraftmeshError as error:
        raise SystemExit(str(error)) from None
    sets, is_real = read_recordings(recordings), torch_device.type == "cuda"
    subject = f"{shape} on {torch.cuda.get_device_name(torch_device)}" if is_real else "A rehearsal"
    print(f"{subject}, torch {torch.__version__}\n\n| Measure | Result | Target |\n|---|---|---|")
    if is_real:
        rows = measure(SHAPES[shape], sets, torch_device, torch.bfloat16, Sizes())
    else:
        rows = measure(
            TOY,
            {name: each.folded(TOY["vocab_size"]) for name, each in sets.items()},
            torch_device,
            torch.float16,
            TOY_SIZES,
        )
    with Stream(torch_device).current():
        for row in rows:
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    app()
