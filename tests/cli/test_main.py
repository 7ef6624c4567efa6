import asyncio
import os
import re
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import pytest

from draftmesh.cli.configuration import ENVIRONMENT, read_config
from draftmesh.cli.help import COMMON_FLAGS
from draftmesh.cli.main import app
from draftmesh.corpus_files.names import corpus_name, named_paths
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.settings import MeshSettings, child_settings
from draftmesh.mesh.supervisor import environment
from draftmesh.services.worker.runners import select as loading
from tests.harness.models import load
from tests.harness.processes import run_command
from tests.test_docs import FLAG, flags_of


async def test_version():
    assert (await run_command("--version")).stdout.strip() == version("draftmesh")


def test_no_command_imports_torch_before_it_runs():
    code = "import sys, draftmesh.cli.up, draftmesh.cli.bench; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_extra_is_one_sentence(monkeypatch, tiny_chat_model):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(DraftmeshError, match=r"draftmesh\[worker\]"):
        load(tiny_chat_model, implementation="generic")


def test_children_read_back_the_settings_of_up(monkeypatch):
    monkeypatch.setenv("DRAFTMESH_INSTRUCTION_SET", "portable")  # The settings of `up` are the only ones that count.
    up = MeshSettings(
        model="my models/--odd",
        host="0.0.0.0",
        redis_url="redis://:pass word@127.0.0.1",
        fixed_draft=True,
        max_model_len=99,
        threads=3,
        allow_processor=("typical", "other"),
        metrics_prefix="vllm:",
    )
    for command, settings in child_settings(up, *range(1, 7)):
        monkeypatch.setattr(os, "environ", environment(settings))
        assert app.parse_args([command])[1].arguments["settings"] == settings
        shared = {field.name for field in fields(settings)} & {field.name for field in fields(up)} - {"host", "port"}
        assert all(getattr(settings, name) == getattr(up, name) for name in shared)
        assert settings.host == ("0.0.0.0" if command == "gateway" else "127.0.0.1")


def test_workers_split_the_cores_and_no_port_is_left_to_chance(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(7), raising=False)
    children = child_settings(MeshSettings(model="m", workers=2), *range(1, 10))
    workers = [settings for command, settings in children if command == "worker"]
    assert [worker.threads for worker in workers] == [3, 3]
    assert [(w.port, w.kv_events_port, w.kv_replay_port) for w in workers] == [(4, 5, 6), (7, 8, 9)]


def test_corpus_names_follow_the_path():
    assert corpus_name(Path("a/my notes.txt")) == corpus_name(Path("b/../a/my notes.txt").absolute())
    assert corpus_name(Path("a/my notes.txt")) != corpus_name(Path("b/my notes.txt"))
    assert corpus_name(Path("a/my notes.txt")).startswith("my-notes-")


def test_a_corpus_is_named_unless_the_whole_flag_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("year=2025").mkdir()
    Path("year=2025/a.txt").touch()
    plain = [Path("year=2025"), Path("year=2025/*.txt"), Path("a/b=c")]
    found = named_paths((*plain, Path("docs =x/y=z"), Path("docs=more")))
    assert found == {corpus_name(path): [path] for path in plain} | {"docs": [Path("x/y=z"), Path("more")]}


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse(text, *tokens):
        (path := tmp_path / "draftmesh.toml").write_text(text)
        monkeypatch.setattr(app, "config", (ENVIRONMENT, read_config(path, app, tokens[0], app[tokens[0]])))
        return app.parse_args(tokens, exit_on_error=False)[1].arguments["settings"]

    return parse


def test_flags_win_over_variables_and_those_over_the_file(parse, monkeypatch):
    monkeypatch.setenv("DRAFTMESH_THREADS", "2")
    text = (
        '\ufeffmodel = "m"\nthreads = 1\nmax_tokens = 5\nport = 1\nlearn = true\ncorpus = ["a b", "c"]\n[up]\nport = 2'
    )
    found = parse(text, "serve")
    assert (found.model, found.threads, found.port, found.learn) == ("m", 2, 2, True)
    assert found.corpus == (Path("a b"), Path("c"))
    found = parse(text, "up", "--model", "other", "--threads", "3")
    assert (found.model, found.threads, parse(text, "worker").port) == ("other", 3, 1)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("modle = 'm'", "Did you mean model"),
        ("[up]\nlimit = 1", "not a flag of `up`"),
        ("[upp]", "not a command"),
        ("=", "not TOML"),
    ],
)
def test_a_bad_config_is_named(parse, text, sentence):
    with pytest.raises(DraftmeshError, match=sentence):
        parse(text, "up")


async def test_a_misspelt_variable_is_named_and_another_commands_is_not(tmp_path):
    (config := tmp_path / "c.toml").write_text(f'data-dir = "{tmp_path}"')
    result = await run_command("secret", "--config", config, DRAFTMESH_MODLE="hush", DRAFTMESH_WORKERS="2")
    assert result.stderr == "Warning: DRAFTMESH_MODLE is not a setting, and is ignored. Did you mean DRAFTMESH_MODEL?\n"
    assert result.stdout.strip() == (tmp_path / "store/secret").read_text()


async def test_help_has_a_dozen_flags_and_points_to_the_rest():
    text = (await run_command("up", "--help", COLUMNS="80")).stdout
    assert len(re.findall(r"^│ --", text, re.MULTILINE)) == 12
    assert "draftmesh up --help-all" in text
    assert len(text.splitlines()) < 45


def test_the_common_flags_exist():
    for command, names in COMMON_FLAGS.items():
        assert {f"--{name}" for name in names.split()} <= flags_of(app[command]) | {"--config"}


async def test_help_all_has_every_flag_and_the_everyday_ones_first():
    text = (await run_command("up", "--help-all", COLUMNS="200")).stdout
    assert flags_of(app["up"]) - set(FLAG.findall(text)) <= {
        "*",
        "MODELS",
        "--planned-cache-gb",
        "--help",
        "--help-all",
        "--version",
    }
    places = [text.index(word) for word in ("Everyday", " --corpus ", "Drafting", " --history-depth ", "Limits")]
    assert places == sorted(places)


async def test_bash_completes_a_flag():
    script = (await run_command("completion", "bash")).stdout
    words = "COMP_WORDS=(draftmesh up --draft-m); COMP_CWORD=2; _draftmesh; echo $COMPREPLY"
    result = await asyncio.to_thread(
        subprocess.run, ["bash"], input=f"{script}\n{words}", capture_output=True, text=True
    )
    assert result.stdout.strip() == "--draft-model"


async def test_a_config_may_follow_a_commands_paths(tiny_chat_model, tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"prompt": "a", "output": "b"}')
    (config := tmp_path / "c.toml").write_text(f'model = "{tiny_chat_model}"\ncorpus = ["own={log}"]')
    assert "Corpus tokens: 1." in (await run_command("replay", log, "--config", config)).stdout
