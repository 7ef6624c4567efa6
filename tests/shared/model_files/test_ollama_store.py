"""Models in Ollama's store: finding them, and what becomes of each part of their Modelfile."""

import json
import re
from functools import partial
from pathlib import Path

import pytest

from draftmesh.cli.models import list_models, rm
from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Message
from draftmesh.services.gateway.generation.request import Generation, RawPrompts
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files import ollama_store, open_model
from draftmesh.shared.wire import ProcessorCall
from tests.harness.gguf import convert
from tests.harness.ollama_store import CHATML, store_model
from tests.harness.templates import real_templates

LATEST = "registry.ollama.ai/library/tiny/latest"
JINJA = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def ggufs(tiny_chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    for name, template in ("jinja", JINJA), ("bare", None):
        convert(tiny_chat_model, folder / name, changes={"tokenizer.chat_template": template})
    return folder


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "store"


@pytest.fixture
def create(store, ggufs):
    def create(gguf="jinja", chat_template=None, **layers):
        store_model(store, LATEST, gguf and ggufs / gguf, **layers)
        # Opened a second time by its path, as by the services that `up` starts.
        return open_model(str(open_model("ollama:tiny").path), weights=True, chat_template=chat_template)

    return create


@pytest.mark.parametrize(
    ("name", "place", "listed"),
    [
        ("tiny", LATEST, "tiny:latest"),
        ("library/TINY:Latest", LATEST, "tiny:latest"),
        ("team/qwen2.5:7b-q8_0", "registry.ollama.ai/team/qwen2.5/7b-Q8_0", "team/qwen2.5:7b-Q8_0"),
        ("hf.co/Owner/Repo-GGUF:Q4_K_M", "hf.co/Owner/Repo-GGUF/Q4_K_M", "hf.co/Owner/Repo-GGUF:Q4_K_M"),
        ("host:5000/team/tiny", "host:5000/team/tiny/latest", "host:5000/team/tiny:latest"),
    ],
)
def test_a_model_is_read_in_place_and_listed(store, ggufs, capsys, name, place, listed):
    def state():
        return {path: path.stat().st_mtime_ns for path in store.rglob("*")}

    store_model(store, place, ggufs / "jinja", template=CHATML, license="MIT", projector=b"GGUF")
    before, files = state(), open_model(f"ollama:{name}", weights=True)
    assert (files.config, files.chat_template()) == (open_model(str(ggufs / "jinja")).config, JINJA)
    assert [path.parent for path in files.weight_paths] == [store / "blobs"]
    list_models(json=True)
    [row] = json.loads(capsys.readouterr().out)["data"]
    assert (row["name"], row["task"]) == (f"ollama:{listed}", "generate")
    with pytest.raises(DraftmeshError, match="use `ollama rm"):
        rm(row["name"])
    assert state() == before


def test_the_users_store_comes_before_the_services(ggufs, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama_store, "SERVICE_STORE", tmp_path / "service")
    for folder in "service", ".ollama/models":
        assert store_model(tmp_path / folder, LATEST, ggufs / "jinja") == open_model("ollama:tiny").path


def test_what_cannot_be_found_or_read_is_named(store, ggufs, monkeypatch):
    def fails(name, cause):
        with pytest.raises(DraftmeshError, match=cause):
            open_model(name)

    fails("ollama:tiny", "has no model 'ollama:tiny' in .*store. Set OLLAMA_MODELS")
    manifest = store_model(store, LATEST, ggufs / "jinja")
    fails("ollama:tiny:7b", "Did you mean ollama:tiny:latest")
    for name in "ollama:", "ollama:../tiny", "ollama:tiny:a:b":
        fails(name, "does not name a model of Ollama")
    [blob] = open_model("ollama:tiny").weight_paths
    blob.write_bytes(blob.read_bytes()[:-1])
    fails("ollama:tiny", r"has \d+ bytes, not \d+; `ollama pull tiny:latest`")
    blob.unlink()
    fails("ollama:tiny", "lacks its blob")
    manifest.write_text("")
    fails("ollama:tiny", "The manifest of ollama:tiny:latest is damaged")

    def denied(path, **_):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:  # The tests may run as root, whom no mode keeps out.
        patch.setattr(Path, "stat", denied)
        fails("ollama:tiny", "permission denied. If Ollama runs as a service, join its group")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"gguf": None, "config": {"remote_host": "https://ollama.com:443"}}, "runs at https://ollama.com"),
        ({"gguf": None, "config": {"model_format": "safetensors"}, "tensor": b"x"}, "not stored as one GGUF"),
        ({"adapter": b"GGUF"}, "has a LoRA adapter"),
        ({"steering": b"x"}, "a layer of the kind 'steering'"),
        ({"params": {"typical_p": 0.5}}, "PARAMETER typical_p to 0.5"),
        ({"params": {"dry_base": 2}}, "PARAMETER dry_base to 2"),
        ({"params": {"top_p": 7}}, "invalid PARAMETER.*top_p"),
    ],
)
def test_what_would_differ_is_refused_by_name(create, parts, cause):
    with pytest.raises(DraftmeshError, match=cause):
        create(**parts)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"gguf": "bare", "template": CHATML}, "has only a Go template"),
        (
            {"gguf": "bare", "template": "{{ .Prompt }}", "config": {"renderer": "qwen3-coder"}},
            "renderer 'qwen3-coder'",
        ),
        ({"template": "{{ if .System }}{{ .System }}{{ else }}Speak French.{{ end }}"}, "lacks .'Speak', 'French'"),
        ({"template": "Q: {{ .Prompt }} A:"}, "lacks .'Q', 'A'"),
    ],
)
def test_a_template_that_cannot_be_followed_needs_another(create, tmp_path, parts, cause):
    with pytest.raises(DraftmeshError, match=f"{cause}.*--chat-template") as refusal:
        PromptEncoder(create(**parts))
    assert open_model(re.search("--model (.*)", str(refusal.value))[1]).config
    (tmp_path / "chat.jinja").write_text(JINJA)
    assert PromptEncoder(create(**parts, chat_template=str(tmp_path / "chat.jinja"))).template.source == JINJA


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"template": '{{ if .Tools }}Tools: {{ range .Tools }}a {{ "}}" }}{{ end }} b{{ end }}' + CHATML}, JINJA),
        ({"template": "{{ if .Suffix }}<PRE>{{ else if .Messages }}" + CHATML + "{{/* end */}}{{ end }}"}, JINJA),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "qwen3-coder", "parser": "qwen3-coder"}}, JINJA),
        ({"template": "{{ if .Suffix }}<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}{{ else }}{{ .Prompt }}{{ end }}"}, None),
        ({"gguf": "bare", "template": "{{ .Prompt }}"}, None),
    ],
)
def test_the_jinja_template_stands_in_for_a_port_and_a_base_model_has_none(create, parts, expected):
    assert create(**parts).chat_template() == expected


