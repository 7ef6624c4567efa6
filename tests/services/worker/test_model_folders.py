"""Model folders that load without complaint in a careless server, and then answer wrongly."""

import json
import random
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest
from tests.harness.models import VOCABULARY, load, prefilled_logits, random_tokens, run_engine, transformers_logits

TOKENS = random_tokens(random.Random(0), 80)
DOWN, BIAS = "model.layers.0.mlp.down_proj.weight", "model.layers.0.self_attn.q_proj.bias"
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def changed(folder, config=None, tensors=None):
    """A tensor that is given as None is removed from the folder."""
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | (config or {})))
    weights = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({name: w for name, w in weights.items() if w is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("model_type", "overrides", "config", "path"),
    [
        ("ministral", MIXED, {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, "fast"),
        ("llama", {}, {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}, "fast"),
        ("llama", {}, {"tie_word_embeddings": True, "a_key_that_means_nothing": 1}, "fast"),
        (
            "llama",
            {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 512}},
            {"original_max_position_embeddings": 16},
            "fast",
        ),
        ("phimoe", {"num_local_experts": 2, "sliding_window": 8, "hidden_size": 96}, {}, "generic"),
        (
            "qwen2_moe",
            EXPERTS | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
            {},
            "generic",
        ),
    ],
)
def test_a_config_means_what_it_does_to_transformers(tiny_model, model_type, overrides, config, path):
    folder = changed(tiny_model(model_type, dtype="float32", **overrides), config)
    model = load(folder)
    assert model.fingerprint.startswith(path)
    assert np.abs(prefilled_logits(model, TOKENS) - transformers_logits(folder, [TOKENS])[0]).max() < 1e-4


@pytest.mark.parametrize("implementation", ["fast", "generic"])
@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, {DOWN: None}, f"lack {DOWN}"),
        ({}, {f"{DOWN}_scale": np.ones(1, np.float32)}, f"hold {DOWN}_scale"),
        ({}, {DOWN: np.zeros((72, 100), ml_dtypes.float8_e4m3fn), f"{DOWN}_scale": np.ones(1, np.float32)}, DOWN),
        ({}, {BIAS: np.ones(96, np.float32)}, f"hold {BIAS}"),
        ({"attention_bias": True}, {}, "lack model.layers.0.self_attn"),
        ({"num_hidden_layers": 1}, {}, "hold model.layers.1"),
        ({"is_causal": False}, {}, "bidirectional|both directions"),
    ],
)
def test_missing_and_left_over_weights_are_refused(tiny_model, implementation, config, tensors, cause):
    with pytest.raises(DraftmeshError, match=cause):
        load(changed(tiny_model(dtype="float32"), config, tensors), implementation=implementation)


@pytest.mark.parametrize("implementation", ["fast", "generic"])
def test_old_buffers_are_harmless(tiny_model, implementation):
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    assert (
        load(changed(tiny_model(dtype="float32"), {}, buffers), implementation=implementation).vocab_size == VOCABULARY
    )


def test_end_tokens_and_templates_are_found_wherever_they_are_named(tiny_chat_model, tmp_path):
    folder = changed(shutil.copytree(tiny_chat_model, tmp_path / "model"), {"text_config": {"eos_token_id": [7, 8]}})
    (folder / "tokenizer_config.json").write_text('{"eos_token": "a"}')
    (folder / "chat_template.json").write_text('{"chat_template": "T"}')
    files = open_model(str(folder))
    assert (files.end_token_ids, files.chat_template()) == ({2, 7, 8, 67}, "T")


def test_a_drafted_id_outside_the_vocabulary_never_reaches_the_model(tiny_model, monkeypatch):
    engine = load_engine(open_model(str(tiny_model())), EngineSettings(kv_cache_gb=0.01, fixed_draft=True))
    tree = Tree([5, VOCABULARY, 6], [-1, 0, 1], [2, 2, 2], [0.5] * 3)
    monkeypatch.setattr(engine.speculator, "draft", lambda sequences, *_: [tree] * len(sequences))
    [[step]] = run_engine(engine, [GenerateRequest(prompt_ids=[3], max_tokens=1)])
    assert step.drafted == [2]
