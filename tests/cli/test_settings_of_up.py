"""Every setting of a service reaches it through `up`, and every flag that a message names exists."""

import ast
import json
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from draftmesh.cli.configuration import ENVIRONMENT, read_config
from draftmesh.cli.main import app
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.settings import MeshSettings, child_settings
from draftmesh.mesh.supervisor import environment
from tests.test_docs import FLAG, flags_of

SOURCE = Path(__file__).parents[2] / "src/draftmesh"
PORTS = range(1, 7)
SERVICES = dict(child_settings(MeshSettings(model="m"), *PORTS))
_PRIVATE = "Only the gateway checks keys, so `up` keeps this service on a free port of loopback."
CHOSEN_BY_UP = {
    "gateway": {
        "port": "`up` claims --port before the slow steps, and passes on the port that it got.",
        "launcher_url": "It is the address of `up` itself.",
        "only_model": "With a launcher, the gateway offers no other models anyway.",
        "ingest_url": "It is the address of a child.",
        "kv_index_url": "It is the address of a child.",
        "worker_url": "They are the addresses of its children. Other workers join through the store.",
        "weights_id": "It is that of the weights which its workers load.",
    },
    "ingest-server": {"host": _PRIVATE, "port": _PRIVATE},
    "kv-index": {
        "host": _PRIVATE,
        "port": _PRIVATE,
        "connect": "It comes from events= in --engine, so that the gateway and the index call a pod the same.",
        **dict.fromkeys(["bind", "replay_port", "count_duplicates"], "The index follows only the pods of --engine."),
    },
    "worker": {
        "host": _PRIVATE,
        "port": _PRIVATE,
        **dict.fromkeys(["kv_events_port", "kv_replay_port"], "Each worker needs a port of its own."),
        **dict.fromkeys(["weights_id", "tokenizer_fingerprint"], "They are those of the files that `up` started with."),
        "planned_cache_gb": "It is the model's share of the memory budget.",
        "private_kv_events": "The events hold prompts, and only the mesh's own kv-index needs them.",
    },
}
PASSED_ON = [
    (command, field.name)
    for command, settings in SERVICES.items()
    for field in fields(settings)
    if field.name not in CHOSEN_BY_UP[command]
]
# Values for the settings that would refuse one made up from their type.
EXAMPLES = {
    "engine": ("vllm=http://127.0.0.1:1", "sglang=http://127.0.0.1:2"),
    "mesh_secret": "5" * 64,
    "tier_weight": ("disk=0.3", "cpu=0.7"),
}
NEEDS = {"corpus_nodes": ["--policy", "recency"]}
FOREIGN_FLAGS = {"cli/spellings.py": {"--ctx-size"}}


def example(argument):
    """A value other than the default."""
    name, default = argument.field_info.name, argument.field_info.default
    if name in EXAMPLES:
        return EXAMPLES[name]
    if get_origin(argument.hint) is tuple:
        return "first", "second"
    kind = argument.hint if get_origin(argument.hint) is Literal else (*get_args(argument.hint), argument.hint)[0]
    if get_origin(kind) is Literal:
        return next(choice for choice in get_args(kind) if choice != default)
    if kind is bool:
        return not default
    return "two words" if kind is str else (default or 2) + 1


def parse(*tokens):
    return app.parse_args(tokens, exit_on_error=False, print_error=False)[1].arguments["settings"]


@pytest.fixture(scope="module")
def arguments_of_up():
    arguments = app["up"].assemble_argument_collection(default_parameter=app.default_parameter)
    return {argument.field_info.name: argument for argument in arguments}


