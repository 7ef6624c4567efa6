"""A whole model on the kernels: a tiny one under the interpreter, and real shapes on a GPU."""

import copy
import random

import numpy as np
import pytest
import torch

from benchmarks.gpu_shapes import SHAPES, RandomWeights
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.runners.batch import Batch, pages_for, slot_of
from draftmesh.services.worker.runners.cache_plan import Capacity
from draftmesh.services.worker.runners.cuda.kernels import CudaKernels

TINY = {"vocab_size": 101, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "head_dim": 16}
TINY |= {"num_attention_heads": 3, "num_key_value_heads": 1, "initializer_range": 0.1}
WINDOWED = {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(("shape", "options"), [("llama-3.1-8b", {}), ("qwen3-0.6b", WINDOWED)], ids=["llama", "qwen3"])
@torch.inference_mode()
def test_logits_are_right_and_the_same_however_they_are_computed(device, dtype, shape, options):
    real = device.type == "cuda"
    weights = RandomWeights(SHAPES[shape] | options | ({"num_hidden_layers": 4} if real else TINY), device, dtype)
    for parameter in weights.network.parameters():
        if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide their absence.
            parameter += 0.2 * torch.randn_like(parameter)
    length = 1026 if real else 10
    kernels = CudaKernels(weights.config, 2048 if real else 24, device, dtype)
    llama = Decoder(weights.config, weights, kernels)
    pages = pages_for(length + 8)
    kernels.allocate_cache(Capacity(2 * pages, length), max_sequences=2)
    kernels.cache.fill_(torch.nan)

    def forward(batch, padding=0):
        flat = np.zeros(kernels.layout.size, np.int32)
        kernels.layout.fill(batch, flat)
        kernels.inputs.copy_(torch.from_numpy(flat))
        kernels.begin(len(batch.tokens) + padding)
        return llama.forward().values[: len(batch.output_rows)].clone()

    rng = random.Random(0)
    tokens = [rng.randrange(100) for _ in range(length)]
    first, second = range(pages), range(2 * pages - 1, pages - 1, -1)
    batch = Batch(pages)
    batch.add(first, 0, tokens, outputs=length)
    prefilled = forward(batch)

    ids = torch.tensor([tokens], device=device)
    exact = copy.deepcopy(weights.network).float()(ids).logits[0]
    assert (prefilled - exact).norm() <= (weights.network(ids).logits[0] - exact).norm()

    # The text again on other pages, with its end hidden in a tree, beside the first sequence's last token.
    *trunk, a, b, c, last = tokens
    batch = Batch(pages)
    batch.add(first, length - 1, [last], outputs=1)
    batch.add(second, 0, trunk, [100, a, b, 100, c], [-1, -1, 1, 1, 2], outputs=6)
    assert torch.equal(forward(batch, padding=7)[[1, 3, 4, 6, 0]], prefilled[-5:])

    moves = [slot_of(second, len(trunk) + index) for move in [(1, 0), (2, 1), (4, 2)] for index in move]
    batch = Batch(pages, moves)
    batch.add(second, length - 1, [last], outputs=1)
    assert torch.equal(forward(batch), prefilled[-1:])
