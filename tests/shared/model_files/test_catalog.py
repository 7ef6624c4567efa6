"""What `pull`, `list` and `rm` do to a Hugging Face cache that other programs use too."""

import asyncio
import json
import shutil
from asyncio import to_thread

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store, try_link_from_shared_store

from draftmesh.cli.models import list_models, rm
from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.catalog import everything_pulled, pulled
from draftmesh.shared.model_files.hub import pull
from draftmesh.shared.model_files.hub_cache import HubModel
from draftmesh.shared.model_files.hub_record import blob_of
from tests.harness.gguf import convert
from tests.harness.hub import serve_hub
from tests.harness.processes import DRAFTMESH, environment, run_command, until

PLAIN, Q8, Q4 = "owner/repo", "owner/repo:Q8_0", "owner/repo:Q4_0"


@pytest.fixture
def repo(tiny_chat_model, tmp_path):
    folder = shutil.copytree(tiny_chat_model, tmp_path / "repo")
    for tag in "Q8_0", "Q4_0":
        convert(folder, folder / f"tiny-{tag}.gguf", changes={"general.name": tag})
    (folder / "README.md").write_text("A model.")
    return folder


@pytest.fixture
async def hub(repo, aiohttp_server, monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    hub = await serve_hub(aiohttp_server, monkeypatch, repo, tmp_path / "cache")
    hub.folder = HubModel.parse(PLAIN).folder
    yield hub
    hub.stalls.clear()


async def fetch(*names, weights=True):
    await asyncio.gather(*(to_thread(pull, name, weights=weights) for name in names))


def contents(hub):
    """Each link and blob of the repository, with its bytes. The hub's own scan must find the cache in order."""
    assert not scan_cache_dir(hub.folder.parent).warnings
    paths = [*hub.folder.glob("snapshots/**/*"), *hub.folder.glob("blobs/*")]
    return {path: path.read_bytes() for path in paths if not path.is_dir()}


def names():
    return [model.name for model in pulled()]


async def test_several_are_pulled_past_a_failure_and_then_listed_and_removed(hub, repo, capsys):
    done = await run_command("pull", PLAIN, "owner/repo:Q2_K", Q8)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "Error: Could not pull owner/repo:Q2_K.")
    await hub.server.close()
    list_models(json=True)
    rows = json.loads(capsys.readouterr().out)["data"]
    assert [(row["name"], row["task"]) for row in rows] == [(PLAIN, "generate"), (Q8, "generate")]
    assert rows[1]["size_bytes"] == (repo / "tiny-Q8_0.gguf").stat().st_size
    assert open_model(Q8, weights=True, offline=True).path == pulled()[1].path
    with pytest.raises(DraftmeshError, match=f"has not been pulled. Did you mean {Q8}"):
        rm(PLAIN, Q4)
    assert names() == [PLAIN, Q8]
    rm(PLAIN, Q8.lower())
    assert not hub.folder.exists()


async def test_a_model_with_only_pickled_weights_is_not_taken_for_pulled(hub, repo):
    (repo / "model.safetensors").rename(repo / "pytorch_model.bin")
    hub.upload(repo)
    with pytest.raises(DraftmeshError, match="a pickle, which is never read; convert it, or name a GGUF"):
        await fetch(PLAIN)
    assert (hub.fetched, everything_pulled()) == ([], [])


async def test_offline_downloads_nothing(hub):
    await fetch(PLAIN, weights=False)
    hub.fetched.clear()
    assert open_model(PLAIN, offline=True).tokenizer_fingerprint
    for name in PLAIN, Q8:
        with pytest.raises(DraftmeshError, match=f"run `draftmesh pull {name}`"):
            await to_thread(open_model, name, weights=True, offline=True)
    assert (hub.fetched, names(), len(everything_pulled())) == ([], [], 1)


async def test_files_of_other_programs_stay_whether_they_came_before_or_after(hub, capsys):
    await to_thread(hf_hub_download, PLAIN, "model.safetensors")
    theirs = contents(hub)
    await to_thread(open_model, PLAIN, weights=True)
    ours = contents(hub).keys() - theirs.keys()
    await to_thread(hf_hub_download, PLAIN, "README.md")
    expected = {path: data for path, data in contents(hub).items() if path not in ours}
    rm(PLAIN)
    assert (contents(hub), names()) == (expected, [])
    assert "from another program" in capsys.readouterr().out


@pytest.mark.parametrize("ours_first", [True, False])
async def test_a_blob_stays_for_another_programs_snapshot(hub, repo, ours_first):
    steps = [lambda: pull(Q8, weights=True), lambda: hf_hub_download(PLAIN, "tiny-Q8_0.gguf")]
    for step in steps if ours_first else reversed(steps):
        hub.upload(repo)
        await to_thread(step)
    rm(Q8)
    assert list(contents(hub).values()) == [(repo / "tiny-Q8_0.gguf").read_bytes()] * 2


async def test_a_file_that_another_program_fetched_again_is_no_longer_ours(hub):
    await fetch(Q8)
    for path in contents(hub):
        path.unlink()
    await to_thread(hf_hub_download, PLAIN, "tiny-Q8_0.gguf")
    theirs = contents(hub)
    rm(Q8)
    assert contents(hub) == theirs != {}


async def test_names_that_share_files_free_them_with_the_last(hub, repo):
    first = f"owner/repo@{hub.main}:Q8_0"
    await fetch(Q8, first, Q4, "owner/repo:tiny-Q8_0.gguf", PLAIN)  # All at once, to race for the record.
    (repo / "config.json").write_text((repo / "config.json").read_text() + "\n")
    hub.upload(repo)
    await fetch(Q8, PLAIN)
    for name in (left := names()).copy():
        rm(name)
        left.remove(name)
        assert names() == left
        assert all(open_model(each, weights=True, offline=True).config for each in left)
    assert not hub.folder.exists()