HEADERS = "{{ range .Messages }}<|start_header_id|>{{ .Role }}<|end_header_id|>\n\n{{ .Content }}<|eot_id|>{{ end }}"


@pytest.mark.parametrize(
    ("jinja", "parts", "added"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", {"template": CHATML}, "'You', 'are', 'Qwen'"),
        ("Qwen-Qwen2.5-7B-Instruct", {"template": CHATML, "system": "A pirate."}, None),
        ("Qwen-Qwen2.5-7B-Instruct", {"template": CHATML, "config": {"renderer": "qwen"}}, None),
        ("Qwen-Qwen3-0.6B", {"template": CHATML}, None),
        ("Qwen-QwQ-32B", {"template": CHATML}, None),
        ("meta-llama-Llama-3.1-8B-Instruct", {"template": HEADERS}, None),
        ("meta-llama-Llama-3.2-3B-Instruct", {"template": HEADERS}, None),
    ],
)
def test_words_that_only_the_jinja_template_adds_are_refused_unless_they_are_dates(
    create, tiny_chat_model, tmp_path, jinja, parts, added
):
    source = real_templates()[jinja]
    convert(tiny_chat_model, gguf := tmp_path / "real.gguf", changes={"tokenizer.chat_template": source})
    if not added:
        assert ChatTemplate(create(gguf, **parts)).source == source
        return
    with pytest.raises(DraftmeshError, match=f"adds words that its Go template lacks .{added}.*--model /"):
        ChatTemplate(create(gguf, **parts))
    (tmp_path / "chat.jinja").write_text(source)
    assert ChatTemplate(create(gguf, **parts, chat_template=str(tmp_path / "chat.jinja"))).source == source


@pytest.mark.parametrize(("num_ctx", "length"), [(256, 256), (8192, 300)])
def test_num_ctx_lowers_an_embedding_models_length(create, num_ctx, length):
    bert = Path(__file__).parents[2] / "services/worker/embedding/converted/bert.gguf"
    assert create(bert, template="{{ .Prompt }}", params={"num_ctx": num_ctx}).encoder.max_length == length


async def test_system_and_messages_open_a_chat_in_ollamas_order(create, ggufs):
    turns = [("user", "Who?"), ("assistant", "Arr.")]
    ours = PromptEncoder(create(system="A pirate.", messages=[{"role": r, "content": c} for r, c in turns]))
    plain = PromptEncoder(open_model(str(ggufs / "jinja")))
    question, rule = ("user", "Hi"), ("system", "Brief.")
    for chat, whole in [
        ([question], [("system", "A pirate."), *turns, question]),
        ([rule, question], [*turns, rule, question]),
    ]:
        assert await ours.chat([Message(*m) for m in chat], 999) == await plain.chat([Message(*m) for m in whole], 999)


def test_parameters_are_defaults_that_a_request_replaces(create):
    sampling = {"temperature": 0, "top_k": 20, "presence_penalty": 1.5}
    others = {"repeat_penalty": 1.05, "num_ctx": 64, "num_predict": 9, "seed": 0, "stop": ["<|im_start|>", "Q:"]}
    files = create(params=sampling | others)
    encoder, request = PromptEncoder(files), partial(Generation, input=RawPrompts(["a"]))
    assert files.sampling_defaults == sampling | {"repetition_penalty": 1.05}
    assert encoder.tokenizer.token_to_id("<|im_start|>") in files.end_token_ids
    filled = encoder.with_preset(request())
    assert (filled.max_tokens, filled.seed, filled.stops, filled.limit_is_ceiling) == (9, 0, ("Q:",), True)
    penalty = ProcessorCall("recent_penalties", {"repetition": 1.05, "presence": 1.5, "last_n": 64})
    assert filled.sampling == {"repetition_penalty": 1, "presence_penalty": 0, "logits_processors": [penalty]}
    own = request(max_tokens=3, seed=5, stops=["x"], sampling={"repetition_penalty": 1.2, "presence_penalty": 0})
    assert encoder.with_preset(own) == own
    assert create(params={"repeat_penalty": 1.3, "repeat_last_n": 0}).sampling_defaults == {}
