"""A field that must match a pattern is refused in words."""

import msgspec
import pytest

from draftmesh.services.gateway.api.fields import TokenIdKey
from draftmesh.services.gateway.api.validation import invalid_request
from draftmesh.services.gateway.generation.tools import Tools


class Request(msgspec.Struct):
    tools: Tools = []
    logit_bias: dict[TokenIdKey, float] = {}


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("tools", [{"type": "function", "function": {"name": "get time"}}], "Expected a name in ASCII without spaces"),
        ("logit_bias", {"hello": 1}, "Expected a token id"),
    ],
)
def test_a_pattern_is_given_in_words(field, value, words):
    with pytest.raises(msgspec.ValidationError) as raised:
        msgspec.json.decode(msgspec.json.encode({field: value}), type=Request)
    error = invalid_request(raised.value)
    assert words in str(error)
    assert "regex" not in str(error)
    assert error.param == field
