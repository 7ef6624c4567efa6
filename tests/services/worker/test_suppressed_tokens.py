"""Tokens that a model's own files ban, against transformers' `generate`."""

import json
import shutil

import pytest
import torch
import transformers
from msgspec.structs import replace

from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Grammar, Sampling
from tests.harness.gguf import convert
from tests.harness.models import accepted_in, output_of, run_engine

GREEDY = GenerateRequest(prompt_ids=[70, 71, 72], max_tokens=16, sampling=Sampling(temperature=0))


def engine_for(path, **settings):
    settings |= {"kv_cache_gb": 0.01, "fixed_draft": True, "draft_tokens": 8, "threads": 1}
    return load_engine(open_model(str(path)), EngineSettings(**settings))


def suppressing(source, folder, tokens):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens, "eos_token_id": 2}))
    return folder


@pytest.mark.parametrize("path", ["fast", "generic", "gguf"])
def test_the_output_is_that_of_transformers_whatever_is_drafted(tiny_chat_model, tmp_path, path):
    unbanned = output_of(*run_engine(engine_for(tiny_chat_model), [GREEDY]))
    banned = [unbanned[2], unbanned[5], 10**6]
    folder = suppressing(tiny_chat_model, tmp_path / "model", banned)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = network.generate(torch.tensor([GREEDY.prompt_ids]), max_new_tokens=16)[0, 3:].tolist()
    assert expected != unbanned

    if path == "gguf":
        metadata = {"tokenizer.ggml.suppress_tokens": banned}
        engine = engine_for(convert(tiny_chat_model, tmp_path / "m.gguf", changes=metadata))
    else:
        engine = engine_for(folder, implementation=path)
    requests = [
        replace(GREEDY, speculation=False),
        replace(GREEDY, sampling=Sampling(temperature=0, logit_bias={banned[0]: 100})),
        replace(GREEDY, prediction_ids=unbanned),
        replace(GREEDY, prediction_ids=expected),
    ]
    results = run_engine(engine, requests)
    assert list(map(output_of, results)) == [expected] * 4
    assert accepted_in(results[-1])


def test_a_grammar_chooses_among_the_other_tokens(tiny_chat_model, tmp_path):
    a, b = map(open_model(str(tiny_chat_model)).tokenizer(control_tokens=False).token_to_id, "ab")
    engine = engine_for(suppressing(tiny_chat_model, tmp_path / "model", [a]))
    request = replace(GREEDY, sampling=Sampling(temperature=50))
    either, only = (replace(request, grammar=Grammar(f"start: /{pattern}/", "p")) for pattern in ("[ab]{20}", "a"))
    sampled, [failure] = run_engine(engine, [either, only])
    assert output_of(sampled) == [b] * 16
    assert "suppress_tokens" in failure.message
