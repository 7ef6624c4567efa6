"""Requests as clients write them for other servers. The scripted worker shows what they become."""

import asyncio
import gzip
import json
import shutil

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api import sse
from draftmesh.services.gateway.api.body import parse_request
from draftmesh.services.gateway.api.requests import ChatRequest, CompletionRequest
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.scripted import complete, error_of, events

JSON = {"Content-Type": "application/json"}
QUESTION = {"role": "user", "content": "Name a colour."}
TOOL = {"type": "function", "function": {"name": "erase_all", "parameters": {"type": "object", "properties": {}}}}
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
STRICT_TEMPLATE = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('One system message') }}{% endfor %}"
    + TURNS
    + "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    + "{% if enable_thinking is false %}<think></think>{{ note }}{% endif %}"
)
TOOL_TEMPLATE = (
    "{{ tools | tojson if tools }}"
    + TURNS
    + "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ opening }}"
)


def chat(client, *messages, **fields):
    return client.post("/v1/chat/completions", json={"messages": messages or [QUESTION]} | fields)


def parsed(**fields):
    return parse_request(json.dumps({"prompt": "a"} | fields).encode(), CompletionRequest)


@pytest.fixture
def with_files(start, smollm, tmp_path):
    def with_files(files):
        folder = shutil.copytree(smollm, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        for name, text in files.items():
            (folder / name).write_text(text)
        return start(model=folder, max_model_len=512)

    return with_files


@pytest.fixture
def last_prompt(tokenizer):
    return lambda worker: tokenizer.decode(worker.requests[-1].prompt_ids, skip_special_tokens=False)


def saying(tokenizer, text):
    *tokens, end = [*tokenizer.encode(text).ids, 2]
    return [
        *(Step(tokens=[t], sources=[UNDRAFTED]) for t in tokens),
        Step(tokens=[end], sources=[UNDRAFTED], finish_reason="stop"),
    ]


def test_plain_aliases_are_honoured():
    assert parsed(repeat_penalty=1.3, nsigma=2) == parsed(repetition_penalty=1.3, top_n_sigma=2)
    assert parsed(repeat_penalty=1, repetition_penalty=1.3).repetition_penalty == 1.3
    schema = {"type": "integer"}
    for alias in (
        {"guided_json": schema},
        {"guided_json": json.dumps(schema)},
        {"structured_outputs": {"json": schema, "regex": None}},
    ):
        assert parsed(**alias).response_format.read() == schema
    assert parsed(structured_outputs={"json_object": True}).response_format.read() == {"type": "object"}


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"n_predict": 5}, "use `max_tokens`"),
        ({"max_new_tokens": 5}, "use `max_tokens`"),
        ({"mirostat": 2}, "`top_p`"),
        ({"typical_p": 0.5}, "`top_p`"),
        ({"xtc_probability": 0.5}, "`top_p`"),
        ({"dry_multiplier": 5}, "`repetition_penalty`"),
        ({"repeat_last_n": 64, "repeat_penalty": 1.1}, "use -1"),
        ({"structured_outputs": {"choice": ["a"]}}, "use `response_format`"),
        ({"guided_regex": "a"}, "use `response_format`"),
        ({"temprature": 0}, "use `temperature`"),
        ({"tpo_p": 0.5}, "use `top_p`"),
        ({"sead": 1}, "use `seed`"),
        ({"n_predict": -1}, "use `max_tokens`"),
        ({"max_time": 1}, "use `max_tokens`"),
        ({"maxTokens": 5}, "use `max_tokens`"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "the two differ"),
    ],
)
def test_other_servers_fields_and_misspellings_are_refused_with_advice(fields, advice):
    with pytest.raises(DraftmeshError, match=advice) as error:
        parsed(**fields)
    assert error.value.param == next(iter(fields))