async def test_the_store_that_repositories_share_keeps_a_blob_until_none_needs_it(hub):
    await fetch(Q8, Q4)
    model, cache = HubModel.parse(PLAIN), hub.folder.parent
    blobs = [blob_of(each.path) for each in pulled()]
    size = blobs[0].stat().st_size
    with model.record.editing() as record:  # A download through Xet would have left the blobs like this.
        for blob, digit in zip(blobs, "ab", strict=True):
            assert publish_blob_to_shared_store(
                blob_path=blob, xet_hash=digit * 64, cache_dir=cache, expected_size=size
            )
            record.fetched[f"blobs/{blob.name}"] = blob.lstat().st_mtime_ns
    (theirs := cache / "models--other--repo/blobs/etag").parent.mkdir(parents=True)
    assert try_link_from_shared_store(blob_path=theirs, xet_hash="a" * 64, cache_dir=cache, expected_size=size)
    rm(Q8, Q4)
    assert theirs.stat().st_size == size
    assert not (cache / "blobs/bb" / ("b" * 64)).exists()


async def test_a_killed_download_is_not_offered_and_is_removed(hub, repo):
    convert(repo, repo / "tiny-F32.gguf", tensors_per_shard=8)
    hub.upload(repo)
    hub.stalls = {max(repo.glob("tiny-F32-*")).name}
    process = await asyncio.create_subprocess_exec(*DRAFTMESH, "pull", "owner/repo:F32", env=environment())
    try:
        shards = len(list(repo.glob("tiny-F32-*")))
        await until(lambda: len(list(hub.folder.glob("blobs/*"))) == shards, "the last shard's download")
        with pytest.raises(DraftmeshError, match="Another draftmesh is fetching"):
            rm("owner/repo:F32")
    finally:
        process.kill()
        await process.wait()
    assert list(hub.folder.glob("blobs/*.incomplete"))
    assert [(model.name, model.path) for model in everything_pulled()] == [("owner/repo:F32", None)]
    rm("owner/repo:F32")
    assert not hub.folder.exists()


async def test_a_file_that_another_program_is_fetching_stays_its_own(hub):
    hub.stalls = {"tiny-Q8_0.gguf"}
    theirs = asyncio.create_task(to_thread(hf_hub_download, PLAIN, "tiny-Q8_0.gguf"))
    await until(lambda: list(hub.folder.glob("blobs/*.incomplete")), "the other program's download")
    ours = asyncio.create_task(fetch(Q8))
    await until(lambda: (usage := HubModel.parse(Q8).usage()) and usage.unfinished_since, "our download")
    hub.stalls.clear()
    await asyncio.gather(theirs, ours)
    before = contents(hub)
    rm(Q8)
    assert contents(hub) == before


@pytest.mark.parametrize("is_used_again", [False, True])
async def test_a_model_from_before_the_record_is_served_and_its_files_are_kept(hub, capsys, is_used_again):
    await to_thread(snapshot_download, PLAIN, revision=hub.main, allow_patterns="tiny-Q8_0.gguf")
    (hub.folder / "refs").mkdir(exist_ok=True)
    (hub.folder / "refs/draftmesh@main@q8_0").write_text(hub.main)
    if is_used_again:
        await to_thread(open_model, Q8, weights=True)
    before = contents(hub)
    assert names() == [Q8]
    rm(Q8)
    assert (contents(hub), names()) == (before, [])
    assert "hf cache rm model/owner/repo" in capsys.readouterr().out


@pytest.mark.parametrize(("text", "cause"), [("{", "Cannot read"), ('{"version": 2, "usages": 1}', "newer draftmesh")])
async def test_a_record_that_cannot_be_read_stops_only_rm(hub, text, cause):
    await fetch(Q8)
    (record := hub.folder / "draftmesh.json").write_text(text)
    await fetch(Q4)
    with pytest.raises(DraftmeshError, match=cause):
        rm(Q8)
    assert (names(), record.read_text()) == ([Q4, Q8], text)


async def test_a_draft_head_is_listed_but_not_offered(hub, repo, capsys):
    config = json.loads((repo / "config.json").read_text()) | {"architectures": ["LlamaForCausalLMEagle3"]}
    (repo / "config.json").write_text(json.dumps(config))
    hub.upload(repo)
    await fetch(PLAIN)
    list_models()
    assert names() == []
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == [PLAIN, "draft", "head"]


@pytest.mark.parametrize("weights", [["model.safetensors"], ["model.safetensors.index.json", "model-1.safetensors"]])
async def test_modules_are_fetched_and_second_copies_of_the_weights_are_not(hub, tmp_path, weights):
    wanted = ["config.json", "modules.json", "sentence_bert_config.json", "1_Pooling/config.json", *weights]
    wanted += ["2_Dense/config.json", "2_Dense/model.safetensors"]
    copies = ["pytorch_model.bin", "model.fp16.safetensors", "2_Dense/pytorch_model.bin", "onnx/config.json"]
    for name in *wanted, *copies:
        (path := tmp_path / "encoder" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name, "weight_map": {"w": weights[-1]}}))
    hub.upload(tmp_path / "encoder")
    await fetch(PLAIN)
    assert sorted(hub.fetched) == sorted(wanted)
    rm(PLAIN)
    assert not hub.folder.exists()
