"""The mask changes no valid call, and turns no name into another."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest

from draftmesh.errors import DraftmeshError
from tests.harness.masks import FORMATS, TAG_KINDS, Masks
from tests.harness.schemas import random_function, written_call
from tests.harness.tool_models import CLOCK, parse

STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
HERMES, QWEN = FORMATS["hermes"], FORMATS["qwen-xml"]
LARGE = 2**53 + 1


@pytest.fixture(scope="module", params=TAG_KINDS)
def masks(request, tiny_chat_model, tmp_path_factory):
    return Masks(tiny_chat_model, tmp_path_factory.mktemp("masks"), request.param)


@pytest.fixture(scope="module")
def plain(tiny_chat_model, tmp_path_factory):
    return Masks(tiny_chat_model, tmp_path_factory.mktemp("masks"), "plain")


def takes(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def function(schema, name="f", **fields):
    return {"name": name, "parameters": schema, **fields}


def calls_in(format, text, functions):
    _, _, calls, is_complete = parse(format, [text], functions)
    assert is_complete or not calls
    return [(name, json.loads(arguments)) for name, arguments in calls]


def assert_passes(masks, format, schema, arguments, text=None):
    functions, text = [function(schema), CLOCK], text or format.calls.write([("f", arguments)])
    for choice in "auto", "required":
        assert masks.refusal(masks.grammar(format, choice, functions), text) is None, (choice, schema)
    assert calls_in(format, text, functions) == [("f", arguments)], text


@pytest.mark.parametrize("name", FORMATS)
def test_any_valid_call_passes_token_for_token(name, masks):
    rng = random.Random(name + masks.kind)
    for _ in range(4):
        schema, arguments = random_function(rng)
        jsonschema.validate(arguments, schema)
        assert_passes(masks, FORMATS[name], schema, arguments, written_call(rng, FORMATS[name].calls, "f", arguments))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma-4", "lfm2"])
def test_a_valid_call_passes_in_a_real_vocabulary(name, smollm, tmp_path):
    masks, rng = Masks(smollm, tmp_path, "special" if name == "gemma-4" else "plain"), random.Random(name)
    for _ in range(4):
        schema, arguments = random_function(rng)
        assert_passes(masks, FORMATS[name], schema, arguments, written_call(rng, FORMATS[name].calls, "f", arguments))


def nested(depth):
    return {"b": 1, "a": nested(depth - 1)} if depth else {"b": 1}


KNOWN_CASES = [
    (
        takes(options=takes(dry_run=BOOLEAN, recursive=BOOLEAN) | {"required": [], "additionalProperties": False}),
        {"options": {"recursive": True, "dry_run": True}},
    ),
    (
        takes(file_path=STRING, old_string=STRING, new_string=STRING),
        {"file_path": "a", "new_string": "b", "old_string": "c"},
    ),
    (takes(text=STRING, line=INTEGER), {"text": "<a>\n</parameter>\n</a>", "line": 1}),
    (takes(path=STRING), {"path": "a", "dry_run": True}),
    (takes(["b"], a={"$ref": "#"}, b=INTEGER), nested(20)),
    (takes(**{f"p{i}": INTEGER for i in range(70)}), {f"p{i}": i for i in reversed(range(70))}),
    (takes(a=STRING | {"nullable": True}, b={"anyOf": [INTEGER, {}]}), {"a": None, "b": "x"}),
    (
        takes(
            a=takes(b=INTEGER, c=INTEGER) | {"required": [], "additionalProperties": False, "anyOf": [takes(b=INTEGER)]}
        ),
        {"a": {"c": 1, "b": 2}},
    ),
    ({"additionalProperties": STRING}, {"a": "12"}),
    ({"patternProperties": {"^x": INTEGER}, "additionalProperties": False}, {"x1": 1}),
]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "minimax", "gemma-4", "lfm2"])
def test_calls_that_a_mask_once_changed(name, plain):
    for schema, arguments in KNOWN_CASES:
        assert_passes(plain, FORMATS[name], schema, arguments)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm"])
def test_a_file_may_hold_the_formats_own_tags(name, plain):
    assert_passes(plain, FORMATS[name], takes(a=STRING), {"a": "<think> </tool_call> </arg_value> <tool_call> x"})


def test_the_name_may_follow_the_arguments(masks):
    for body in '{"arguments": {"a": 1}, "name": "f"}', '{"type":"function","name":"f","arguments":{"a":1}}':
        assert_passes(masks, HERMES, takes(a=INTEGER), {"a": 1}, f"<tool_call>{body}</tool_call>")


def test_a_call_may_have_an_id(masks):
    functions, body = [function(takes(a=INTEGER))], '{"name": "f", "arguments": {"a": 1}, "id": "abc"}'
    assert masks.refusal(masks.grammar(HERMES, "auto", functions), f"<tool_call>{body}</tool_call>") is None
    assert_passes(masks, FORMATS["mistral-list"], takes(a=INTEGER), {"a": 1}, f"[TOOL_CALLS][{body}]")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_under_auto_no_name_becomes_another(name, strict, masks):
    format, functions = FORMATS[name], [function(takes(a=INTEGER), "write_file", strict=strict)]
    grammar, valid = masks.grammar(format, "auto", functions), ("write_file", {"a": 1})
    for other in "read_file", "write", "write_files", "write_file/x":
        for before in [[], [valid]][: 1 + format.calls.parallel]:
            text = format.calls.write([*before, (other, {"b": "x"})])
            assert masks.refusal(grammar, text) is None
            assert calls_in(format, text, functions) == before
    assert not masks.accepts(grammar, format.calls.write([("write_file", {"a": "x"})]))
    assert not masks.accepts(
        masks.grammar(format, "required", functions), format.calls.write([("read_file", {"a": 1})])
    )


def test_no_name_becomes_another_beside_a_response_format(masks):
    grammar = masks.grammar(HERMES, "auto", [CLOCK], schema={"type": "object"})
    for calls in [("read", {})], [("clock", {})], [("clock", {}), ("read", {})]:
        assert masks.refusal(grammar, HERMES.calls.write(calls)) is None


def test_a_built_in_tool_of_gpt_oss_does_not_become_a_function(masks):
    grammar = masks.grammar(FORMATS["harmony"], "auto", [CLOCK])
    for header in "<|channel|>analysis to=browser.search code", " to=python<|channel|>analysis code":
        assert masks.refusal(grammar, f"{header}<|message|>print(1)") is None


@pytest.mark.parametrize("format", [HERMES, QWEN], ids=["hermes", "qwen-xml"])
def test_text_around_calls_becomes_no_call(format, plain):
    call, grammar = format.calls.write([("clock", {})]), plain.grammar(format, "auto", [CLOCK])
    for text in (
        f"{call}\n",
        f"{call}\nDone.\n{call}",
        "Use <tool_call> for it.",
        "<think>In <tool_call> tags.</think>Hi",
    ):
        assert plain.refusal(grammar, text) is None
    assert plain.refusal(plain.grammar(format, "required", [CLOCK]), f"{call}\n") is None


def test_a_value_past_its_limit_is_passed_on_unless_a_call_is_required(plain):
    schema = takes([], wait={"type": "integer", "maximum": 600}, text=STRING | {"maxLength": 2}, all={"maxItems": 1})
    auto, required = (plain.grammar(HERMES, choice, [function(schema)]) for choice in ("auto", "required"))
    for arguments in {"wait": 900}, {"wait": 2.5}, {"text": "abc"}, {"all": [1, 2]}:
        text = HERMES.calls.write([("f", arguments)])
        assert (plain.accepts(auto, text), plain.accepts(required, text)) == (True, False)


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_closed_too_early_after_a_string_is_completed_and_keeps_that_string(masks, strict):
    functions = [function(takes(text=STRING, line=INTEGER), strict=strict)]
    grammar, early = masks.grammar(QWEN, "auto", functions), QWEN.calls.write([("f", {"text": "a"})])
    completed = f"{early}\n<parameter=line>\n3\n</parameter>{QWEN.calls.close}"
    assert (masks.accepts(grammar, early), masks.refusal(grammar, completed)) == (False, None)
    assert calls_in(QWEN, completed, functions) == [("f", {"text": "a", "line": 3})]


def test_a_strict_function_gets_no_argument_that_its_schema_forbids(plain):
    functions = [function(takes(text=STRING), strict=True)]
    text = QWEN.calls.write([("f", {"text": "a", "other": "b"})])
    assert plain.refusal(plain.grammar(QWEN, "auto", functions), text) is None
    assert calls_in(QWEN, text, functions) == [("f", {"text": "a"})]
    assert calls_in(HERMES, '<tool_call>{"arguments": {"text": 1}, "name": "f"}</tool_call>', functions) == []


def test_a_tag_that_says_string_decides_where_the_schema_does_not():
    for name in "deepseek-v4", "kimi-k3":
        arguments = {"a": "12", "b": 12}
        text = FORMATS[name].calls.write([("f", arguments)])
        assert calls_in(FORMATS[name], text, [function(takes(a={}, b={"type": ["string", "integer"]}))]) == [
            ("f", arguments)
        ]


@pytest.mark.parametrize("name", ["hermes", "mistral", "qwen-xml", "gemma-4", "lfm2"])
@pytest.mark.parametrize("strict", [False, True])
def test_whatever_the_mask_allows_of_a_required_call_is_valid(name, strict, masks):
    inner = takes(["y"], x=BOOLEAN, y={"enum": ["p", 2]}) | {"additionalProperties": False}
    schema = takes(
        a={"type": "integer", "minimum": -3, "maximum": LARGE}, b={"type": "array", "items": inner, "maxItems": 2}
    )
    functions, rng = [function(schema | {"additionalProperties": False}, strict=strict)], random.Random(name)
    grammar = masks.grammar(FORMATS[name], "required", functions, reasoning="closed", parallel=False)
    answers = [text for _ in range(8) if (text := masks.sample(grammar, rng, '{}[],"<'))]
    assert answers
    for text in answers:
        [(_, arguments)] = calls_in(FORMATS[name], text, functions)
        jsonschema.validate(arguments, functions[0]["parameters"])


def test_numbers_are_compared_exactly(plain):
    rng = random.Random(0)
    bounds = [0, 1, -1, 10, 99, 100, 0.5, -0.05, 1e-7, 12.75, LARGE, -LARGE, 1.7976931348623157e308]
    for _ in range(40):
        low, high = sorted(rng.sample(bounds, 2))
        keys = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        schema = takes(a={"type": "number"} | dict(zip(keys, (low, high), strict=True)))
        grammar = plain.grammar(FORMATS["mistral"], "required", [function(schema)])
        low, high = Decimal(str(low)), Decimal(str(high))
        for number in (bound + Decimal(step) for bound in (low, high) for step in ("0", "1", "-1", "1e-9", "-0.01")):
            fits = (
                low < number < high or (number, "minimum") == (low, keys[0]) or (number, "maximum") == (high, keys[1])
            )
            for text in [f"{number:f}", *[f"{number.normalize():e}"] * bool(number)]:
                assert plain.accepts(grammar, f'[TOOL_CALLS]f[ARGS]{{"a": {text}}}') == fits, (schema, text)


@pytest.mark.parametrize("exact", [{"type": "integer", "minimum": LARGE, "maximum": LARGE}, {"const": LARGE}])
def test_an_integer_that_no_double_holds_is_exact_at_any_depth(plain, exact):
    schema = takes(a=STRING | {"pattern": "^x$"}, b={"type": "array", "items": {"$ref": "#/$defs/B"}})
    schema["$defs"] = {"B": takes(id=exact)}
    for grammar, wrap in (
        (plain.grammar(HERMES, "none", [], schema=schema), json.dumps),
        (
            plain.grammar(HERMES, "auto", [function(schema, strict=True)]),
            lambda value: HERMES.calls.write([("f", value)]),
        ),
    ):
        values = [{"a": a, "b": [{"id": LARGE + step}]} for a, step in (("x", 0), ("x", -1), ("x", 1), ("y", 0))]
        assert [plain.accepts(grammar, wrap(value)) for value in values] == [True, False, False, False]
    with pytest.raises(DraftmeshError, match=r"has multipleOf, beside an integer beyond 2\*\*53"):
        plain.grammar(HERMES, "none", [], schema=exact | {"multipleOf": 3})


def test_a_record_as_zod_writes_it(plain):
    record = {"type": "object", "propertyNames": STRING, "additionalProperties": BOOLEAN}
    grammar = plain.grammar(
        HERMES, "none", [], schema=takes(flags=record, propertyNames={"const": {"propertyNames": {}}})
    )
    answers = (f'{{"flags": {{"a": {value}}}, "propertyNames": {{"propertyNames": {{}}}}}}' for value in ("true", "1"))
    assert [plain.accepts(grammar, text) for text in answers] == [True, False]
    grammar = plain.grammar(HERMES, "none", [], schema=record | {"propertyNames": STRING | {"enum": ["a", "b"]}})
    assert [plain.accepts(grammar, text) for text in ('{"b": true}', '{"c": true}')] == [True, False]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(("count", "checks_arguments"), [(256, True), (1024, False)])
def test_of_very_many_functions_only_the_names_are_masked(plain, name, count, checks_arguments):
    schemas = (takes(**{f"{key}{i}": takes(**{f"x{i}": INTEGER}) for key in "ab"}) for i in range(count))
    functions = [function(schema, f"server_tool_{i}") for i, schema in enumerate(schemas)]
    state = plain.compiler.start(plain.grammar(FORMATS[name], "required", functions), [])

    def allows(name_of_function, value):
        text = FORMATS[name].calls.write([(name_of_function, {"b200": {"x200": value}, "a200": {"x200": 1}})])
        return state.allows(plain.tokenizer.encode(text).ids)

    assert (allows("server_tool_200", 1), allows("other", 1)) == (True, False)
    assert allows("server_tool_200", "x") != checks_arguments


def test_a_schema_that_repeats_its_parts_without_end_is_loosened_or_refused(plain):
    schema = takes(a={"const": "é" * 20_000, "anyOf": [{"type": "string"}] * 5000})
    assert plain.accepts(plain.grammar(HERMES, "required", [function(schema)]), HERMES.calls.write([("f", {"a": 1})]))
    with pytest.raises(DraftmeshError, match="exceeds"):
        plain.grammar(FORMATS["lfm2"], "required", [function(schema, strict=True)])


NOT_JSON = ["qwen-xml", "gemma-4", "lfm2"]


def strictly_allowed(masks, name, schema, values):
    functions = [function(takes(a=schema) | {"$defs": {"small": INTEGER | {"maximum": 1}}}, strict=True)]
    grammar = masks.grammar(FORMATS[name], "required", functions)
    return [value for value in values if masks.accepts(grammar, FORMATS[name].calls.write([("f", {"a": value})]))]


@pytest.mark.parametrize("name", NOT_JSON)
@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (STRING | {"enum": ["x", 1, None]}, ["x"]),
        ({"enum": [1, 5], "maximum": 3}, [1]),
        (STRING | {"anyOf": [{"enum": ["x", 5]}]}, ["x"]),
        ({"anyOf": [False, {"const": 5}]}, [5]),
        ({"type": "number", "anyOf": [INTEGER]}, [1, 5]),
    ],
)
def test_a_strict_value_fits_all_of_its_keywords(plain, name, schema, allowed):
    assert strictly_allowed(plain, name, schema, ["x", 1, 5, None]) == allowed


@pytest.mark.parametrize("name", NOT_JSON)
@pytest.mark.parametrize("schema", [False, {"enum": []}, STRING | {"const": 1}, {"allOf": [False]}])
def test_a_strict_schema_that_nothing_fits_is_refused(plain, name, schema):
    with pytest.raises(DraftmeshError, match="cannot be enforced"):
        strictly_allowed(plain, name, schema, [1])


def test_a_keyword_beside_a_reference_does_not_loosen_a_strict_schema(plain):
    with pytest.raises(DraftmeshError, match="maximum in two schemas of one value"):
        strictly_allowed(plain, "gemma-4", {"$ref": "#/$defs/small", "maximum": 9}, [5])


@pytest.mark.parametrize("name", ["hermes", *NOT_JSON])
def test_keywords_that_forbid_nothing_do_not_get_a_strict_schema_refused(plain, name):
    notes = {"readOnly": True, "x-order": 1, "example": 2}
    int64 = INTEGER | {"format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert strictly_allowed(plain, name, int64 | notes, [2**63 - 1, 2**63]) == [2**63 - 1]
    assert strictly_allowed(plain, name, STRING | notes, ["x"]) == ["x"]


@pytest.mark.parametrize("name", ["prompted", "hermes", "llama-3", "mistral"])
def test_a_required_call_may_start_with_a_space_as_sentencepiece_writes_it(plain, name):
    text = " " + FORMATS[name].calls.write([("f", {"a": 1})])
    assert_passes(plain, FORMATS[name], takes(a=INTEGER), {"a": 1}, text)
