"""A pass of Gemma 4's assistant with and without its centroids: python -m benchmarks.centroids

The weights are random, in the shapes of E2B's assistant and in 4 bits. The two take turns pass by pass.

On two shared Zen 5 cores, a pass is about twice as fast with the centroids.
"""

import statistics
import time

import cyclopts
import msgspec
import numpy as np

from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.cpu.cache import Cache
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels
from draftmesh.services.worker.runners.cpu.loading import instruction_set_for
from draftmesh.services.worker.runners.cpu.published_heads import AssistantRunner
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.shared.model_files.families.gemma import Gemma4Config
from draftmesh.shared.model_files.families.gemma4_assistant import Gemma4AssistantConfig

SERVED_SIZE, EMBEDDED_TOKENS = 1536, 1024
E2B_ASSISTANT = {
    "vocab_size": 262144,
    "hidden_size": 256,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "backbone_hidden_size": SERVED_SIZE,
    "served_layers": (2, 3),
}


class RandomWeights(WeightFiles):
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, *shape: int) -> Weight:
        if name.endswith("token_ordering"):
            return Weight("I64", shape, self._rng.permutation(shape[0]))
        if len(shape) == 1:
            return Weight.of(np.ones(shape, np.float32))
        blocks = self._rng.integers(0, 256, (shape[0], shape[1] // 32, 18), np.uint8)
        blocks[..., :2] = np.array([0.01], np.float16).view(np.uint8)
        return Weight("Q4_0", shape, blocks.reshape(shape[0], -1))


def assistant(settings: EngineSettings, *, centroids: bool) -> AssistantRunner:
    fields = Gemma4AssistantConfig.normalize(E2B_ASSISTANT | {"use_ordered_embeddings": centroids})
    config, weights = msgspec.convert(fields, Gemma4AssistantConfig), RandomWeights()
    cache = Cache(msgspec.convert(fields, Gemma4Config), settings, np.int16)
    kernels = CpuKernels(config, weights, settings, instruction_set_for(settings), quantized=True, borrowed=cache)
    load = Loader(config, weights, kernels)
    return AssistantRunner(load, kernels, config, load.linear("embedding", EMBEDDED_TOKENS, SERVED_SIZE))


def main(*, context: int = 512, rounds: int = 100, threads: int | None = None) -> None:
    settings, rng = EngineSettings(threads=threads).for_proposer(), np.random.default_rng(0)
    runners = [assistant(settings, centroids=centroids) for centroids in (False, True)]
    for nodes in (1, 4):
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            batch = Batch(pages_for(context))
            for token in rng.integers(EMBEDDED_TOKENS, size=nodes).tolist():
                batch.add(range(batch.pages_stride), context - 1, [token], outputs=1)
            batch.input_hidden = rng.standard_normal((nodes, SERVED_SIZE), np.float32)
            for runner, own in zip(runners, times, strict=True):
                started = time.perf_counter()
                runner.guess(batch)
                own.append(time.perf_counter() - started)
        whole, clustered = (1000 * statistics.median(own) for own in times)
        print(
            f"{nodes} nodes: {whole:.2f} ms for all tokens, {clustered:.2f} ms by centroids, {whole / clustered:.1f}x"
        )


if __name__ == "__main__":
    cyclopts.run(main)