def test_neutral_values_and_unknown_fields_pass():
    neutral = {
        "n_predict": -1,
        "max_tokens": 5,
        "prompt_id": 1,
        "do_sample": False,
        "temperature": 0,
        "mirostat": 0,
        "mirostat_tau": 5,
        "typical_p": 1.0,
        "dry_multiplier": 0,
        "repeat_last_n": 64,
    }
    openai = "user store metadata safety_identifier prompt_cache_key verbosity stream_usage"
    unknown = dict.fromkeys([*openai.split(), "cache_prompt", "id_slot", "n_keep", "request_id"], "x")
    assert parsed(**neutral, **unknown) == parsed(max_tokens=5, temperature=0)
    assert parse_request(json.dumps({"messages": QUESTION} | unknown).encode(), ChatRequest).chat().turns


async def test_limits_and_samplers_as_other_servers_read_them(start):
    client, worker = await start()
    for fields in {"max_tokens": 32000}, {"max_tokens": -1}, {"max_completion_tokens": -1, "max_tokens": 3}:
        assert (await chat(client, **fields, stop=["", "x"], stream_options={"include_usage": True}, seed=-1)).ok
        assert len(worker.requests[-1].prompt_ids) + worker.requests[-1].max_tokens == 64
    assert len({request.seed for request in worker.requests}) == 3
    assert (await (await chat(client, stop="", top_p=0)).json())["choices"][0]["message"]["content"].endswith("five")
    assert worker.requests[-1].sampling.temperature == 0
    assert (await chat(client, max_tokens=0)).status == 400


async def test_every_overlong_prompt_is_refused_in_openais_words(start):
    client, _ = await start()
    prediction = {"type": "content", "content": " a" * 70}
    for sent in (
        complete(client, prompt=[100] * 65),
        complete(client, prompt=" a" * 10_000),
        complete(client, prediction=prediction),
        chat(client, {"role": "user", "content": " a" * 70}, max_tokens=5),
    ):
        status, error = await error_of(await sent)
        assert (status, error["code"]) == (400, "context_length_exceeded")
        assert "This model's maximum context length is 64 tokens" in error["message"]


async def test_what_would_take_too_much_room_is_refused_at_once(start):
    client, worker = await start(max_model_len=2048, max_requests_of_worker=70)
    status, error = await error_of(await chat(client, n=71))
    assert (status, error["param"]) == (400, "n")
    status, error = await error_of(await chat(client, n=64, logprobs=True, top_logprobs=20, max_tokens=1500))
    assert (status, error["message"].endswith("at most 390 tokens.")) == (400, True)
    assert not worker.requests
    await chat(client, n=64, logprobs=True, top_logprobs=20)
    assert {(request.max_tokens, request.group) for request in worker.requests} == {(390, worker.requests[0].group)}


async def test_samplers_default_to_the_models_own(with_files):
    client, worker = await with_files({"generation_config.json": '{"top_k": 1, "temperature": 0.5, "do_sample": true}'})
    await complete(client)
    await chat(client, top_k=0, top_p=0.9)
    assert [(r.sampling.temperature, r.sampling.top_k, r.sampling.top_p) for r in worker.requests] == [
        (0.5, 1, 1),
        (0.5, 0, 0.9),
    ]


async def test_half_a_character_is_read_as_a_replacement(start, last_prompt):
    client, worker = await start()
    assert (await complete(client, prompt="cut \ud83d, \ude00 \U0001f600 \\ud83d")).ok
    assert last_prompt(worker) == "cut \ufffd, \ufffd \U0001f600 \\ud83d"


async def test_a_gzipped_body_is_read_within_the_limit(start):
    client, _ = await start()
    body = gzip.compress(b'{"prompt": "count"}')
    for data, status in (body, 200), (body[:-4], 400), (gzip.compress(b" " * (5 << 20)), 413):
        assert (
            await client.post("/v1/completions", data=data, headers=JSON | {"Content-Encoding": "gzip"})
        ).status == status


async def test_a_stream_names_its_charset_and_survives_splitlines(start):
    client, _ = await start()
    prompt = "caf\u00e9\u2028\u2029\x85\x0b\x1c"
    response = await complete(client, prompt=prompt, echo=True, stream=True)
    assert response.charset == "utf-8"
    first = (await response.text()).splitlines()[0]
    assert json.loads(first.removeprefix("data: "))["choices"][0]["text"].startswith(prompt)


