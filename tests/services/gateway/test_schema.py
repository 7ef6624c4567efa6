import json

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import parse_request
from draftmesh.services.gateway.api.requests import ChatRequest, CompletionRequest


def parse(**fields):
    if "messages" in fields:
        return parse_request(json.dumps(fields).encode(), ChatRequest)
    return parse_request(json.dumps({"prompt": "hi"} | fields).encode(), CompletionRequest)


def test_nulls_neutral_values_and_bookkeeping_change_nothing():
    nulls = dict.fromkeys(["max_tokens", "temperature", "stop", "logprobs", "stream", "guided_json", "prediction"])
    neutral = {"suffix": "", "functions": [], "use_beam_search": False}
    assert parse(**nulls, **neutral, user="u", metadata={"a": 1}) == parse()


def test_token_limits():
    assert parse().token_limit == 16
    assert parse(max_tokens=5, max_completion_tokens=9).token_limit == 9
    assert parse(messages=[{"role": "user", "content": "hi"}]).token_limit is None


def test_one_message_is_a_list_of_one():
    message = {"role": "user", "content": "hi"}
    assert parse(messages=message).chat() == parse(messages=[message]).chat()


@pytest.mark.parametrize(("name", "value"), [("top_logprobs", 1), ("logprobs", 1), ("echo", True), ("max_tokens", 0)])
def test_what_chat_refuses(name, value):
    with pytest.raises(DraftmeshError, match=name) as refusal:
        parse(messages={"role": "user", "content": "hi"}, **{name: value})
    assert refusal.value.param == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 129),
        ("best_of", 2),
        ("n", True),
        ("top_p", -0.1),
        ("top_k", -2),
        ("top_k", 1.5),
        ("min_p", 1.1),
        ("frequency_penalty", 2.1),
        ("presence_penalty", -2.1),
        ("repetition_penalty", 0),
        ("min_tokens", -1),
        ("logprobs", 21),
        ("logprobs", True),
        ("top_logprobs", 1),
        ("suffix", 1),
        ("logit_bias", {"1": 101}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {str(i): 1 for i in range(16385)}),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [1] * 257),
        ("logits_processors", ["a.b"]),
        ("logits_processors", [{"name": "a", "kwargs": {}}]),
        ("logits_processors", [{"name": "a"}] * 9),
        ("logits_processors", [{"name": "a", "args": {"b": [2**64]}}]),
        ("logits_processors", [{"name": "a", "args": {"b": json.loads("[" * 16 + "]" * 16)}}]),
        ("logits_processors", [{"name": "a", "args": {"b": "c" * 65536}}]),
        ("custom_logit_processor", "a"),
        ("max_completion_tokens", 0),
        ("max_tokens", 10**4000),
        ("cache_salt", "a" * 1025),
        ("guided_regex", "a+"),
        ("response_format", {"type": "yaml"}),
        ("temperature", -1),
        ("temperature", "1"),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("seed", 2**63),
        ("stop", ""),
        ("stop", ["a"] * 33),
        ("cache_salt", ""),
        ("prompt", None),
        ("prompt", ""),
        ("prompt", []),
        ("prompt", [-1]),
        ("prompt", ["a", 1]),
        ("prompt", ["a", ""]),
        ("prompt", [[1], []]),
        ("prompt", [True]),
        ("prompt", ["a"] * 257),
        ("messages", [{"role": "user", "content": "hi"}] * 4097),
        ("messages", []),
        ("messages", [{"role": "root", "content": "hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"content": "hi"}]),
        ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
        ("messages", [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_its_field(name, value):
    with pytest.raises(DraftmeshError, match=name) as refusal:
        parse(**{name: value})
    assert (refusal.value.status, refusal.value.param) == (400, name)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"\xff": 1}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        pytest.param(b'{"prompt": "a", "user": ' + b"[" * 100_000 + b"}", id="deep"),
    ],
)
def test_malformed_bodies_are_refused(body):
    with pytest.raises(DraftmeshError) as refusal:
        parse_request(body, CompletionRequest)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"messages": {"role": "user", "content": "hi"}, "add_special_tokens": True}, "add_special_tokens"),
        ({"messages": [{"role": "assistant", "content": "", "function_call": {"name": "f"}}]}, "messages"),
        ({"stop_regex": "a+"}, "stop_regex"),
        ({"no_stop_trim": True}, "no_stop_trim"),
        ({"lora_path": "adapter"}, "lora_path"),
    ],
)
def test_other_ways_to_change_the_output_are_refused(fields, param):
    with pytest.raises(DraftmeshError) as refusal:
        parse(**fields)
    assert refusal.value.param == param
