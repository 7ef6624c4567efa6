"""A GGUF is refused with a `DraftmeshError`, or its tensors lie inside it and its config and tokenizer can be used."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files import open_model
from tests.harness.gguf import architecture_metadata, write_gguf

_SIZES = ["num_hidden_layers", "max_position_embeddings", "hidden_size", "intermediate_size", "num_attention_heads"]
_CONFIG = dict.fromkeys([*_SIZES, "num_key_value_heads"], 2) | {"model_type": "llama"}
_TOKENIZERS = [
    {"model": "gpt2", "pre": "qwen2", "tokens": ["</s>", "a", "b", "ab"], "merges": ["a b"], "eos_token_id": 0},
    {"model": "llama", "tokens": ["<unk>", "<s>", "a", "aa"], "scores": [0.0] * 4, "token_type": [2, 3, 1, 1]},
]


def seeds(folder: Path) -> list[bytes]:
    tensors = {
        "token_embd.weight": Weight("Q8_0", (4, 32), np.zeros((4, 34), np.uint8)),
        "output_norm.weight": Weight.of(np.ones(2, np.float32)),
    }
    found = []
    for tokenizer in _TOKENIZERS:
        metadata = architecture_metadata(_CONFIG) | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
        found.append(write_gguf(folder / "seed.gguf", metadata, tensors).read_bytes())
    return found


def mutated(data: bytes, rng: random.Random, scramble: Callable[[bytes], bytes] | None) -> bytes:
    """Returns `data` with a few bytes overwritten by a plausible count, type or letter."""
    value = rng.choice([rng.randrange(14), rng.randrange(256), 2**31, 2**32 - 1, 2**63, 2**64 - 1])
    patch = value.to_bytes(8, "little").rstrip(b"\0") or b"\0"
    place = rng.randrange(len(data) + 1)
    return data[:place] + patch + data[place + len(patch) :]


def check(data: bytes) -> bool:
    with tempfile.NamedTemporaryFile(suffix=".gguf", buffering=0) as file:
        file.write(data)
        try:
            files = open_model(file.name, weights=True)
            assert all(tensor.offset + tensor.size_bytes <= len(data) for tensor in files.gguf_tensors.values())
            assert files.config["head_dim"] > 0
            tokenizer = files.tokenizer(control_tokens=True)
            tokenizer.decode(tokenizer.encode("aab </s>\u00e9").ids)
            assert all(token < tokenizer.get_vocab_size() for token in files.end_token_ids)
            assert len(files.tokenizer_fingerprint) == 64
        except DraftmeshError:
            return False
    return True
