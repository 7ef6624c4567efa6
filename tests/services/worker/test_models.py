"""Both model paths against transformers, and the fast path against itself, bit for bit."""

import json
import random

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import instruction_sets
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import open_model
from tests.harness.models import (
    assert_same_bits,
    load,
    prefilled_logits,
    random_tokens,
    random_trees,
    transformers_logits,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAST = {
    "llama": {"attention_bias": True, "shard_bytes": 50_000},
    "llama-rope3": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 48},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, "dtype": "float16"},
    "mistral": {"sliding_window": 37, "dtype": "float32", "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 6},
}
GENERIC = {
    "llama": {"hidden_act": "gelu"},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {},
}


@pytest.mark.parametrize("name", FAST)
def test_fast_path_agrees_with_transformers(tiny_model, name):
    folder, tokens = tiny_model(name.partition("-")[0], **FAST[name]), random_tokens(random.Random(0), 400)
    [expected] = transformers_logits(folder, [tokens])
    for instruction_set in instruction_sets():
        model = load(folder, implementation="fast", instruction_set=instruction_set)
        assert np.abs(prefilled_logits(model, tokens) - expected).max() < 1e-4, instruction_set


def test_a_real_model_agrees_with_transformers_and_with_itself(smollm):
    text = "def gcd(a, b):\n    while b:\n        a, b = b, a % b\n    return a\n\nThe tide rises twice a day. " * 5
    tokens = open_model(str(smollm)).tokenizer(control_tokens=False).encode(text).ids
    model = load(smollm, implementation="fast")
    logits = prefilled_logits(model, tokens)
    assert np.abs(logits - transformers_logits(smollm, [tokens])[0]).max() < 1e-3
    assert np.array_equal(prefilled_logits(model, tokens, chunk=7), logits)
    assert np.array_equal(prefilled_logits(load(smollm, threads=1), tokens[:20], chunk=1), logits[:20])


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("name", ["llama-rope3", "mistral", "qwen3"])
def test_a_token_has_the_same_bits_however_it_is_computed(tiny_model, name, instruction_set):
    assert_same_bits(tiny_model(name.partition("-")[0], **FAST[name]), instruction_set=instruction_set)


@pytest.mark.parametrize("model_type", GENERIC)
def test_generic_path_verifies_trees_as_transformers_would(tiny_model, model_type):
    folder = tiny_model(model_type, **GENERIC[model_type])
    model = load(folder, implementation="generic")
    paths, logits = random_trees(model, random.Random(5))
    assert model.fingerprint.startswith("generic")
    assert len(paths) > 40
    assert np.abs(logits - [rows[-1] for rows in transformers_logits(folder, paths)]).max() < 1e-4


def test_a_config_from_transformers_4_means_the_same(tiny_model):
    folder, tokens = tiny_model(rope_parameters=LLAMA3_ROPE), list(range(90))
    expected = prefilled_logits(load(folder), tokens)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    assert np.array_equal(prefilled_logits(load(folder, implementation="fast"), tokens), expected)


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {"implementation": "generic"}, "type conv"),
        ("deepseek_v3", {"num_key_value_heads": 6}, {}, "generic path"),
        ("bloom", {}, {}, "another attention function"),
        ("llama", {"hidden_act": "gelu"}, {"implementation": "fast"}, "hidden_act"),
        ("llama", {}, {"max_model_len": 2000}, "up to 1024 tokens"),
        ("llama", {}, {"device": "abacus"}, "--device abacus"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(tiny_model, model_type, overrides, settings, cause):
    with pytest.raises(DraftmeshError, match=cause):
        load(tiny_model(model_type, **overrides), **settings)


def test_a_cut_weight_file_is_named(tiny_model):
    weights = tiny_model() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(DraftmeshError, match=r"Cannot read the weights in .*model\.safetensors"):
        load(weights.parent)
