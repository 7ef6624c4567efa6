"""The file of --chat-template, as people save it."""

import json

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files import open_model
from tests.harness.ollama_store import CHATML

SOURCE = '{% for m in messages %}\n{{ "é\n" + m.content }}\n{% endfor %}\n'


@pytest.fixture
def load(tiny_chat_model, tmp_path):
    def load(data):
        (tmp_path / "chat").write_bytes(data)
        return ChatTemplate(open_model(str(tiny_chat_model), chat_template=str(tmp_path / "chat")))

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_it_replaces_the_models_own(load, newline, encoding):
    template = load(SOURCE.replace("\n", newline).encode(encoding))
    assert template.render([{"role": "user", "content": "Hi"}], [{"name": "tool"}]) == "é\nHi\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SOURCE.encode("utf-16"), "not in UTF-8"),
        (SOURCE.replace("é", "e").encode("utf-16-le"), "not text in UTF-8"),
        (b"", "never uses `messages`"),
        (CHATML.encode(), "is a Go template"),
        (b"{{ range $i, $m := .Messages }}{{ $m.Content }}{{ end }}", "is a Go template"),
        (json.dumps({"chat_template": SOURCE}).encode(), "is JSON"),
        (json.dumps(SOURCE.replace('"', "'")).encode(), "is JSON"),
        (b"\n{% for m in messages %}", "of --chat-template: line 2: Unexpected end"),
        (b" " * (1 << 21), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_template_is_refused(load, data, cause):
    with pytest.raises(DraftmeshError, match=cause):
        load(data)


@pytest.mark.parametrize(("given", "cause"), [("chatml", "no such file"), (SOURCE, "the name of a file")])
def test_only_a_file_is_taken(tiny_chat_model, given, cause):
    with pytest.raises(DraftmeshError, match=cause):
        open_model(str(tiny_chat_model), chat_template=given)
