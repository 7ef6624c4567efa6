import csv
import gzip
import json
import lzma

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import read_documents
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.sensitive import is_request_log
from draftmesh.services.ingest.sources import InputSettings
from draftmesh.simulator.request_log import read_exchanges, read_prompts

ROWS = [{"prompt": "a\u2028b", "output": "x, y"}, {"prompt": "é", "output": "z"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
GOOD = b'{"prompt": "a", "output": "b"}\n\n'


def texts(*arguments, **options):
    return [(each.prompt, each.output) for each in read_exchanges(*arguments, **options)]


def exchanges(tmp_path, *rows):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    return texts([tmp_path / "log"], 100)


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
    assert texts([tmp_path / name], 100, encoding) == [("a\u2028b", "x, y"), ("é", "z")]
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
        texts([tmp_path / "log.jsonl"], 100)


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
    assert texts([path], 100) == [("q\nexample\nr", "a")] * 3
    assert "Chats left out" in capsys.readouterr().err
    path.write_text(json.dumps({"messages": messages, "response": {"unknown": "a"}}))
    with pytest.raises(DraftmeshError, match="line 1"):
        texts([path], 100)


def test_sharegpt_reads_as_messages_do(tmp_path):
    turns = [
        {"from": "system", "value": "Hi."},
        {"from": "human", "value": "Name a fruit."},
        {"from": "gpt", "value": "A pear."},
    ]
    (path := tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    assert texts([path], 100) == [("Hi.\nName a fruit.", "A pear.")]
    for field in None, "conversations":
        assert list(map("".join, read_documents(find_sources([path], InputSettings(field=field))))) == ["A pear."]


def test_a_rows_own_output_wins_over_other_keys(tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    rows = [{"messages": chat, "response": "a"}, {"messages": chat, "answer": "B"}]
    rows.append({"prompt": "q", "output": "a", "answer": 42, "response": {"status": 200}})
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert texts([path], 100) == [("q", "a")] * 3


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":"\\u00e9"}'}}
ANSWERS = [{"role": "assistant", "content": "a"}, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
WRITTEN = ["a", '{"name": "f", "arguments": {"a": "é"}}']
ASKED = [{"messages": chat(("user", question))} for question in ("q", "r")]
REPLIES = [{"id": "i", "object": "chat.completion", "choices": [{"message": each}], "usage": {}} for each in ANSWERS]
PAIRS = list(zip(ASKED, REPLIES, strict=True))
LITELLM = {"call_type": "acompletion", "status": "success"}
SHAPES = {
    "plain": [{"prompt": prompt, "output": output} for prompt, output in zip("qr", WRITTEN, strict=True)],
    "chats": [{"messages": [*asked["messages"], each]} for asked, each in zip(ASKED, ANSWERS, strict=True)],
    "wrapped": [{"request": asked, "response": reply} for asked, reply in PAIRS],
    "LiteLLM's payloads": [
        LITELLM | ASKED[0] | {"status": "failure", "response": {}},
        {"call_type": "aembedding", "messages": ["x"], "response": {"data": []}},
        *(LITELLM | asked | {"response": reply} for asked, reply in PAIRS),
    ],
    "LiteLLM's spend logs": [
        LITELLM | {"messages": "{}", "proxy_server_request": json.dumps(asked), "response": json.dumps(reply)}
        for asked, reply in PAIRS
    ],
    "batch": [
        {"custom_id": "2", "response": None, "error": {"code": "expired"}},
        *({"custom_id": str(n), "response": {"status_code": 200, "body": REPLIES[n]}, "error": None} for n in (1, 0)),
        *({"custom_id": str(n), "url": "/v1/chat/completions", "body": ASKED[n % 2]} for n in range(4)),
    ],
    "Anthropic": [
        {"request": asked, "response": {"role": "assistant", "content": [block]}}
        for asked, block in zip(
            ASKED, [{"type": "text", "text": "a"}, {"type": "tool_use", "name": "f", "input": {"a": "é"}}], strict=True
        )
    ],
    "responses": [
        {"request": {"input": "q"}, "response": {"output": [{"type": "message", "content": [{"text": "a"}]}]}},
        {"request": {"input": ASKED[1]["messages"]}, "response": {"output": [CALL["function"]]}},
    ],
}


def documents(path, field=None):
    return sorted(map("".join, read_documents(find_sources([path], InputSettings(field=field)))))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_answers_read_alike_in_every_shape(tmp_path, shape):
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, SHAPES[shape])))
    assert texts([path], 100) == list(zip("qr", WRITTEN, strict=True))
    assert documents(path) == WRITTEN


def test_spend_logs_as_a_table(tmp_path):
    rows = SHAPES["LiteLLM's spend logs"]
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert texts([path], 100) == list(zip("qr", WRITTEN, strict=True))
    assert documents(path) == documents(path, "response.choices.0.message") == WRITTEN


def test_dotted_paths_and_half_a_batch(tmp_path):
    (path := tmp_path / "log.json").write_text(json.dumps([{"x": {"in": a, "out": [b]}} for a, b in PAIRS]))
    found = texts([path], 100, prompt_field="x.in.messages", output_field="x.out.0")
    assert list(found) == list(zip("qr", WRITTEN, strict=True))
    assert documents(path, "x.out.0.choices.0.message") == WRITTEN
    with pytest.raises(DraftmeshError, match=r"line 1: the record has no 'x\.out\.1'"):
        documents(path, "x.out.1")
    path.write_text(json.dumps(SHAPES["batch"][:3]))
    with pytest.raises(DraftmeshError, match="name its input file too"):
        texts([path], 100)


def test_an_answer_that_is_json_stays_text(tmp_path):
    quiz = '{"id": 3, "usage": "daily", "choices": ["a", "b"], "content": "c"}'
    assert exchanges(tmp_path, {"prompt": "q", "response": quiz}) == [("q", quiz)]


def test_a_folder_of_rotated_logs_is_read_and_what_is_skipped_is_named(tmp_path, capsys):
    line = b'{"prompt": "a", "output": "b"}'
    for name, pack in ("log.jsonl.1", bytes), ("log.jsonl.2.gz", gzip.compress), ("log.jsonl.3.xz", lzma.compress):
        (tmp_path / name).write_bytes(pack(line))
    assert texts([tmp_path], 10) == [("a", "b")] * 2
    assert "log.jsonl.3.xz" in capsys.readouterr().err


def test_a_log_of_several_models_is_never_mixed(tmp_path):
    def outputs(*names, **choice):
        rows = [{"time": 0, "model": name, "tenant": None, "prompt": "q", "output": name or "old"} for name in names]
        lines = (json.dumps({key: row[key] for key in row if key != "model" or row[key]}) for row in rows)
        (tmp_path / "log").write_text("\n".join(lines))
        return [each.output for each in read_exchanges([tmp_path / "log"], 100, **choice)]

    assert outputs("", "a", "b", "a", "b", model="b") == ["old", "b", "b"]
    assert outputs("a", "b", "a", model="b", served_model_name="a") == ["a", "a"]
    assert outputs("", "a", "a", model="/path/of/a") == ["old", "a", "a"]
    with pytest.raises(DraftmeshError, match="the models 'a' and 'b'; choose one with --served-model-name"):
        outputs("a", "b", model="/path/of/a")


def test_a_log_with_sorted_keys_is_still_known_as_private():
    row = {"time": 0, "model": "a", "tenant": None, "prompt": "q", "output": "a"}
    assert is_request_log(json.dumps(row, sort_keys=True, indent=2))
