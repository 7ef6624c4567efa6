"""What `draftmesh train` takes from its files."""

import json
import os
import threading

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import open_model
from draftmesh.training.passages import Passage, PassageEncoder, held_out_first
from draftmesh.training.reading import Reader
from draftmesh.training.settings import TrainSettings


@pytest.fixture(scope="module")
def encoder(tiny_chat_model):
    return PassageEncoder(open_model(str(tiny_chat_model)))


@pytest.fixture
def read(tmp_path, encoder):
    """Writes files, and gives the sorted prompts and answers in them, and the counts of what was left out."""

    def read(files, **settings):
        for name, content in files.items():
            text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
            (tmp_path / name).write_text(text)
        reader = Reader([str(tmp_path / name) for name in files], TrainSettings(**settings))
        texts = [
            tuple(ids and encoder.tokenizer.decode(ids, False) for ids in (each.prompt_ids, each.answer_ids))
            for each in reader.passages(encoder)
        ]
        return sorted(texts, key=str), sorted((+reader.left_out).values())

    return read


def asked(*turns):
    roles = ["user", "assistant"] * len(turns)
    chat = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in zip(roles, turns, strict=False))
    return chat + "<|im_start|>assistant"


def logged(prompt, tenant=None, **more):
    return {"time": 1.5, "tenant": tenant, "prompt": prompt, "output": "yes"} | more


LOG = [
    logged("own", salted=False),
    logged("own", salted=False),
    logged("hush", salted=True),
    logged("old"),
    *(logged(f"of ann {number}", "ann", salted=number > 0) for number in range(3)),
]


@pytest.mark.parametrize("name", ["log.jsonl", "requests.log"])
def test_a_log_gives_one_tenants_unsalted_rows_as_the_model_saw_them(read, name):
    assert read({name: LOG}) == ([("own", "yes")], [1, 1, 3])
    assert read({name: LOG}, tenant="ann") == ([("of ann 0", "yes")], [2, 4])
    assert read({name: LOG}, assume_unsalted=True) == ([("old", "yes"), ("own", "yes")], [1, 3])


@pytest.mark.parametrize(
    "settings", [{"prompts": True}, {"field": "prompt"}, {"input_format": "text"}, {"prompts": True, "field": "prompt"}]
)
def test_no_flag_gets_past_the_tenant_or_the_salt(read, settings):
    rows = [row | {"prompt": row["prompt"] + " and so on"} for row in LOG]
    [(prompt, answer)], left_out = read({"log.jsonl": rows}, **settings)
    assert ("own and so on" in prompt + (answer or ""), left_out) == (True, [1, 1, 3])


def test_a_log_that_a_spreadsheet_has_saved_keeps_its_marks(read):
    table = "time;tenant;prompt;output;salted\n1;;own;yes;FALSE\n2;;hush;yes;TRUE\n3;;hush;yes;WAHR\n4;ann;a;b;FALSE\n"
    assert read({"log.csv": table}) == ([("own", "yes")], [1, 2])


def test_a_batch_is_answered_where_its_output_is_missing_and_skips_salted_rows(read):
    def request(name, url, **body):
        return {"custom_id": name, "url": f"/v1/{url}", "body": body}

    chat = [{"role": "user", "content": "why"}]
    inputs = [
        request("a", "chat/completions", messages=chat),
        request("b", "completions", prompt="raw"),
        request("c", "completions", prompt="hush", cache_salt="x"),
    ]
    outputs = [{"custom_id": name, "response": {"body": {"choices": [{"text": "so"}]}}} for name in "ac"]
    assert read({"in.jsonl": inputs}) == ([(asked("why"), None), ("raw", None)], [1])
    assert read({"in.jsonl": inputs, "out.jsonl": outputs}) == ([(asked("why"), "so"), ("raw", None)], [1])
    with pytest.raises(DraftmeshError, match="name its input file too"):  # Only the input tells of a salt.
        read({"out.jsonl": outputs})


