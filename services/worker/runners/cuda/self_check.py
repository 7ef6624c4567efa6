"""Checking the kernels on this card, with this model's first layers, before anything depends on them.

It runs in a child process, because after a CUDA fault a process can use the card no more, not even through plain torch.
"""

import random
import subprocess
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.config import DecoderConfig
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.errors import FailedCheckError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.models.specs import AttentionSpec
from draftmesh.services.worker.runners.base import Capacity, DeviceSamples, Floats, Forward
from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.cuda.kernels import CudaKernels
from draftmesh.services.worker.runners.cuda.reference import TorchKernels
from draftmesh.services.worker.runners.cuda.runner import Runner
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.weights import open_checkpoint
from draftmesh.services.worker.weights.base import Checkpoint, Weight
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Sampling

_LAYERS, _VOCABULARY = 2, 4096
_MOST_ERROR = 8  # In roundings of the type, relative to the logits' norm.
_TIMEOUT_S = 300  # The first start compiles every kernel.


class Lengths(NamedTuple):
    """The defaults reach every tiling of the products, and every split of attention's keys."""

    text: int = 600
    window: int = 70
    compared: int = 12
    company: int = 130


def require_sound_kernels(model_path: str, device: str, quantize: str | None) -> None:
    command = [sys.executable, "-P", "-m", __name__, model_path, device, quantize or ""]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise FailedCheckError(f"The CUDA kernels' check did not end within {_TIMEOUT_S} s.") from None
    if child.returncode:
        cause = child.stdout.strip() or f"it crashed with status {child.returncode}. {child.stderr[-300:].strip()}"
        raise FailedCheckError(f"The CUDA kernels failed their check on {device}: {cause}")


def check(
    config: DecoderConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None = None,
    lengths: Lengths = Lengths(),  # noqa: B008
) -> None:
    """Raises a `DraftmeshError` that says what is wrong."""
    divisors, weights = rope_divisors(config, checkpoint), _FirstLayers(checkpoint, config.vocab_size)
    config = _shortened(config, lengths.window)
    tokens = random.Random(0).choices(range(config.vocab_size), k=lengths.text)
    expected = (
        Decoder(config, weights, TorchKernels(config, tokens, device, divisors), quantize).forward().cpu().numpy()
    )

    kernels = CudaKernels(config, max(lengths.text, lengths.company + 2 * lengths.compared), device, dtype, divisors)
    network = Decoder(config, weights, kernels, quantize)
    kernels.allocate_cache(Capacity(2 * pages_for(2 * lengths.text), lengths.text), max_sequences=2)
    runner = Runner(network, kernels, Stream(device))
    ways = logits_four_ways(runner.forward, tokens, lengths.compared, lengths.company)
    prefilled, expected = ways.pop("prefilled"), expected[-lengths.compared :]
    error = np.linalg.norm(prefilled - expected) / np.linalg.norm(expected)
    if not error <= _MOST_ERROR * torch.finfo(dtype).eps:
        raise DraftmeshError(f"their logits are {error:.1%} off plain torch's.")
    for way, logits in ways.items():
        if logits.tobytes() != prefilled.tobytes():
            raise DraftmeshError(f"a token's logits {way} differ from those that it has in a prompt.")

    batch = Batch(pages_for(lengths.text))
    batch.add(range(batch.pages_stride), lengths.text - 1, tokens[-1:], outputs=1)
    [sampled] = runner.forward_and_sample(
        batch, [GenerateRequest(prompt_ids=tokens, max_tokens=1, sampling=Sampling(temperature=0))]
    )
    if not isinstance(sampled, DeviceSamples) or sampled.tokens != [prefilled[-1].argmax()]:
        raise DraftmeshError("the sampler did not choose the likeliest token.")


def logits_four_ways(forward: Forward, tokens: list[int], count: int, company: int) -> dict[str, Floats]:
    """Those of the last `count` tokens. The tree has a decoy beside each, and the batch `company` other rows."""
    cached, tail = len(tokens) - count, tokens[-count:]
    pages = range(pages_for(len(tokens) + count))

    def run(start: int, trunk: list[int], *tree: list[int], outputs: int, others: int = 0) -> Floats:
        batch = Batch(len(pages))
        if others:
            batch.add(range(len(pages), len(pages) + pages_for(others)), 0, tokens[:others], outputs=0)
        batch.add(pages, start, trunk, *tree, outputs=outputs)
        return forward(batch).copy()

    nodes = [node for token in tail[1:] for node in (0, token)]
    parents = [index // 2 * 2 - 1 for index in range(len(nodes))]
    return {
        "prefilled": run(0, tokens, outputs=count),
        "alone": np.concatenate([run(cached + index, [token], outputs=1) for index, token in enumerate(tail)]),
        "in a tree": run(cached, tail[:1], nodes, parents, outputs=1 + len(nodes))[::2],
        "in a batch": run(cached, tail, outputs=count, others=company),
    }


def rope_divisors(config: DecoderConfig, checkpoint: Checkpoint) -> NDArray[Any] | None:
    return checkpoint.rope_divisors(config.rope.rotated(config.head_dim) // 2, long=False)


def _shortened(config: DecoderConfig, window: int) -> DecoderConfig:
    """Few layers and tokens. The first layer slides over a short window, and the second over none."""

    def mixer(_: object, layer: int) -> AttentionSpec:
        spec = config.mixer(layer)
        assert isinstance(spec, AttentionSpec)
        return replace(spec, window=None if layer else window)

    kind = msgspec.defstruct(
        "Shortened", [], bases=(type(config),), namespace={"mixer": mixer, "__post_init__": lambda _: None}
    )
    sizes = {
        "num_hidden_layers": min(_LAYERS, config.num_hidden_layers),
        "vocab_size": min(_VOCABULARY, config.vocab_size),
    }
    shortened = kind(**msgspec.structs.asdict(config) | sizes)
    assert isinstance(shortened, DecoderConfig)
    return shortened


class _FirstLayers(Checkpoint):
    """Has the first rows of the vocabulary's matrices, and does not mind that most tensors stay unread."""

    def __init__(self, whole: Checkpoint, vocab_size: int) -> None:
        self._whole, self._vocab_size, self.is_converted = whole, vocab_size, whole.is_converted

    def __contains__(self, name: str) -> bool:
        return name in self._whole

    def read(self, name: str, *shape: int) -> Weight:
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            return self._whole.read(name, self._vocab_size, shape[1]).take(slice(shape[0]))
        return self._whole.read(name, *shape)


def _main(model_path: str, device: str, quantize: str) -> None:
    try:
        files = open_model(model_path, weights=True)
        check(read_config(files.config), open_checkpoint(files), torch.device(device), torch.bfloat16, quantize or None)
    except Exception as error:
        print(error if isinstance(error, DraftmeshError) else f"{type(error).__name__}: {str(error)[:300]}")
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
