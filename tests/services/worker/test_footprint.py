"""What a model is expected to take, against what loading it takes, and the cache that a budget buys."""

import json
import math
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.tiny_model import write_tiny_model
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.app import load_worker
from draftmesh.services.worker.footprint import footprint_of
from draftmesh.services.worker.runners.cpu import kernels
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.settings import EngineSettings, WorkerSettings
from draftmesh.shared.memory import GIB, MemoryBudget, memory_budget
from draftmesh.shared.model_files import open_model

CONVERTED = sorted((Path(__file__).parent / "converted").glob("*.gguf"))
CPU = EngineSettings(device="cpu", threads=1)
QWEN3_32B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


def machine(size_gb):
    return MemoryBudget(target_bytes=size_gb * GIB * 3 // 4, limit_bytes=size_gb * GIB, source="this machine's memory")


def hollow_model(folder, config, shapes):
    """A model of any size, whose file is a header and a hole."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    return open_model(str(folder))


@pytest.fixture
def large(tmp_path):
    """Qwen3-32B at 4 bits, which takes 260 KiB for a token. The size of its weights is put in afterwards."""
    files = hollow_model(tmp_path, QWEN3_32B, {"model.layers.0.mlp.up_proj.weight": [32, 32]})
    return lambda **flags: replace(footprint_of(files, replace(CPU, quantize="q4_0", **flags)), weight_bytes=18 * GIB)


def test_the_context_grows_with_the_machine(large):
    plans = {size_gb: large().plan(machine(size_gb)) for size_gb in (20, 24, 32, 64, 1024)}
    assert 512 < plans[20].context < plans[24].context == 8192 < 16384 < plans[32].context < 40960
    assert plans[20].total_bytes < 19.5 * GIB
    assert plans[32].total_bytes <= 24 * GIB
    assert plans[64] == plans[1024]
    assert (plans[64].context, plans[64].cache_bytes) == (40960, 18 * GIB)


def test_what_can_never_fit_is_refused_with_figures(large):
    with pytest.raises(DraftmeshError, match=r"^big needs 1[89]\.\d GiB .*18\.0 GiB for weights.* leaves it 16\.0 GiB"):
        large().plan(machine(16), "big")
    with pytest.raises(DraftmeshError, match=r"needs 2[89]\.\d GiB .* 40,960 tokens.* Lower --max-model-len"):
        large(max_model_len=40960).plan(machine(24))
    with pytest.raises(DraftmeshError, match="can be served up to 40960 tokens"):
        large(max_model_len=50000).plan(machine(1024))


def test_flags_win_over_the_target(large):
    assert large(kv_cache_gb=8).plan(machine(20)).context == 32256
    assert large(kv_cache_gb=1).plan(machine(1024)).context == 4032
    assert large(max_model_len=40960).plan(machine(32)).context == 40960


def test_a_gpu_holds_the_weights_and_the_cache(tmp_path):
    files = hollow_model(tmp_path, QWEN3_32B, {"model.embed_tokens.weight": [151936, 5120]})
    footprint = footprint_of(files, EngineSettings(device="cuda:1"))
    plan = footprint.plan(machine(4))
    assert (footprint.weight_bytes, plan.cache_bytes, plan.context) == (0, 0, None)
    assert plan.applied_to(CPU) == CPU


def test_the_generic_path_holds_float32_and_no_vision_tower(tmp_path):
    shapes = {"model.embed_tokens.weight": [1000, 64], "visual.proj.weight": [64, 64]}
    footprint = footprint_of(hollow_model(tmp_path, QWEN3_32B | {"model_type": "other"}, shapes), CPU)
    assert (footprint.weight_bytes, footprint.cache.token_bytes) == (4 * 64000, 512 << 10)


def loaded_weight_bytes(files, settings, monkeypatch):
    sizes, pack = [], kernels.pack
    with monkeypatch.context() as patch:
        patch.setattr(
            kernels, "pack", lambda own, *rest: sizes.extend(w.blocks.nbytes for w in own) or pack(own, *rest)
        )
        return load_model(files, settings), sum(sizes)


@pytest.mark.parametrize("path", CONVERTED, ids=lambda path: path.stem)
def test_a_loaded_model_has_the_planned_context_and_weights(path, monkeypatch):
    files, settings = open_model(str(path)), replace(CPU, mtp=False)
    footprint = footprint_of(files, settings)
    whole = footprint.plan(machine(64))
    tight = footprint.plan(replace(memory_budget(footprint.fixed_bytes / GIB), target_bytes=0))
    assert whole.cache_bytes < GIB
    assert tight.cache_bytes < whole.cache_bytes
    for plan in whole, tight:
        runner, matrix_bytes = loaded_weight_bytes(files, plan.applied_to(settings), monkeypatch)
        assert runner.capacity.max_model_len == plan.context >= 512
    assert matrix_bytes <= footprint.weight_bytes <= 1.1 * matrix_bytes + 20_000


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
def test_rounded_weights_count_at_their_new_size(tmp_path, monkeypatch, quantize):
    files, settings = open_model(str(write_tiny_model(tmp_path, 96, 128))), replace(CPU, quantize=quantize)
    _, matrix_bytes = loaded_weight_bytes(files, settings, monkeypatch)
    assert footprint_of(files, settings).weight_bytes == matrix_bytes + 5 * 96 * 2  # The norms are vectors.


def test_a_worker_plans_its_own_cache(tiny_chat_model, tmp_path):
    settings = WorkerSettings(model=str(tiny_chat_model), data_dir=str(tmp_path), device="cpu", fixed_draft=True)
    size_gb = (footprint_of(open_model(settings.model), settings).fixed_bytes + (1 << 20)) / GIB
    assert 1024 < load_worker(replace(settings, memory_gb=size_gb))._engine.runner.capacity.max_model_len <= 2048
    with pytest.raises(DraftmeshError, match=r"--memory-gb leaves it 0\.01 GiB"):
        load_worker(replace(settings, memory_gb=0.01))
