"""Choosing a device and a path, with stand-ins for the driver and the GPU."""

import json
import warnings
from dataclasses import replace

import pytest
import torch

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.settings import MeshSettings, child_settings
from draftmesh.services.worker.models.errors import FailedCheckError
from draftmesh.services.worker.runners import generic, gpus, select
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.torch_attention import PagedStep, paged_attention
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from tests.harness.families import FAMILIES, family_model
from tests.harness.models import load


@pytest.fixture
def files(tiny_chat_model, monkeypatch):
    """Returns a model's files, and makes the machine appear to have two GPUs."""
    monkeypatch.setattr(gpus, "gpu_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return open_model(str(tiny_chat_model))


def test_each_worker_gets_a_gpu_of_its_own(files):
    def devices(**flags):
        settings = MeshSettings(model="m", **flags)
        chosen = gpus.devices_of(settings.workers, files, settings)
        children = child_settings(settings, *range(3 + 3 * settings.workers), devices=chosen)
        return [own.device for command, own in children if command == "worker"]

    assert devices(workers=2) == devices(workers=2, device="cuda") == ["cuda:0", "cuda:1"]
    assert devices(workers=3, kv_cache_gb=1) == ["cuda:0", "cuda:1", "cuda:0"]
    assert devices(workers=3, quantize="q8_0") == [None] * 3
    for flags in {"workers": 3}, {"workers": 2, "device": "cuda:1"}:
        with pytest.raises(DraftmeshError, match="lower --workers"):
            devices(**flags)


def test_too_old_a_driver_is_named(files, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old. More", stacklevel=1))
    with pytest.raises(DraftmeshError, match=r"CUDA 13.0 cannot use it. The driver is too old. Update"):
        gpus.device_for(files, EngineSettings())
    assert gpus.device_for(files, EngineSettings(device="cpu")) == "cpu"


def test_kernels_that_fail_their_check_give_way(files, monkeypatch):
    def failing(*_):
        raise FailedCheckError("They are wrong.")

    monkeypatch.setattr("draftmesh.services.worker.runners.cuda.loading.load_cuda_model", failing)
    monkeypatch.setattr(generic, "load_generic_model", lambda folder, settings, device, _: f"generic on {device}")
    settings = EngineSettings(implementation="fast", kv_cache_gb=0.01)
    assert select.load_model(files, settings) == "generic on cuda"
    assert "/cpu/" in select.load_model(files, replace(settings, quantize="q8_0")).fingerprint


@pytest.fixture
def gpu(files, monkeypatch):
    """Runs on the CPU whatever is put on the GPU. Returns the devices that the generic path has asked for."""
    asked = []
    monkeypatch.setattr(generic, "usable_device", lambda name: asked.append(name) or torch.device("cpu"))
    return asked


def mistral3(tiny_model):
    config = (folder := family_model(tiny_model, "ministral3")) / "config.json"
    config.write_text(json.dumps({"model_type": "mistral3", "text_config": json.loads(config.read_text())}))
    return folder


@pytest.mark.parametrize("family", [*FAMILIES, "mistral3"])
def test_every_family_starts_on_a_machine_with_a_gpu(tiny_model, gpu, family):
    files = open_model(str(mistral3(tiny_model) if family == "mistral3" else family_model(tiny_model, family)))
    settings = EngineSettings(kv_cache_gb=0.01)
    path = select.load_model(files, settings).fingerprint.partition("/")[0]
    if family in ("mistral3", "gemma4_text-small", "qwen3_5_text", "qwen3_5_moe_text", "lfm2"):
        assert (path, gpu, gpus.devices_of(3, files, settings)) == ("fast-2", [], [None] * 3)
        with pytest.raises(DraftmeshError, match="Give --device cpu"):
            select.load_model(files, replace(settings, device="cuda"))
    else:
        assert (path, gpu) == ("generic", ["cuda"])


def test_a_model_that_fails_its_check_on_the_gpu_takes_the_cpu(files, gpu, monkeypatch):
    monkeypatch.setattr(generic, "PagedStep", None)
    assert select.load_model(files, EngineSettings(kv_cache_gb=0.01)).fingerprint.startswith("fast-2/cpu/")
    assert gpu == ["cuda"]


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_fp8_is_refused_by_name(tiny_model, method):
    config = (folder := tiny_model()) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": method}}))
    with pytest.raises(DraftmeshError, match=f"quantized as {method}"):
        load(folder)


def test_large_scores_survive_bfloat16():
    """Keys share a large part, as Qwen2's do through their bias."""
    query, key, value = torch.randn(3, 1, 1, 12, 16, generator=torch.Generator().manual_seed(0))
    query[..., 0], key[..., 0] = 100, 100

    def attend(dtype):
        batch, cache = Batch(1), [tuple(torch.empty(2, 16, 1, 16, dtype=dtype))]
        batch.add([0], 0, [0] * 12, outputs=0)
        inputs = (x.bfloat16().to(dtype) for x in (query, key, value))
        return paged_attention(type("Module", (), {"layer_idx": 0}), *inputs, None, step=PagedStep(batch, cache))[0]

    assert (attend(torch.bfloat16) - attend(torch.float32)).abs().max() < 0.02
