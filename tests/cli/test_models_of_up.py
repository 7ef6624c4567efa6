"""Which models `up` is asked for, and with which settings: by arguments, by variables and by tables in --config."""

import os
from pathlib import Path

import pytest

from draftmesh.cli import up
from draftmesh.cli.configuration import ENVIRONMENT, read_config
from draftmesh.cli.main import app
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.lineup import lineup
from draftmesh.mesh.settings import MeshSettings

TEAM = """
threads = 3
[up]
corpus = ["common"]
max-model-len = 100
[models.chat]
model = "owner/large:Q4_K_M"
draft_model = "owner/small"
corpus = "manual=docs"
max-model-len = 200
[models."owner/embed-1.5"]
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})

    def parse(command, text=""):
        (path := tmp_path / "team.toml").write_text(text)
        name, *tokens = command.split()
        monkeypatch.setattr(app, "config", (ENVIRONMENT, read_config(path, app, name, app[name])))
        return app.parse_args([name, *tokens], exit_on_error=False, print_error=False)[1]

    return parse


@pytest.fixture
def entries(parse, monkeypatch):
    monkeypatch.setattr(up, "Mesh", lambda settings, tables=(): lineup(settings, tables))

    def entries(arguments, text=""):
        bound = parse(f"up {arguments}", text)
        bound.apply_defaults()
        return {entry.name: entry for entry in up.mesh_for(*bound.arguments.values())}

    return entries


@pytest.mark.parametrize(
    ("arguments", "variable", "text", "names"),
    [
        ("", "", "", []),
        ("a b c", "", "", ["a", "b", "c"]),
        ("a --served-model-name n", "", "", ["n"]),
        ("", "v", "", ["v"]),
        ("a", "v", "model = 'f'", ["a"]),
        ("a b", "v", "", ["a", "b"]),
        ("", "", TEAM, ["chat", "owner/embed-1.5"]),
        ("chat", "", TEAM, ["chat"]),
        ("a chat", "", TEAM, ["a", "chat"]),
        ("", "v", TEAM, ["v", "chat", "owner/embed-1.5"]),
        ("--model owner/embed-1.5", "", TEAM, ["owner/embed-1.5", "chat"]),
    ],
)
def test_which_models_are_served(entries, arguments, variable, text, names):
    os.environ.update({"DRAFTMESH_MODEL": variable} if variable else {})
    assert list(entries(arguments, text)) == names


def test_an_empty_argument_does_not_mean_every_pulled_model(parse):
    parse("up")
    with pytest.raises(DraftmeshError, match="name is empty"):
        up.mesh_for(("",), MeshSettings())


def test_a_variable_stands_for_the_arguments(entries):
    os.environ["DRAFTMESH_MODELS"] = "a b"
    assert (list(entries("")), list(entries("c"))) == (["a", "b"], ["c"])
    with pytest.raises(DraftmeshError, match="not both"):
        entries("--model c")


def test_a_table_wins_over_the_rest_of_the_file_but_not_over_a_flag(entries):
    chat, other = (entry.settings for entry in entries("", TEAM).values())
    assert (chat.model, chat.draft_model, chat.max_model_len, chat.threads) == (
        "owner/large:Q4_K_M",
        "owner/small",
        200,
        3,
    )
    assert (other.model, other.draft_model, other.max_model_len) == ("owner/embed-1.5", None, 100)
    assert (chat.corpus, other.corpus) == ((Path("common"), Path("manual=docs")), (Path("common"),))
    assert [entry.settings.max_model_len for entry in entries("--max-model-len 50", TEAM).values()] == [50, 50]


def test_an_embedding_model_skips_common_flags_of_generation_and_refuses_its_own(entries):
    chat, other = entries("--train", TEAM).values()
    assert other.settings_for("generate").train
    assert (other.settings_for("embed").corpus, other.settings_for("embed").train) == ((), False)
    for entry in chat, entries("a --corpus docs")["a"]:
        with pytest.raises(DraftmeshError, match="--corpus is for a model that generates text"):
            entry.settings_for("embed")


@pytest.mark.parametrize(
    ("arguments", "text", "sentence"),
    [
        ("a a", "", "named twice"),
        ("a --model b", "", "not both"),
        ("a b --served-model-name n", "", "names a single model"),
        ("--served-model-name n", "", "names a single model"),
        ("a b --draft-model d", "", "--draft-model is for one model"),
        ("--chat-template t", "", "--chat-template is for one model"),
        ("a b --engine vllm=http://127.0.0.1:1", "", "--engine is for one model"),
        ("a b --watch", "", "--watch follows"),
        ("--workers 0", "", "--workers 0 needs --engine"),
        ("--model m --served-model-name chat", TEAM, "Two models have the name 'chat'"),
        ("", "[models.a]\n[models.a]", "not TOML"),
        (
            "",
            "[models.a]\nquantise = 'q8_0'",
            "for the model 'a', which is not a flag of a model. Did you mean quantize",
        ),
        ("", "[models.a]\nport = 1", "applies to the whole mesh"),
        ("", "[models.a]\nmemory-gb = 1", "applies to the whole mesh"),
        ("", "[models.a]\nserved-model-name = 'b'", "the name of its table"),
        ("", "[models.a]\nmodel = ''", "`model` is empty"),
        ("", "[models.a]\nquantize = 'Q8_0'", "Expected one of 'q8_0', 'q4_0'"),
        ("", "[models.a]\nthreads = 0", "invalid value 0"),
        ("", "[models.a]\ncorpus = [1]", r"invalid value \[1\]"),
        ("", "[models.a]\nmax_running = 1\nmax-running = 2", "in two ways"),
        ("", "[models.a]\nworkers = 0\n[models.b]", "a: --workers 0 needs --engine"),
        ("", "[models.qwen2.5]", 'Quote a name with dots: "qwen2.5"'),
        ("", "[[models]]\nmodel = 'a'", "a table, as in"),
        ("", "[model.a]", "Did you mean models"),
    ],
)
def test_what_would_be_misapplied_is_refused(entries, arguments, text, sentence):
    with pytest.raises(DraftmeshError, match=sentence):
        entries(arguments, text)


def test_another_command_takes_a_tables_name_for_its_model(parse):
    worker = parse("worker --model chat", TEAM).arguments["settings"]
    assert (worker.model, worker.model_name, worker.draft_model) == ("owner/large:Q4_K_M", "chat", "owner/small")
    assert parse("worker --model other", TEAM).arguments["settings"].draft_model is None
