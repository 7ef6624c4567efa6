"""Checking the kernels on this GPU, with this model's first layers, before anything depends on them.

It runs in a child process, because after a CUDA fault a process cannot use the GPU again, even through plain torch.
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

from draftmesh.cython_ext.sampling.logits import noise_key, sample_token
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.errors import FailedCheckError, UnsupportedModelError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.base import DeviceSampling, Edits, Runner
from draftmesh.services.worker.runners.batch import Batch, Floats, pages_for
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.runners.cuda.kernels import CudaKernels
from draftmesh.services.worker.runners.cuda.reference import TorchKernels
from draftmesh.services.worker.runners.cuda.runner import CudaRunner
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.runners.cuda.support import require_supported
from draftmesh.services.worker.runners.output import DeviceSamples
from draftmesh.services.worker.settings import BatchSizes
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.convention import Convention
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.wire import GenerateRequest, Sampling

_LAYERS, _VOCABULARY = 2, 4096
_MOST_ERROR = 2  # The logits may be off by this many epsilons of their type, relative to their norm.
_TIMEOUT_S = 300  # The first start compiles every kernel.


class Lengths(NamedTuple):
    """The sizes of the check's inputs.

    The defaults reach every tiling of the products, and every split of attention's keys.
    """

    text: int = 600
    window: int = 70
    compared: int = 12
    company: int = 130


SHORT = Lengths(7, 3, 2, 2)
"""These lengths are short enough for Triton's interpreter."""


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
    weight_files: WeightFiles,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None = None,
    lengths: Lengths = Lengths(),  # noqa: B008
) -> None:
    """Checks the kernels on the model's first layers, and raises a `DraftmeshError` that says what is wrong."""
    divisors, weights = rope_divisors(config, weight_files), _FirstLayers(weight_files, config.vocab_size)
    config = _shortened(config, lengths.window)
    tokens = random.Random(0).choices(range(config.vocab_size), k=lengths.text)
    expected = (
        Decoder(config, weights, TorchKernels(config, tokens, device, dtype, divisors), quantize)
        .forward()
        .cpu()
        .numpy()
    )

    kernels = CudaKernels(config, max(lengths.text, lengths.company + 2 * lengths.compared), device, dtype, divisors)
    network = Decoder(config, weights, kernels, quantize)
    capacity = Capacity(2 * pages_for(2 * lengths.text), lengths.text)
    runner = CudaRunner(network, kernels, Stream(device), capacity, BatchSizes(len(kernels.logits), sequences=2))
    ways = logits_four_ways(runner, tokens, lengths.compared, lengths.company)
    prefilled, expected = ways.pop("prefilled"), expected[-lengths.compared :]
    error = np.linalg.norm(prefilled - expected) / np.linalg.norm(expected)
    if not error <= _MOST_ERROR * torch.finfo(dtype).eps:
        raise DraftmeshError(f"their logits are {error:.1%} off plain torch's.")
    for way, logits in ways.items():
        if logits.tobytes() != prefilled.tobytes():
            raise DraftmeshError(f"a token's logits {way} differ from those that it has in a prompt.")

    _check_sampling(runner, tokens, prefilled[-1])


def _check_sampling(runner: Runner, tokens: list[int], logits: Floats) -> None:
    """Compares the device's sampler with the host's, under a bias, a penalty and a mask.

    `logits` are those of the last token.
    """
    edited, (bias, repetition, subtracted) = np.argsort(-logits)[:8], np.array([0.5, 1.5, 1], np.float32)
    none = np.empty((1, 0, 3), np.float32)
    edits = Edits(
        shared_tokens=edited,
        shared_values=np.tile([bias, repetition, subtracted], (len(edited), 1)),
        varying_tokens=edited[:0],
        varying_values=none,
        masks=[b"\x55" * len(logits)],  # This mask allows the even tokens.
    )
    logits = logits.copy()
    biased = logits[edited] + bias
    logits[edited] = np.where(biased > 0, biased / repetition, biased * repetition) - subtracted
    logits[1::2] = -np.inf
    batch, likeliest, cutoff = Batch(pages_for(len(tokens))), int(logits.argmax()), float(np.sort(logits)[-20])
    batch.add(range(batch.pages_stride), len(tokens) - 1, tokens[-1:], outputs=1)
    for seed in range(3):  # Seed 0 gives temperature 0, which is greedy.
        sampling = Sampling(temperature=2 * seed, top_k=20, top_p=0.9)
        request = GenerateRequest(prompt_ids=tokens, max_tokens=1, seed=seed, sampling=sampling)
        key = noise_key(seed, 0, 0)
        expected = sample_token(logits, likeliest, cutoff, 2 * seed, 0.9, 0, key) if seed else likeliest
        [sampled] = runner.run(batch, [DeviceSampling(request, edits)].__getitem__).sequences
        if not isinstance(sampled, DeviceSamples) or sampled.tokens != [expected]:
            raise DraftmeshError("they sample another token than the host does.")