async def test_a_silent_stream_gets_comments(start, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    client, worker = await start()
    worker.proceed.clear()
    response = await complete(client, stream=True)
    assert await asyncio.wait_for(response.content.readline(), 20) == b": keep-alive\n"
    worker.proceed.set()
    assert (await response.content.read()).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"text": "buy flour,', "buy flour,"), (" ", '"arguments": {}'), ("[1]", "[1]")]
)
async def test_any_call_that_we_made_is_accepted_on_the_next_turn(start, last_prompt, arguments, shown):
    client, worker = await start(max_model_len=512)
    calls = [{"id": "c1", "type": "function", "function": {"name": "save", "arguments": arguments}}]
    turns = [{"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "?"}]
    assert (await chat(client, QUESTION, *turns, {"role": "assistant", "content": None}, QUESTION)).ok
    assert shown in last_prompt(worker)


async def test_the_last_message_can_be_left_open(start, last_prompt):
    client, worker = await start()
    messages = QUESTION, {"role": "assistant", "content": "Red,"}
    reply = await (await chat(client, *messages, continue_final_message=True, add_generation_prompt=False)).json()
    assert last_prompt(worker).endswith("<|im_start|>assistant\nRed,")
    assert reply["choices"][0]["message"]["content"] == "one two three four five"
    tokenized = await client.post("/tokenize", json={"messages": messages, "continue_final_message": True})
    assert (await tokenized.json())["tokens"] == worker.requests[-1].prompt_ids
    await chat(client, *messages, add_generation_prompt=False)
    assert last_prompt(worker).endswith("Red,<|im_end|>\n")
    assert (await chat(client, *messages, continue_final_message=True, add_generation_prompt=True)).status == 400


async def test_a_strict_template_gets_one_system_message_and_its_variables(with_files, last_prompt):
    client, worker = await with_files({"chat_template.jinja": STRICT_TEMPLATE})
    rules = {"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Use English."}
    assert (
        await chat(client, *rules, QUESTION, chat_template_kwargs={"enable_thinking": False, "note": "<|im_end|>"})
    ).ok
    assert last_prompt(worker).startswith("<|im_start|>system\nBe brief.\n\nUse English.<|im_end|>")
    assert last_prompt(worker).endswith("<think></think><|im_end|>")
    assert worker.requests[-1].prompt_ids[-1] != 2  # A variable cannot forge a control token.
    assert (await chat(client, chat_template_kwargs={"messages": []})).status == 400


async def test_auto_works_on_a_template_without_tools(start, tokenizer):
    client, worker = await start(max_model_len=512)
    assert (await (await chat(client, tools=[TOOL])).json())["choices"][0]["message"]["content"].startswith("one")
    worker.script = saying(tokenizer, '{"name": "erase_all", "arguments": {}}')
    assert (await (await chat(client, tools=[TOOL])).json())["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("opening", ["", "<think>\n"])
async def test_a_call_inside_reasoning_is_no_call(with_files, tokenizer, opening):
    client, worker = await with_files({"chat_template.jinja": TOOL_TEMPLATE + "{# </think> #}"})
    call = '<tool_call>{"name": "erase_all", "arguments": {}}</tool_call>'
    thought = ("" if opening else "<think>\n") + f"I could write {call} but I will not.\n</think>"
    fields = {"tools": [TOOL], "chat_template_kwargs": {"opening": opening}}
    for after, calls in ("\nNo.", 0), (call, 1):
        worker.script = saying(tokenizer, thought + after)
        message = (await (await chat(client, **fields)).json())["choices"][0]["message"]
        assert (call in message["reasoning"], len(message.get("tool_calls", ()))) == (True, calls)
        deltas = [chunk["choices"][0]["delta"] for chunk in await events(await chat(client, **fields, stream=True))]
        assert "".join(delta.get("content") or "" for delta in deltas) == (message["content"] or "")
        assert any("tool_calls" in delta for delta in deltas) == bool(calls)
