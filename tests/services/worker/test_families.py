"""Each family of the fast path against transformers, from safetensors and from llama.cpp's converter."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from draftmesh.cython_ext.cpu.program import instruction_sets
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import Batch, pages_for
from tests.harness.families import FAMILIES, PHI3, VARIANTS, family_model
from tests.harness.models import assert_same_bits, load, prefilled_logits, random_tokens, transformers_logits

CONVERTED = Path(__file__).with_name("converted")
TOKENS = random_tokens(random.Random(0), 400)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_a_family_agrees_with_transformers(tiny_model, name):
    folder = family_model(tiny_model, name)
    [expected] = transformers_logits(folder, [TOKENS])
    for instruction_set in instruction_sets():
        model = load(folder, implementation="fast", instruction_set=instruction_set)
        assert np.abs(prefilled_logits(model, TOKENS) - expected).max() < 3e-4, instruction_set


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gguf_from_llama_cpps_converter_is_the_model_that_it_was_made_from(name):
    expected = load_file(CONVERTED / "logits.safetensors")[name]
    logits = prefilled_logits(load(CONVERTED / f"{name}.gguf"), TOKENS)
    assert np.abs(logits[-len(expected) :] - expected).max() < 3e-4


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gemma4_text-small", "gemma4_text-moe", "gpt_oss", "lfm2"])
def test_a_token_has_the_same_bits_however_it_is_computed(tiny_model, name, quantize):
    sizes = {"hidden_size": 96, "intermediate_size": 96} if quantize else {}
    assert_same_bits(family_model(tiny_model, name, **sizes), thread_counts=[2], quantize=quantize)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_text", "gpt_oss"])
def test_quantize_rounds_each_matrix_along_its_inputs(tiny_model, name):
    folder = family_model(tiny_model, name, hidden_size=64, intermediate_size=96)
    plain = prefilled_logits(load(folder), TOKENS)
    assert 0 < np.median(np.abs(prefilled_logits(load(folder, quantize="q8_0"), TOKENS) - plain)) < 0.04 * plain.std()


def test_layers_that_share_keys_skip_the_rows_without_logits_and_change_no_bit(tiny_model):
    model, batch = load(family_model(tiny_model, "gemma4_text-small")), Batch(pages_for(300))
    batch.add(range(40, 43), 0, TOKENS[:40], outputs=0)
    batch.add(range(pages_for(300)), 0, TOKENS[:300], outputs=3)
    assert np.array_equal(model.run(batch).logits, prefilled_logits(model, TOKENS[:300])[-3:])


def test_mxfp4_safetensors_are_the_model_that_transformers_unpacks(tiny_model):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = family_model(tiny_model, "gpt_oss", hidden_size=64, intermediate_size=96, dtype="float32")
    plain, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = packed[f"{name}_blocks"] = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = packed[f"{name}_scales"] = rng.integers(121, 124, codes.shape[:-1], np.uint8)
        plain[name] = convert_moe_packed_tensors(torch.tensor(codes), torch.tensor(scales)).float().numpy()
    save_file(plain, folder / "model.safetensors")
    [expected] = transformers_logits(folder, [TOKENS])
    save_file(packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    model = load(folder)
    assert "MXFP4" in model.fingerprint
    assert np.median(np.abs(prefilled_logits(model, TOKENS) - expected)) < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("name", "outer", "prefix"),
    [("ministral3", "mistral3", "language_model.model."), ("qwen3_5_moe_text", "qwen3_5_moe", "model.language_model.")],
)
def test_a_multimodal_checkpoint_serves_its_text_model(tiny_model, name, outer, prefix):
    folder = family_model(tiny_model, name, dtype="float32")
    expected, weights = prefilled_logits(load(folder), TOKENS), load_file(folder / "model.safetensors")
    weights = {
        prefix + name.removeprefix("model.").removeprefix("language_model.") if name.startswith("model.") else name: w
        for name, w in weights.items()
    }
    others = dict.fromkeys(
        ["model.visual.blocks.0.attn.qkv.weight", "vision_tower.ln_pre.weight", "mtp.fc.weight"], np.ones(1)
    )
    save_file(weights | others, folder / "model.safetensors")
    config = {"model_type": outer, "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    assert np.array_equal(prefilled_logits(load(folder, implementation="fast"), TOKENS), expected)


def test_gemma_3_from_transformers_4_means_the_same(tiny_model):
    folder = family_model(tiny_model, "gemma3_text")
    expected, config = prefilled_logits(load(folder), TOKENS), json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}))
    assert np.array_equal(prefilled_logits(load(folder, implementation="fast"), TOKENS), expected)


@pytest.mark.parametrize("implementation", ["fast", "generic"])
def test_longrope_is_served_up_to_its_original_length_by_default(tiny_model, implementation):
    folder = tiny_model("phi3", **PHI3, original_max_position_embeddings=256)
    assert load(folder, implementation=implementation).capacity.max_model_len == 256


def test_a_longer_context_takes_longropes_long_factors(tiny_model):
    folder = tiny_model("phi3", **PHI3, original_max_position_embeddings=256)
    model = load(folder, max_model_len=512)
    assert np.abs(prefilled_logits(model, TOKENS) - transformers_logits(folder, [TOKENS])[0]).max() < 1e-4
    assert model.fingerprint != load(folder).fingerprint


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 16}, "gated-delta head size"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma4_text-small", {"num_kv_shared_layers": 3}, "without keys"),
        ("gemma4_text-moe", {"top_k_experts": 6}, "6 of 5 experts"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "type mamba"),
        ("granite", {"rope_parameters": 5}, "configuration"),
    ],
)
def test_what_a_family_lacks_is_named(tiny_model, name, change, cause):
    path = family_model(tiny_model, name) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DraftmeshError, match=cause):
        load(path.parent, implementation="fast")
