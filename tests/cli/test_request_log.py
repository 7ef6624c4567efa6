import gzip
import json

import pytest

from draftmesh.cli.request_log import read_exchanges, read_prompts
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.sources import InputSettings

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


def test_a_rows_response_is_its_answer_and_never_its_example(tmp_path, capsys):
    messages = [
        {"role": role, "content": text} for role, text in (("user", "q"), ("assistant", "example"), ("user", "r"))
    ]
    responses = ["a", {"choices": [{"message": {"role": "assistant", "content": "a"}}]}, {"content": "a"}]
    rows = [*({"messages": messages, "response": response} for response in responses), {"messages": messages}]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert list(read_exchanges(path, 100)) == [("q\nexample\nr", "a")] * 3
    assert "Chats left out" in capsys.readouterr().err
    path.write_text(json.dumps({"messages": messages, "response": {"unknown": "a"}}))
    with pytest.raises(DraftmeshError, match="line 1"):
        list(read_exchanges(path, 100))


def test_sharegpt_reads_as_messages_do(tmp_path):
    turns = [
        {"from": "system", "value": "Hi."},
        {"from": "human", "value": "Name a fruit."},
        {"from": "gpt", "value": "A pear."},
    ]
    (path := tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    assert list(read_exchanges(path, 100)) == [("Hi.\nName a fruit.", "A pear.")]
    for field in None, "conversations":
        assert list(map("".join, read_documents(find_sources([path], InputSettings(field=field))))) == ["A pear."]


def test_a_rows_own_output_wins_over_other_keys(tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    rows = [{"messages": chat, "response": "a"}, {"messages": chat, "answer": "B"}]
    rows.append({"prompt": "q", "output": "a", "answer": 42, "response": {"status": 200}})
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert list(read_exchanges(path, 100)) == [("q", "a")] * 3