def logits_four_ways(runner: Runner, tokens: list[int], count: int, company: int) -> dict[str, Floats]:
    """Computes the logits of the last `count` tokens prefilled, alone, in a tree and in a batch.

    The tree has a wrong sibling beside each token, and the batch has `company` other rows.
    """
    cached, tail = len(tokens) - count, tokens[-count:]
    pages = range(pages_for(len(tokens) + count))

    def run(start: int, trunk: list[int], *tree: list[int], outputs: int, others: int = 0) -> Floats:
        batch = Batch(len(pages))
        if others:
            batch.add(range(len(pages), len(pages) + pages_for(others)), 0, tokens[:others], outputs=0)
        batch.add(pages, start, trunk, *tree, outputs=outputs)
        return runner.run(batch).logits

    nodes = [node for token in tail[1:] for node in (0, token)]
    parents = [index // 2 * 2 - 1 for index in range(len(nodes))]
    return {
        "prefilled": run(0, tokens, outputs=count),
        "alone": np.concatenate([run(cached + index, [token], outputs=1) for index, token in enumerate(tail)]),
        "in a tree": run(cached, tail[:1], nodes, parents, outputs=1 + len(nodes))[::2],
        "in a batch": run(cached, tail, outputs=count, others=company),
    }


def rope_divisors(config: DecoderConfig, weight_files: WeightFiles) -> NDArray[Any] | None:
    return weight_files.rope_divisors(config.rope.rotated(config.head_dim) // 2, long=False)


def _shortened(config: DecoderConfig, window: int) -> DecoderConfig:
    """Cuts the model down to a few layers and tokens.

    The first layer gets a short sliding window, and the second full attention.
    """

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


class _FirstLayers(WeightFiles):
    """The model's weights, with only the first rows of the vocabulary's matrices. Unread tensors are not an error."""

    def __init__(self, whole: WeightFiles, vocab_size: int) -> None:
        self._whole, self._vocab_size = whole, vocab_size

    def convention(self, config: DecoderConfig) -> Convention:
        return self._whole.convention(config)

    def __contains__(self, name: str) -> bool:
        return name in self._whole

    def read(self, name: str, *shape: int) -> Weight:
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            return self._whole.read(name, self._vocab_size, shape[1]).take(slice(shape[0]))
        return self._whole.read(name, *shape)


class _RandomWeights(WeightFiles):
    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Weight:
        values = np.random.default_rng(list(name.encode())).normal(0, shape[-1] ** -0.5, shape)
        return Weight.of(values + (len(shape) == 1))


def _subject(files: ModelFiles) -> tuple[DecoderConfig, WeightFiles]:
    """Returns the model to check.

    If the model uses only the attention kernel, a random Llama with the same heads takes its place.
    """
    try:
        require_supported(config := read_config(files.config))
    except UnsupportedModelError:
        own = files.config.get("text_config") or files.config
        heads = {key: own.get(key) for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")}
        sizes = {
            "vocab_size": 256,
            "intermediate_size": 128,
            "num_hidden_layers": _LAYERS,
            "max_position_embeddings": 4096,
        }
        return read_config({"model_type": "llama"} | heads | sizes), _RandomWeights()
    return config, open_weights(files)


def _main(model_path: str, device: str, quantize: str) -> None:
    try:
        files = open_model(model_path, weights=True)
        dtype = torch.float16 if device == "cpu" else torch.bfloat16  # Triton's interpreter lacks bfloat16.
        check(*_subject(files), torch.device(device), dtype, quantize or None, SHORT if device == "cpu" else Lengths())
    except Exception as error:
        print(error if isinstance(error, DraftmeshError) else f"{type(error).__name__}: {str(error)[:300]}")
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
