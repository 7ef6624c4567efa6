"""What is found out about models before any is loaded, and what the greeting makes of it."""

import shutil

import pytest

from draftmesh.cli.greeting import greeting
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.lineup import lineup, pulled_entry
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.surveyor import survey_named, survey_pulled
from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.model_files import open_model


def test_a_common_context_is_lowered_to_a_models_limit_and_its_own_is_not(tiny_chat_model):
    common, model = MeshSettings(max_model_len=10**6, memory_gb=4), {"model": str(tiny_chat_model)}
    found = survey_named(lineup(common, {"a": model, "b": model | {"max_model_len": 64}})).models
    limit = open_model(str(tiny_chat_model)).config["max_position_embeddings"]
    assert [each.offer.context for each in found] == [limit, 64]
    with pytest.raises(DraftmeshError, match=r"^b: --max-model-len is 1000000"):
        survey_named(lineup(common, {"a": model, "b": model | {"max_model_len": 10**6}}))


@pytest.mark.parametrize(("memory_gb", "fits"), [(4, True), (0.05, False)])
def test_a_pulled_model_that_is_damaged_or_too_large_stops_nothing(memory_gb, fits, tiny_chat_model, tmp_path):
    damaged = shutil.copytree(tiny_chat_model, tmp_path / "damaged")
    (damaged / "config.json").write_text("{")
    paths = {"damaged": damaged, "whole": tiny_chat_model}
    found = survey_pulled([pulled_entry(MeshSettings(memory_gb=memory_gb), n, str(p)) for n, p in paths.items()])
    [whole] = found.models
    assert "config.json" in found.skipped["damaged"]
    assert whole.refusal is None if fits else "--memory-gb leaves it 0.05 GiB" in whole.refusal


def test_a_folder_that_goes_after_the_start_is_not_looked_for_on_the_hub(tiny_chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny_chat_model, tmp_path / "models" / "chat")
    tables = {"a": {"model": "models/chat", "draft_model": "models/chat"}}
    [found] = survey_named(lineup(MeshSettings(memory_gb=4), tables)).models
    assert found.settings.model == found.settings.draft_model == found.offer.path == str(folder)


def test_the_greeting_lists_the_models_and_tries_one_that_generates():
    offers = [
        Offer(name="embed", path="", task="embed", context=512, memory_bytes=1 << 29),
        Offer(name="chat", path="", context=32768, memory_bytes=12 << 30),
    ]
    options = {"has_keys": False, "learn": False, "examples_in": None, "could_use_kernels": False, "stored": []}
    text = " ".join(greeting("http://here", offers, **options).split())
    assert "embed embed 512 0.50 GiB chat generate 32,768 12.0 GiB" in text
    assert '{"model": "chat", "messages"' in text
    assert "curl http://here/v1/embeddings" in greeting("http://here", offers[:1], **options)