def test_each_answer_of_a_chat_is_read_after_its_own_history(read):
    turns = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]
    assert read({"chats.json": [{"conversations": turns}]})[0] == [(asked("a"), "b"), (asked(*"abc"), "d")]
    assert read({"chats.json": [{"conversations": turns[:3]}]})[0] == [(asked(*"abc"), None)]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("prompts.jsonl", [{"prompt": "how"}, {"prompt": "why"}, {"prompt": " "}], {}),
        ("prompts.csv", "Prompt,output\nhow,\nwhy,\n", {}),
        ("prompts.txt", "\ufeffhow\r\n\r\nwhy \r\nhow", {"prompts": True}),
        ("strings.json", '["how", "why"]', {"prompts": True}),
        ("answered.jsonl", [{"prompt": each, "output": "x"} for each in ("how", "why")], {"prompts": True}),
        ("turns.jsonl", [{"turns": [each, "more"]} for each in ("how", "why")], {"prompts": True, "field": "turns.0"}),
        ("templated.jsonl", [{"prompt": asked("how")}, {"prompt": asked("why")}], {}),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_prompts_in_any_form_become_a_users_message(read, name, content, settings):
    assert read({name: content}, **settings)[0] == [(asked("how"), None), (asked("why"), None)]


def test_a_corpus_is_read_in_pieces_and_held_out_pieces_are_left_to_the_model(read):
    text = "".join(f"{number:07} " for number in range(64 * 100))
    for files in {"notes.txt": text}, {"notes.jsonl": [{"text": text}]}:
        pieces = [(prompt.removeprefix(asked("Go on.")), answer) for prompt, answer in read(files)[0]]
        assert 1 <= sum(answer is None for _, answer in pieces) <= 12
        for start, (opening, answer) in zip(range(0, len(text), 512), pieces, strict=True):
            assert opening + (answer or "") == text[start : start + (512 if answer else 24)]


def test_a_pipe_is_read(tmp_path, encoder):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["\n".join(map(json.dumps, LOG))]).start()
    [passage] = Reader([str(pipe)], TrainSettings()).passages(encoder)
    assert encoder.tokenizer.decode(passage.prompt_ids) == "own"


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"prompt": [5, 999]}, {}, "line 2: token id 999 is outside the model's 259 tokens"),
        ({"prompt": 5}, {}, "line 2: expected a row like"),
        ({"prompt": "\ud83d"}, {}, "line 2: the text has .* half of a character"),
        ({"question": "a"}, {}, "line 2: the record has no 'text'; name a key with --field: 'question'"),
        ({"question": "a"}, {"prompts": True}, "line 2: the record has no 'prompt'; name a key with --field"),
    ],
)
def test_a_bad_row_is_named(read, row, settings, cause):
    with pytest.raises(DraftmeshError, match=cause):
        read({"rows.jsonl": [{"prompt": "a"}, row]}, **settings)


def test_unreadable_files_can_be_skipped(read, capsys):
    files = {"good.jsonl": [{"prompt": "a"}], "cut.jsonl": '{"prompt": "', "nul.txt": "a\0"}
    assert read(files, skip_unreadable=True)[0] == [(asked("a"), None)]
    assert capsys.readouterr().err.count("Skipped (unreadable)") == 2


def test_even_a_small_input_holds_a_prompt_out_with_all_its_answers():
    passages = [Passage.of([prompt], [answer]) for prompt in range(60) for answer in range(2)]
    ordered = list(held_out_first(iter(passages)))
    assert (ordered[0].held_out, sorted(ordered, key=passages.index)) == (True, passages)
    few = list(held_out_first(iter([each for each in passages if not each.held_out][:6])))
    assert [each.held_out for each in few] == [True] * 2 + [False] * 4
    assert few[0].prompt_ids == few[1].prompt_ids
