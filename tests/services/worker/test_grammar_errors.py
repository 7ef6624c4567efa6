"""Why a schema is refused, from llguidance's real reports."""

import json

import pytest
from llguidance import LLMatcher

from draftmesh.services.worker.sampling.grammar_errors import unenforceable

LOOK_AROUND = "look-around, including look-ahead and look-behind, is not supported, in the pattern"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": "^(?=x)--[a-z]+ --force$"}, f"{LOOK_AROUND} `^(?=x)--[a-z]+ --force$`"),
        ({"pattern": "|a(?!b)"}, f"{LOOK_AROUND} `|a(?!b)`"),
        ({"pattern": "[a"}, "unclosed character class, in the pattern `[a`"),
        ({"format": "lenient --x"}, "Unknown format: lenient --x"),
        ({"type": "array", "uniqueItems": True}, 'Unimplemented keys: ["uniqueItems"]'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf constraints are not supported. Use anyOf"),
    ],
)
def test_the_cause_is_in_the_terms_of_the_schema(schema, cause):
    report = LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")
    assert str(unenforceable("tools", report)) == f"`tools` cannot be enforced: {cause}."


@pytest.mark.parametrize("pattern", ["a" * 5000 + "(?=b)", "a\n(?=b)\nc"], ids=["long", "several lines"])
def test_an_unwieldy_pattern_leaves_room_for_the_cause(pattern):
    report = LLMatcher.validate_grammar(f"start: %json {json.dumps({'pattern': pattern})}")
    assert "look-around" in (message := str(unenforceable("tools", report)))
    assert len(message) < 400
