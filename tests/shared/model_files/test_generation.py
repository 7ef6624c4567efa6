"""A model's own settings for decoding, against the keys that transformers and llama.cpp know."""

import json
import shutil

import gguf
import pytest
import transformers

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import generation, open_model
from tests.harness.gguf import tokenizer_metadata, write_gguf


@pytest.fixture
def with_config(tiny_chat_model, tmp_path):
    def open_folder(**fields):
        folder = shutil.copytree(tiny_chat_model, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(fields))
        return open_model(str(folder))

    return open_folder


@pytest.fixture
def with_sampling(tiny_chat_model, tmp_path):
    def open_gguf(**fields):
        keys = {f"general.sampling.{name}": value for name, value in fields.items()}
        return open_model(str(write_gguf(tmp_path / "m.gguf", tokenizer_metadata(tiny_chat_model) | keys)))

    return open_gguf


def test_every_key_of_transformers_has_one_verdict():
    verdicts = [*generation.GenerationConfig.__struct_fields__, *generation.REFUSED, *generation.HARMLESS]
    assert sorted(verdicts) == sorted(transformers.GenerationConfig().to_dict())


def test_every_sampling_key_of_gguf_has_one_verdict():
    known = [key for name, key in vars(gguf.Keys.General).items() if name.startswith("SAMPLING_")]
    verdicts = [*generation.GGUF_HONOURED, *generation.GGUF_REFUSED, *generation.GGUF_HARMLESS]
    assert sorted(f"general.sampling.{name}" for name in verdicts) == sorted(known)


def test_a_file_that_spells_out_the_defaults_of_transformers_is_served(with_config):
    config = transformers.GenerationConfig()
    files = with_config(**config.to_dict() | config._get_default_generation_params() | {"do_sample": True, "own": 1})
    assert files.sampling_defaults == {"temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}
    assert not files.suppressed_token_ids


def test_a_model_that_turns_sampling_off_is_greedy_by_default(with_config):
    assert with_config(do_sample=False, temperature=0.6).sampling_defaults == {"temperature": 0}
    assert with_config(temperature=0.6).sampling_defaults == {"temperature": 0.6}


def test_single_tokens_are_banned_or_end_the_answer(with_config):
    files = with_config(suppress_tokens=[7], bad_words_ids=[[8], [9]], eos_token_id=9, stop_strings="<|im_start|>")
    assert files.suppressed_token_ids == {7, 8}
    assert files.end_token_ids == {2, 9, files.tokenizer(control_tokens=True).token_to_id("<|im_start|>")}


@pytest.mark.parametrize(
    ("key", "value"),
    [*((key, 3) for key in generation.REFUSED), ("bad_words_ids", [[7, 8]]), ("stop_strings", ["\nUser:"])],
)
def test_a_way_of_decoding_that_we_lack_is_refused_by_name(with_config, key, value):
    with pytest.raises(DraftmeshError, match=f"generation_config.json sets {key} "):
        _ = with_config(**{key: value}).end_token_ids


@pytest.mark.parametrize(
    ("fields", "defaults"),
    [
        ({"temp": 0.5, "top_k": 64, "mirostat": 0, "mirostat_tau": 5.0}, {"temperature": 0.5, "top_k": 64}),
        ({"penalty_repeat": 1.5, "penalty_last_n": -1}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {}),
        ({"penalty_last_n": 64, "xtc_probability": 0.0, "xtc_threshold": 0.1}, {}),
    ],
)
def test_a_ggufs_sampling_keys_are_the_defaults(with_sampling, fields, defaults):
    assert with_sampling(**fields).sampling_defaults == defaults


@pytest.mark.parametrize(
    "fields",
    [{"mirostat": 2}, {"xtc_probability": 0.5}, {"penalty_last_n": 64, "penalty_repeat": 1.5}, {"dry_multiplier": 0.8}],
)
def test_a_ggufs_sampler_that_we_lack_is_refused_by_name(with_sampling, fields):
    with pytest.raises(DraftmeshError, match=f"sets general.sampling.{next(iter(fields))} "):
        _ = with_sampling(**fields).sampling_defaults
