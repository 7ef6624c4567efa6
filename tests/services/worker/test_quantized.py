"""GGUF files and --quantize on the fast path: against transformers on the dequantized weights, and bit for bit."""

import json
import random
from itertools import count, cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from draftmesh.cython_ext.cpu.program import FORMATS, instruction_sets
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files import open_model
from tests.harness.gguf import architecture_metadata, convert, converted_tensors, write_gguf
from tests.harness.models import assert_same_bits, load, prefilled_logits, random_tokens, transformers_logits
from tests.harness.weights import random_weight

QUANTIZED = FORMATS[3:]
TOKENS = random_tokens(random.Random(0), 200)
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}


@pytest.fixture
def tiny_gguf(tiny_model):
    """A GGUF whose matrices take `formats` in turn. Its folder holds the same values as safetensors."""

    def write(formats, model_type="llama", *, change=lambda tensors: tensors, tensors_per_shard=0, **overrides):
        folder = tiny_model(model_type, dtype="float32", **WHOLE_BLOCKS | overrides)
        rng, formats = np.random.default_rng(0), cycle(formats)
        weights = {
            name: random_weight(next(formats), values.shape, rng, 0.05) if values.ndim == 2 else Weight.of(values)
            for name, values in sorted(load_file(folder / "model.safetensors").items())
        }
        save_file({name: w.values().astype(np.float32) for name, w in weights.items()}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_bytes())
        tensors = change(converted_tensors(config, weights))
        return write_gguf(
            folder / "m.gguf", architecture_metadata(config), tensors, tensors_per_shard=tensors_per_shard
        )

    return write


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def error_of(path):
    return relative_error(prefilled_logits(load(path), TOKENS), transformers_logits(path.parent, [TOKENS])[0])


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"attention_bias": True, "tensors_per_shard": 10}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
    ],
)
def test_a_gguf_is_the_model_that_it_was_converted_from(tiny_gguf, model_type, overrides):
    assert error_of(tiny_gguf(FORMATS[:3], model_type, **overrides)) < 1e-5
    assert error_of(tiny_gguf(FORMATS, model_type, **overrides)) < 0.04  # Activations are rounded to int8.


def test_the_types_of_fewest_bits_give_the_logits_of_llama_cpp():
    folder = Path(__file__).with_name("quantized")
    logits, expected = (
        prefilled_logits(load(folder / "low_bits.gguf"), range(0, 224, 7)),
        np.load(folder / "logits.npy"),
    )
    assert relative_error(logits[-len(expected) :], expected) < 0.04


def test_llama_3_scaling_is_read_from_its_tensor(tiny_gguf):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    turns = 64 * 1e4 ** -(np.arange(16) / 16) / (2 * np.pi)
    smooth = np.clip((turns - 1) / 3, 0, 1)
    divisors = {"rope_freqs.weight": Weight.of(np.float32(1 / ((1 - smooth) / 8 + smooth)))}
    assert error_of(tiny_gguf(["F32"], rope_parameters=rope, change=divisors.__or__)) < 1e-5


@pytest.mark.parametrize("formats", [*([format] for format in QUANTIZED), FORMATS], ids="+".join)
def test_a_token_has_the_same_bits_however_it_is_computed(tiny_gguf, formats):
    assert_same_bits(tiny_gguf(formats, num_hidden_layers=1 + (len(formats) > 1)), thread_counts=[2])


def test_instruction_sets_with_one_fingerprint_have_the_same_bits(tiny_gguf):
    path, logits = tiny_gguf(FORMATS), {}
    for instruction_set in instruction_sets():
        model = load(path, instruction_set=instruction_set)
        own = prefilled_logits(model, TOKENS)
        assert np.array_equal(logits.setdefault(model.fingerprint, own), own)
        assert relative_error(own, next(iter(logits.values()))) < 0.04
    assert len(logits) == len({name == "portable" for name in instruction_sets()})


def test_quantized_weights_have_a_cache_of_half_the_size_and_scales(tiny_gguf):
    assert 1.85 < load(tiny_gguf(["Q8_0"])).capacity.pages / load(tiny_gguf(["F16"])).capacity.pages < 2


def test_a_part_of_a_pass_reports_its_share(tiny_gguf, monkeypatch):
    batch = Batch(1)
    batch.add([0], 0, [1], outputs=1)
    runner = load(tiny_gguf(["Q8_0"], num_hidden_layers=4))
    monkeypatch.setattr(
        "draftmesh.services.worker.runners.cpu.runner.time", SimpleNamespace(perf_counter=count().__next__)
    )
    assert 0.6 < 1 / runner.time_pass(batch) < 0.75  # Three of four layers.


@pytest.mark.parametrize(("format", "least", "most"), [("q8_0", 0.002, 0.04), ("q4_0", 0.04, 0.5)])
def test_quantize_rounds_safetensors(tiny_model, format, least, most):
    folder = tiny_model(**WHOLE_BLOCKS | {"intermediate_size": 100, "initializer_range": 0.05})
    plain, model = load(folder), load(folder, quantize=format)
    assert least < relative_error(prefilled_logits(model, TOKENS), prefilled_logits(plain, TOKENS)) < most
    assert model.fingerprint != plain.fingerprint


def test_a_real_model_has_the_same_bits_from_quantize_and_from_a_gguf(smollm, tmp_path):
    text = "The tide rises twice a day, because the Moon pulls 1,386 million cubic kilometres of water. " * 3
    tokens = open_model(str(smollm)).tokenizer(control_tokens=False).encode(text).ids
    logits = prefilled_logits(load(convert(smollm, tmp_path / "m.gguf", "Q8_0")), tokens)
    assert np.array_equal(logits, prefilled_logits(load(smollm, quantize="q8_0"), tokens))
    assert (logits.argmax(1) == prefilled_logits(load(smollm), tokens).argmax(1)).mean() > 0.9


UP = "blk.1.ffn_up.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda t: t | {UP: Weight("Q8_K", (512, 256), np.zeros((512, 292), np.uint8))},
            f"{UP} as Q8_K, which is not",
        ),
        (lambda t: {name: weight for name, weight in t.items() if name != UP}, f"lacks the tensor {UP}"),
        (lambda t: t | {UP: t["blk.1.ffn_down.weight"]}, rf"{UP} in the shape \(256, 512\)"),
        (lambda t: t | {"blk.0.ffn_up.bias": t["output_norm.weight"]}, "blk.0.ffn_up.bias, which the fast path"),
    ],
)
def test_tensors_that_do_not_make_the_model_are_refused(tiny_gguf, change, cause):
    with pytest.raises(DraftmeshError, match=cause):
        load(tiny_gguf(["Q8_0"], change=change))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantize": "q4_0"}, "--quantize applies to safetensors"),
        ({"implementation": "generic"}, "leave --implementation generic out"),
        ({"device": "mps"}, "no kernels for the device .mps.. Give --device cpu"),
    ],
)
def test_settings_that_a_gguf_cannot_have_are_refused(tiny_gguf, settings, cause):
    with pytest.raises(DraftmeshError, match=cause):
        load(tiny_gguf(["Q8_0"]), **settings)
