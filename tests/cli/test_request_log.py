import gzip
import json

import pytest

from draftmesh.cli.request_log import read_exchanges, read_prompts
from draftmesh.shared.errors import DraftmeshError

ROWS = [{"prompt": "a\u2028b", "output": "x, y"}, {"prompt": "é", "output": "z"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
GOOD = b'{"prompt": "a", "output": "b"}\n\n'


def exchanges(tmp_path, *rows):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    return list(read_exchanges(tmp_path / "log", 100))


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("windows.txt", ("\ufeff" + "\r\n\r\n".join(LINES)).encode(), "utf-8"),
        ("array.json", json.dumps(ROWS, indent=2).encode(), "utf-8"),
        ("log.jsonl.gz", gzip.compress("\n".join(LINES).encode()), "utf-8"),
        ("wide.jsonl", "\n".join(LINES).encode("utf-16"), "utf-16"),
        ("sheet.csv", 'id,Prompt,Output\n1,a\u2028b,"x, y"\n2,é,z\n'.encode(), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_requests(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert list(read_exchanges(tmp_path / name, 100, encoding)) == [("a\u2028b", "x, y"), ("é", "z")]
    assert read_prompts(tmp_path / name, encoding) == ["a\u2028b", "é"]


def test_ids_and_text_mix_and_an_empty_output_is_left_out(tmp_path):
    rows = {"prompt": [0, 99], "output": "a"}, {"prompt": "b", "output": ""}, {"prompt": "", "output": [3]}
    assert exchanges(tmp_path, *rows) == [([0, 99], "a"), ("", [3])]


def test_each_answer_in_a_chat_is_a_request(tmp_path):
    parts = [{"type": "text", "text": "q"}, {"type": "image_url"}, {"type": "text", "text": "2"}]
    messages = chat(("user", "q1"), ("assistant", "a1"), ("user", parts), ("assistant", "a2"), ("assistant", None))
    assert exchanges(tmp_path, {"messages": messages}) == [("q1", "a1"), ("q1\na1\nq2", "a2")]
    assert exchanges(tmp_path, {"messages": messages[:3], "output": "a2"}) == [("q1\na1\nq2", "a2")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"prompt": "a"}', 'no "output"'),
        (b'{"prompt": "a", "output": null}', 'no "output"'),
        (b'{"text": "a"}', 'no "prompt"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', '"assistant"'),
        (b'{"prompt": "a", "output": [1, -2]}', r"output\[1\]"),
        (b'{"prompt": [1.5], "output": "b"}', r"prompt\[0\]"),
        (b'{"prompt": "a", "output": [100]}', "id 100 is outside"),
        (b'{"prompt": [99999999999999999999999], "output": "b"}', "outside"),
        (rb'{"prompt": "\ud83d", "output": "b"}', "half of a character"),
        (b'"a"', "expected a row"),
        (b'{"prompt": "a", "out', "not valid JSON"),
        (b'{"prompt": "\xe9", "output": "b"}', "--encoding"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, cause):
    (tmp_path / "log.jsonl").write_bytes(GOOD + row)
    with pytest.raises(DraftmeshError, match=rf"log\.jsonl, line 3: .*{cause}"):
        list(read_exchanges(tmp_path / "log.jsonl", 100))


@pytest.mark.parametrize(
    ("content", "sentence"), [(None, "no such file"), (b"\n", "no prompts"), (GOOD + b'{"prompt": [1]}', "line 3")]
)
def test_bad_files_of_prompts(tmp_path, content, sentence):
    if content is not None:
        (tmp_path / "f").write_bytes(content)
    with pytest.raises(DraftmeshError, match=sentence):
        read_prompts(tmp_path / "f")
