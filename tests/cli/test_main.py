import os
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import pytest

from draftmesh.cli.main import app
from draftmesh.cli.supervisor import environment
from draftmesh.cli.up import UpSettings, child_settings, corpus_name
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners import select as loading
from tests.harness.models import load
from tests.harness.processes import run_command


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
    up = UpSettings(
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
    children = child_settings(UpSettings(model="m", workers=2), *range(1, 10))
    workers = [settings for command, settings in children if command == "worker"]
    assert [worker.threads for worker in workers] == [3, 3]
    assert [(w.port, w.kv_events_port, w.kv_replay_port) for w in workers] == [(4, 5, 6), (7, 8, 9)]


def test_corpus_names_follow_the_path():
    assert corpus_name(Path("a/my notes.txt")) == corpus_name(Path("b/../a/my notes.txt").absolute())
    assert corpus_name(Path("a/my notes.txt")) != corpus_name(Path("b/my notes.txt"))
    assert corpus_name(Path("a/my notes.txt")).startswith("my-notes-")