@pytest.mark.parametrize(("command", "name"), PASSED_ON)
def test_a_setting_reaches_its_service(command, name, arguments_of_up, monkeypatch, tmp_path):
    assert name in arguments_of_up, "Add it to MeshSettings, or give the reason in CHOSEN_BY_UP."
    value, flag = example(arguments_of_up[name]), "--" + name.replace("_", "-")
    words = list(map(str, value if isinstance(value, tuple) else [value]))
    up = ["up", *([] if name == "model" else ["--model=m"]), *NEEDS.get(name, [])]

    monkeypatch.setattr(os, "environ", {})
    by_flag = parse(*up, *(f"{flag}={word}" for word in words))
    monkeypatch.setattr(os, "environ", {f"DRAFTMESH_{name.upper()}": " ".join(words)})
    by_variable = parse(*up)
    monkeypatch.setattr(os, "environ", {})
    (path := tmp_path / "draftmesh.toml").write_text(f"[up]\n{flag[2:]} = {json.dumps(value)}")
    with monkeypatch.context() as patch:
        patch.setattr(app, "config", (ENVIRONMENT, read_config(path, app, "up", app["up"])))
        by_config = parse(*up)
    assert by_flag == by_variable == by_config

    monkeypatch.setattr(os, "environ", environment(dict(child_settings(by_flag, *PORTS))[command]))
    assert getattr(parse(command), name) == value != getattr(SERVICES[command], name)


def test_a_value_of_a_list_keeps_its_spaces(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    up = parse(
        "up", "--model=m", "--tier-weight=local disk=0.3", "--tier-weight=cpu = 0.7", '--allow-processor=my "own" one'
    )
    children = dict(child_settings(up, *PORTS))
    monkeypatch.setattr(os, "environ", environment(children["kv-index"]))
    assert parse("kv-index").tier_weights == {"local disk": 0.3, "cpu": 0.7}
    monkeypatch.setattr(os, "environ", environment(children["worker"]))
    assert parse("worker").allow_processor == ('my "own" one',)


@pytest.mark.parametrize(
    ("variable", "values"),
    [('["My Notes/", "*.log"]', ("My Notes/", "*.log")), ("[ab]* [cd]", ("[ab]*", "[cd]")), ("[1]", ("[1]",))],
)
def test_a_variable_gives_a_list_as_words_or_as_json(variable, values, monkeypatch):
    monkeypatch.setattr(os, "environ", {"DRAFTMESH_EXCLUDE": variable, "DRAFTMESH_SERVED_MODEL_NAME": variable})
    settings = parse("up", "--model=m")
    assert (settings.exclude, settings.served_model_name) == (values, variable)


@pytest.mark.parametrize("flag", ["--cors-origin", "--allowed-host"])
def test_two_names_in_one_value_are_refused_since_neither_would_match(flag, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(DraftmeshError, match=f"{flag} takes one value"):
        child_settings(parse("up", "--model=m", flag, "a.example, b.example"), *PORTS)


def test_the_settings_that_up_chooses_exist():
    for command, reasons in CHOSEN_BY_UP.items():
        assert reasons.keys() <= {field.name for field in fields(SERVICES[command])}


def named_flags(path):
    """The flags in a file's strings, which are its messages and its help. A pattern such as `--a-{b}` is left out."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".pyx":
        return set(FLAG.findall(" ".join(re.findall(r'"[^"\n]*"', text))))
    nodes = ast.walk(ast.parse(text))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return set(FLAG.findall(" ".join(strings)))


def test_every_flag_that_the_source_names_exists():
    known = flags_of(app) | {"--config"}
    paths = [*SOURCE.rglob("*.py"), *(SOURCE / "cython_ext").rglob("*.pyx")]
    unknown = {str(path.relative_to(SOURCE)): flags for path in paths if (flags := named_flags(path) - known)}
    assert unknown == FOREIGN_FLAGS


@pytest.mark.parametrize("command", SERVICES)
def test_a_service_advises_only_flags_that_up_has_or_chooses(command):
    chosen = {"--" + name.replace("_", "-") for reasons in CHOSEN_BY_UP.values() for name in reasons}
    folder = SOURCE / "services" / command.removesuffix("-server").replace("-", "_")
    named = set().union(*map(named_flags, folder.rglob("*.py")))
    assert named & flags_of(app[command]) <= flags_of(app["up"]) | chosen
