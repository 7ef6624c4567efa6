"""Calls that real models wrote pass the mask."""

import re

import jsonschema
import pytest

from tests.harness.masks import Masks
from tests.harness.outside_calls import outside_calls
from tests.services.gateway.check_formats import verdict

# These lack a parameter's closing tag, which the mask makes the model write.
MALFORMED = {"glm/glm47-missing-last-close-arg-value", "qwen3-xml/bug-missing-close-parameter-before-function"}


def has_only_valid_calls(fixture):
    schemas = {function["name"]: function.get("parameters", {}) for function in fixture["functions"]}
    calls = (fixture.get("expected") or {}).get("tool_calls")
    return calls and all(jsonschema.Draft202012Validator(schemas[c["name"]]).is_valid(c["arguments"]) for c in calls)


@pytest.mark.parametrize("kind", ["plain", "special"])
def test_valid_calls_of_real_models_pass_token_for_token(kind, tiny_chat_model, tmp_path):
    masks, refusals = Masks(tiny_chat_model, tmp_path, kind), {}
    fixtures = [each for each in outside_calls() if verdict(each) == "pass" and has_only_valid_calls(each)]
    for fixture in fixtures:
        # A special token is no text. A model that quotes one spells it out, which this tokenizer would not.
        if re.search("marker|token-in", fixture["id"]) and (kind == "special" or "<|call|>" in fixture["raw_output"]):
            continue
        reasoning = "open" if fixture["in_reasoning"] else "may open"
        grammar = masks.grammar(fixture["format"], "auto", fixture["functions"], reasoning=reasoning)
        if refused := masks.refusal(grammar, fixture["raw_output"].partition("<|call|>")[0]):  # That is an end token.
            refusals[fixture["id"]] = refused
    assert len(fixtures) > 300
    assert {name: text[-80:] for name, text in refusals.items() if name not in MALFORMED} == {}
