"""The check at start: it passes sound kernels, and names what is wrong with others."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.errors import FailedCheckError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.cuda import attention, linear, runner, self_check
from draftmesh.services.worker.runners.cuda.loading import build_model
from draftmesh.services.worker.runners.cuda.reference import TorchKernels
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files import open_model
from tests.harness.gguf import architecture_metadata, converted_tensors, tokenizer_metadata, write_gguf
from tests.harness.models import load, prefilled_logits, transformers_logits
from tests.harness.weights import random_weight

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def check(path, device, dtype):
    files = open_model(str(path), weights=True)
    lengths = self_check.Lengths() if device.type == "cuda" else self_check.SHORT
    self_check.check(read_config(files.config), open_weights(files), device, dtype, lengths=lengths)


@pytest.mark.parametrize(("family", "options"), [("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 3})])
def test_the_reference_is_transformers(tiny_model, family, options):
    folder, tokens = tiny_model(family, **options), list(range(9))
    config = read_config((files := open_model(str(folder))).config)
    found = Decoder(
        config, open_weights(files), TorchKernels(config, tokens, torch.device("cpu"), torch.float32)
    ).forward()
    assert np.abs(found.numpy() - transformers_logits(folder, [tokens])[0]).max() < 1e-4


def test_sound_kernels_pass_and_each_kind_of_fault_is_named(tiny_model, device, dtype, monkeypatch):
    folder, attend, multiply = tiny_model("qwen2", num_hidden_layers=3, **SMALL), attention.attend, linear.linear
    check(folder, device, dtype)

    def by_batch(x, weight, bias, count, out, **options):
        multiply(x, weight, bias, count, out, **options)
        out *= 1 + 1e-6 * len(x)

    for module, name, fault, sentence in [
        (attention, "attend", lambda *given, scale, window: attend(*given, scale=scale), "off plain torch"),
        (linear, "linear", by_batch, "logits alone differ"),
        (runner, "apply_edits", lambda *_: None, "sample another token"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, fault)
            with pytest.raises(DraftmeshError, match=sentence):
                check(folder, device, dtype)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_child_passes_the_model_or_its_attention(tiny_model, device, family):
    self_check.require_sound_kernels(str(tiny_model(family, **SMALL)), str(device), None)


def test_a_child_that_fails_or_crashes_says_why(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(FailedCheckError, match="failed their check on cuda:99: "):
        self_check.require_sound_kernels(str(tiny_model()), "cuda:99", None)
    (crash := tmp_path / "python").write_text("#!/bin/sh\nkill -SEGV $$")
    crash.chmod(0o700)
    monkeypatch.setattr("sys.executable", str(crash))
    with pytest.raises(FailedCheckError, match="crashed with status -11"):
        self_check.require_sound_kernels("model", "cuda", None)


def test_a_gguf_of_mixed_types_gives_the_cpus_logits(tiny_model, tiny_chat_model, tmp_path, device, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 259}
    folder, rng = tiny_model(num_hidden_layers=1, dtype="float32", **sizes), np.random.default_rng(0)
    types = {"embed": "Q4_K", "q_proj": "Q4_K", "k_proj": "Q5_K", "v_proj": "Q6_K", "o_proj": "Q8_0", "head": "Q6_K"}
    weights = {}
    for name, values in load_file(folder / "model.safetensors").items():
        format = next((format for part, format in types.items() if part in name), "Q4_0")
        weights[name] = Weight.of(values) if values.ndim == 1 else random_weight(format, values.shape, rng)
    config = json.loads((folder / "config.json").read_bytes())
    tensors = converted_tensors(config, weights) | {"rope_freqs.weight": Weight.of(np.full(8, 4, np.float32))}
    path = write_gguf(tmp_path / "m.gguf", architecture_metadata(config) | tokenizer_metadata(tiny_chat_model), tensors)

    files, tokens = open_model(str(path), weights=True), [9, 258, 3, 3, 77]
    settings = EngineSettings(kv_cache_gb=0.001, max_batch_tokens=16)
    found = prefilled_logits(
        build_model(read_config(files.config), open_weights(files), settings, device, dtype), tokens
    )
    expected = prefilled_logits(load(path, device="cpu"), tokens)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)  # The CPU rounds activations to int8.
    check(path, device, dtype)
