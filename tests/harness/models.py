"""Tiny random models, and the slow, obvious way to run one."""

import numpy as np
import pytest

from benchmarks.tiny_model import write_tiny_model
from draftmesh.services.worker.batch import Batch, pages_for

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
        for parameter in network.parameters():
            if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide their absence.
                parameter.data += 0.2 * torch.randn_like(parameter)
        folder = tmp_path_factory.mktemp(model_type)
        network.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_bytes)
        return folder

    return save


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("chat"))


def transformers_logits(folder, sequences):
    """For each list of tokens, [position, vocabulary] from transformers' eager attention in float32."""
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.inference_mode():
        return [network(torch.tensor([tokens])).logits[0].numpy() for tokens in sequences]


def prefilled_logits(model, tokens, chunk=128):
    """[position, vocabulary] from one of our models, in chunks of `chunk` tokens, on the first pages of its cache."""
    pages = range(pages_for(len(tokens)))
    rows = []
    for start in range(0, len(tokens), chunk):
        batch, trunk = Batch(len(pages)), tokens[start : start + chunk]
        batch.add(pages, start, trunk, outputs=len(trunk))
        rows.append(model.forward(batch).copy())
    return np.concatenate(rows)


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
