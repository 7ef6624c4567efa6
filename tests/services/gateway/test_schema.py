import json

import pytest

from draftmesh.services.gateway.schema import ChatRequest, CompletionRequest, parse_request
from draftmesh.shared.errors import DraftmeshError


def parse(**fields):
    if "messages" in fields:
        return parse_request(json.dumps(fields).encode(), ChatRequest)
    return parse_request(json.dumps({"prompt": "hi"} | fields).encode(), CompletionRequest)


def test_nulls_neutral_values_and_bookkeeping_change_nothing():
    nulls = dict.fromkeys(["max_tokens", "temperature", "stop", "logprobs", "stream", "guided_json", "prediction"])
    neutral = {"n": 1, "top_p": 1.0, "top_k": -1, "tools": [], "echo": False, "response_format": {"type": "text"}}
    assert parse(**nulls, **neutral, user="u", metadata={"a": 1}) == parse()


def test_token_limits():
    assert parse().token_limit == 16
    assert parse(max_tokens=5, max_completion_tokens=9).token_limit == 9
    assert parse(messages=[{"role": "user", "content": "hi"}]).token_limit is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("n", True),
        ("top_p", 0.9),
        ("top_k", 40),
        ("logprobs", 0),
        ("logit_bias", {str(i): 1 for i in range(100)}),
        ("guided_regex", "a+"),
        ("response_format", {"type": "json_object"}),
        ("temperature", -1),
        ("temperature", "1"),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("seed", 2**63),
        ("stop", ""),
        ("stop", ["a"] * 33),
        ("cache_salt", ""),
        ("stream_options", {"include_usage": True}),
        ("prompt", None),
        ("prompt", ""),
        ("prompt", []),
        ("prompt", [-1]),
        ("prompt", ["a", "b"]),
        ("messages", []),
        ("messages", [{"role": "root", "content": "hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"content": "hi"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        ("messages", [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]),
    ],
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
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        pytest.param(b'{"prompt": "a", "user": ' + b"[" * 100_000 + b"}", id="deep"),
    ],
)
def test_malformed_bodies_are_refused(body):
    with pytest.raises(DraftmeshError) as refusal:
        parse_request(body, CompletionRequest)
    assert refusal.value.status == 400
