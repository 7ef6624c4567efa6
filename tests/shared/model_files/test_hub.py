"""Which commit of a hub model is served, and what is downloaded for it, against a stand-in for the hub."""

import json
import shutil
from asyncio import to_thread

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.select import open_servable_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.hub import pull
from tests.harness.gguf import architecture_metadata, convert, tokenizer_metadata, write_gguf
from tests.harness.hub import serve_hub
from tests.harness.processes import run_command


@pytest.fixture
def repo(tiny_chat_model, tmp_path):
    folder = shutil.copytree(tiny_chat_model, tmp_path / "repo")
    for tag in "Q8_0", "Q4_0":
        convert(folder, folder / f"tiny-{tag}.gguf")
    return folder


@pytest.fixture
async def hub(repo, aiohttp_server, monkeypatch, tmp_path):
    return await serve_hub(aiohttp_server, monkeypatch, repo, tmp_path / "cache")


async def served_commit(name="owner/repo", weights=True):
    path = (await to_thread(open_model, name, weights=weights)).path
    return path.parts[path.parts.index("snapshots") + 1]


def update_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


async def test_a_model_keeps_its_commit_until_it_is_pulled(hub, repo):
    first = await served_commit(weights=False)  # As the gateway does, before any worker has started.
    second = hub.upload(repo)
    await to_thread(snapshot_download, "owner/repo")  # Another program moves the cache's own ref.
    assert await served_commit() == first
    assert (await run_command("pull", "owner/repo")).stdout.startswith(f"owner/repo moved from {first} to {second}.")
    assert await served_commit() == await served_commit(weights=False) == second
    assert await served_commit(f"owner/repo@{first}") == await served_commit(f"owner/repo@{first}:Q8_0") == first
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


async def test_each_quantization_has_its_own_pin(hub, repo):
    first = await served_commit("owner/repo:Q8_0")
    second = hub.upload(repo)
    assert await to_thread(pull, "owner/repo:Q4_0", weights=True) == (None, second)
    assert await served_commit("owner/repo:q8_0") == first


@pytest.mark.parametrize(
    ("cached", "name", "is_kept"),
    [
        (["config.json", "model.safetensors"], "owner/repo", True),
        (["config.json"], "owner/repo", False),
        (["tiny-Q8_0.gguf"], "owner/repo:Q8_0", True),
        (["tiny-Q8_0.gguf"], "owner/repo:Q4_0", False),
    ],
)
async def test_weights_that_were_cached_without_a_pin_are_kept(hub, repo, cached, name, is_kept):
    await to_thread(snapshot_download, "owner/repo", allow_patterns=cached)
    first, second = hub.main, hub.upload(repo)
    assert await served_commit(name) == (first if is_kept else second)


async def test_services_that_start_around_an_upload_agree(hub, repo):
    def meanwhile(_):
        if hub.main == first:
            hub.upload(repo)
            open_model("owner/repo")

    first = hub.main
    files = await to_thread(open_model, "owner/repo", weights=True, check=meanwhile)
    assert files.path.name == await served_commit(weights=False) != first


async def test_a_pull_that_is_refused_leaves_the_pin(hub, repo):
    first = await served_commit()
    update_json(repo / "generation_config.json", num_beams=4)
    hub.upload(repo)
    assert "sets num_beams" in (await run_command("pull", "owner/repo")).stderr
    assert await served_commit() == first


async def test_an_unknown_revision_is_named(hub):
    with pytest.raises(DraftmeshError, match="a revision that Hugging Face lacks"):
        await served_commit("owner/repo@v2")


@pytest.mark.parametrize("name", ["owner/repo", "owner/repo:Q4_0"])
@pytest.mark.parametrize("is_declared", [True, False], ids=["HF_HUB_OFFLINE", "unreachable"])
async def test_a_gguf_that_another_program_cached_opens_offline(hub, monkeypatch, name, is_declared):
    path = await to_thread(hf_hub_download, "owner/repo", "tiny-Q4_0.gguf")
    await hub.server.close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_declared)
    assert str(open_servable_model(name, EngineSettings()).path) == path


@pytest.mark.parametrize(
    ("file", "fields", "flags", "cause"),
    [
        ("config.json", {"model_type": "mamba"}, {}, "another attention function"),
        ("config.json", {"model_type": "t5"}, {}, "no causal language model"),
        ("config.json", {"model_type": "its-own-code"}, {}, "its-own-code"),
        ("config.json", {"model_type": "olmo2"}, {"quantize": "q8_0"}, "does not have the model_type 'olmo2'"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, {}, "quantized as fp8"),
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, {}, "AWQ"),
        ("config.json", {"quantization_config": {"group_size": 64, "bits": 4}}, {}, "quant_method"),
        ("generation_config.json", {"num_beams": 4}, {}, "sets num_beams"),
        ("tokenizer.json", {"model": 1}, {}, "tokenizer.json"),
    ],
)
async def test_safetensors_are_refused_before_they_are_downloaded(hub, repo, file, fields, flags, cause):
    update_json(repo / file, **fields)
    hub.upload(repo)
    with pytest.raises(DraftmeshError, match=cause):
        await to_thread(open_servable_model, "owner/repo", EngineSettings(**flags))
    assert all(name.endswith(".json") for name in hub.fetched)


async def test_a_model_for_the_generic_path_is_downloaded(hub, repo):
    update_json(repo / "config.json", model_type="olmo2")
    hub.upload(repo)
    await to_thread(open_servable_model, "owner/repo", EngineSettings())
    assert "model.safetensors" in hub.fetched


@pytest.mark.parametrize("honours_ranges", [True, False])
@pytest.mark.parametrize(
    ("changes", "format", "cause"),
    [
        ({"general.architecture": "mamba"}, "Q8_0", "the architecture 'mamba'"),
        ({"tokenizer.ggml.pre": "chameleon"}, "Q8_0", "the pre-tokenizer 'chameleon'"),
        ({}, "Q8_K", "as Q8_K, which is not supported"),
    ],
)
async def test_a_gguf_is_refused_from_the_headers_of_its_shards(hub, repo, changes, format, cause, honours_ranges):
    metadata = architecture_metadata(open_model(str(repo)).config) | tokenizer_metadata(repo) | changes
    metadata["general.description"] = "A header that takes several reads. " * 40_000
    tensors = {
        "token_embd.weight": Weight.of(np.zeros((1 << 15, 72), np.float32)),
        "blk.0.ffn_up.weight": Weight(format, (), np.zeros((1, 34 * 292), np.uint8)),
    }
    write_gguf(repo / "large-UD.gguf", metadata, tensors, tensors_per_shard=1)
    hub.upload(repo)
    hub.honours_ranges = honours_ranges
    with pytest.raises(DraftmeshError, match=cause):
        await to_thread(open_servable_model, "owner/repo:UD", EngineSettings())
    assert not hub.fetched
    assert hub.ranged_bytes < 3 << 20
