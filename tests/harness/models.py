"""Tiny random models, and the slow, obvious way to run one."""

import copy
import random

import numpy as np
import pytest

from benchmarks.tiny_model import write_tiny_model
from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model

VOCABULARY = 101
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Saves a random model of a transformers type and gives its folder. No size is a whole number of panels."""

    def save(model_type="llama", *, dtype="bfloat16", shard_bytes=10**9, **overrides):
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **_SIZES | overrides)
        network = transformers.AutoModelForCausalLM.from_config(config)
        for name, tensor in network.state_dict().items():
            if name.endswith("A_log"):  # At its usual start, a state forgets within a token or two.
                tensor -= 5
            if (
                tensor.ndim == 1 or tensor.std() == 0
            ):  # Norms start at one and biases at zero, which hides their absence.
                tensor += 0.2 * torch.randn_like(tensor)
        folder = tmp_path_factory.mktemp(model_type)
        network.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_bytes)
        return folder

    return save


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("chat"))


def transformers_logits(folder, sequences):
    """Returns logits [position, vocabulary] for each list of tokens, from transformers' eager attention in float32."""
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.inference_mode():
        return [network(torch.tensor([tokens])).logits[0].numpy() for tokens in sequences]


def prefilled_logits(model, tokens, chunk=128):
    """Returns a runner's logits [position, vocabulary], prefilled in chunks on the first pages of its cache."""
    pages = range(pages_for(len(tokens)))
    rows = []
    for start in range(0, len(tokens), chunk):
        batch, trunk = Batch(len(pages)), tokens[start : start + chunk]
        batch.add(pages, start, trunk, outputs=len(trunk))
        rows.append(model.run(batch).logits)
    return np.concatenate(rows)


def load(folder, hidden_layers=(), **settings):
    settings = EngineSettings(kv_cache_gb=0.2, max_batch_tokens=512, **settings)
    return load_model(open_model(str(folder)), settings, hidden_layers)


def patched(runner, **methods):
    """A copy of the runner, on the same weights and cache, with some methods replaced."""
    runner = copy.copy(runner)
    vars(runner).update(methods)
    return runner


def random_tokens(rng, count):
    return [rng.randrange(VOCABULARY) for _ in range(count)]


def random_trees(model, rng):
    """Verifies a tree for each of several requests in one batch, on shuffled pages. Gives (path, logits) per row."""
    free = rng.sample(range(100), 100)
    batch, paths = Batch(40), []
    for state in range(rng.randint(1, 3)):
        # Lengths just short of a split or a page make trees straddle those boundaries.
        prompt = random_tokens(rng, rng.choice([1, 14, 125, 128, 254, rng.randint(2, 300)]))
        nodes = random_tokens(rng, rng.choice([0, 3, 40]))
        parents = [rng.choice([node - 1, rng.randrange(-1, node)]) for node in range(len(nodes))]
        pages = [free.pop() for _ in range(pages_for(len(prompt) + len(nodes)))]
        cached = max(0, len(prompt) - rng.choice([1, 1, 20]))
        if cached:
            prefill = Batch(40)
            prefill.add(pages, 0, prompt[:cached], outputs=0, state=state)
            model.run(prefill)
        batch.add(pages, cached, prompt[cached:], nodes, parents, outputs=len(nodes) + 1, state=state)
        own = [prompt]
        for token, parent in zip(nodes, parents, strict=True):
            own.append([*own[parent + 1], token])
        paths += own
    return paths, model.run(batch).logits


def assert_same_bits(path, thread_counts=(1, 2, 5), **settings):
    """Asserts that a token's logits are equal prefilled, decoded, in a tree, in a batch and after a cached prefix."""
    alone, rng = load(path, threads=1, **settings), random.Random(1)
    for threads in thread_counts:
        model, tokens = load(path, threads=threads, **settings), random_tokens(rng, 270)
        assert np.array_equal(prefilled_logits(model, tokens, chunk=1), prefilled_logits(alone, tokens, chunk=300))
        for _ in range(3):
            rows = list(zip(*random_trees(model, rng), strict=True))
            for branch, logits in rng.sample(rows, min(9, len(rows))):
                assert np.array_equal(logits, prefilled_logits(alone, branch)[-1])


def run_engine(engine, requests):
    """Runs the requests together to their end, and gives each one's frames."""
    frames = [[] for _ in requests]
    for request, own in zip(requests, frames, strict=True):
        engine.add(engine.admit(request, own.append))
    while not engine.idle:
        engine.step()
    return frames


def output_of(frames):
    return [token for frame in frames for token in frame.tokens]


def accepted_in(frames):
    return sum(source >= 0 for frame in frames for source in frame.sources)
