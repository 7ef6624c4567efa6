"""Every format's writer, parser and grammar against each other, and the parser against transformers'."""

import json
import random
import re

import pytest
from transformers.utils.chat_parsing import parse_response

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.formats.declared import declared_formats
from draftmesh.services.gateway.formats.format import fill
from draftmesh.services.gateway.formats.tools import plan_tool_use
from draftmesh.services.gateway.prompt.grammar import Answer, grammar_for
from tests.harness.masks import END, FORMATS, Masks
from tests.harness.tool_models import CLOCK, WEATHER, parse, parsed_tools

CODE = "\n    if a < b:  # \"é\" \\n }\n\treturn ['</x>']\n\n"
EDIT = {
    "name": "edit",
    "parameters": {
        "type": "object",
        "properties": {
            "code": {"type": "string"},
            "digits": {"type": "string"},
            "line": {"type": "integer"},
            "mode": {"enum": ["a", "b"]},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "options": {"$ref": "#/$defs/options"},
        },
        "required": ["code", "line"],
        "$defs": {"options": {"type": "object", "properties": {"all": {"type": "boolean"}, "tags": {"type": "array"}}}},
    },
}
ARGUMENTS = {
    "code": CODE,
    "digits": "12",
    "line": 3,
    "mode": "b",
    "note": None,
    "options": {"all": True, "tags": [1.5, "x"]},
}
FUNCTIONS = (EDIT, CLOCK, WEATHER)
HERMES, QWEN, LLAMA = FORMATS["hermes"], FORMATS["qwen-xml"], FORMATS["llama-3"]


def at_every_split(format, text, **options):
    whole = parse(format, [text], FUNCTIONS, **options)
    assert parse(format, [*text, ""], FUNCTIONS, **options) == whole
    for cut in range(len(text) + 1):
        assert parse(format, [text[:cut], text[cut:]], FUNCTIONS, **options) == whole
    return whole


def calls_of(format):
    return [("edit", ARGUMENTS), ("clock", {})][: 1 + format.calls.parallel]


def answer_of(format, calls, text="Now."):
    """Reasoning, then text where the format can have any before a call, then the calls."""
    text = "" if format.calls.is_bare else text
    if format.content and text:
        text = fill(format.content.open) + text + format.content.close
    return f"{format.reasoning.open}Hm, a < b.{format.reasoning.close}{text}{format.calls.write(calls)}"


@pytest.mark.parametrize("name", FORMATS)
def test_what_is_written_is_parsed_back_however_it_is_cut(name):
    format = FORMATS[name]
    reasoning, text, calls, is_complete = at_every_split(format, answer_of(format, calls_of(format)))
    assert (reasoning, text, is_complete) == ("Hm, a < b.", "" if format.calls.is_bare else "Now.", True)
    assert [(name, json.loads(arguments)) for name, arguments in calls] == calls_of(format)


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_are_passed_on_before_they_are_complete(name):
    format = FORMATS[name]
    written = format.calls.write([("edit", {"code": "return 1 + 2"})])
    _, text, [(name, arguments)], is_complete = parse(format, [written[: written.index(" + 2")]], FUNCTIONS)
    assert (text, name, arguments.replace('": "', '":"'), is_complete) == ("", "edit", '{"code":"return 1', False)


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_answers_are_parsed_alike_however_they_are_cut(name):
    format, rng = FORMATS[name], random.Random(name)
    pieces = re.findall(r"<[^<>]*>|\w+|\W", answer_of(format, calls_of(format)))
    for _ in range(30):
        text = "".join(rng.choice(["", rng.choice(pieces)]) if rng.random() < 0.03 else piece for piece in pieces)
        assert parse(format, [*text, ""], FUNCTIONS) == parse(format, [text], FUNCTIONS), text


CLOCK_CALL = HERMES.calls.write([("clock", {})])


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"a < b.\n\n<{CLOCK_CALL}\n", "a < b.\n\n<", [("clock", "{}")]),
        (HERMES, f"Wait.\n{CLOCK_CALL}\n{CLOCK_CALL}\nDone", "Wait.\n\nDone", [("clock", "{}")] * 2),
        (HERMES, '<tool_call>{"arguments": {"x": 1}, "name": "weather"}</tool_call>', "", [("weather", '{"x":1}')]),
        (HERMES, '<tool_call>{"name":"clock"}', "", [("clock", "{}")]),
        (LLAMA, 'So. <|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', "So.", [("clock", "{}")]),
        (
            QWEN,
            "<function=edit><parameter=code>a</parameter>b</function></tool_call>",
            "",
            [("edit", '{"code": "a</parameter>b"}')],
        ),
        (
            FORMATS["glm"],
            FORMATS["glm"].calls.write([("edit", {"code": "</tool_call>"})]),
            "",
            [("edit", '{"code": "</tool_call>"}')],
        ),
        (FORMATS["granite-3"], '<tool_call>[{"name": "clock", "arguments": {}}]', "", [("clock", "{}")]),
        (FORMATS["mistral"], "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}", "", [("clock", "{}")]),
        (FORMATS["harmony"], " to=functions.clock<|channel|>commentary json<|message|>{}", "", [("clock", "{}")]),
    ],
)
def test_other_spellings_of_calls_are_found(format, text, content, calls):
    assert at_every_split(format, text) == ("", content, calls, True)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " Use <tool_call> or <tool_c, <think> {x} \n"),
        (HERMES, HERMES.calls.write([("unknown", {})])),
        (QWEN, QWEN.calls.write([("clock_2", {})])),
        (HERMES, "<tool_call>{not json}</tool_call>"),
        (HERMES, '{"name": "clock", "arguments": {}}'),
        (HERMES, '<tool_call>\n{"name": "wea'),
        (LLAMA, '{"name": "clock"} is JSON'),
        (LLAMA, 'Write {"name": "clock", "parameters": {}}'),
        (LLAMA, "\n"),
    ],
)
def test_what_is_no_call_stays_text(format, text):
    assert at_every_split(format, text) == ("", text, [], False)


def test_a_call_inside_the_reasoning_is_reasoning():
    assert at_every_split(HERMES, f"{CLOCK_CALL}\n</think>\n\n  No.", in_reasoning=True) == (
        CLOCK_CALL,
        "  No.",
        [],
        False,
    )


def test_without_parallel_calls_only_the_first_counts():
    assert at_every_split(HERMES, f"{CLOCK_CALL}\n{CLOCK_CALL}", parallel=False) == ("", "", [("clock", "{}")], True)


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
DECLARED = [
    {"open": "<act>", "close": "</act>", "content": "json", "transform": {"type": "function", "function": "{content}"}},
    {"open_pattern": r"\s*<use (?P<name>\w+)>", "close": "</use>", "content": "json", "transform": NAMED},
    {
        "open_pattern": r"<run tool=(?P<name>[^>\n]+)>",
        "close_pattern": r"</run>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"},
        "transform": NAMED,
    },
    {
        "open_pattern": r"<\|do>call:(?P<name>\w+)",
        "close": "<do|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": NAMED,
    },
]


@pytest.mark.parametrize("field", DECLARED)
def test_a_response_template_is_parsed_as_transformers_parses_it(field):
    fields = {
        "reasoning_content": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": field | {"repeats": True},
        "content": {},
    }
    template, format = {"start_anchor": "A:", "fields": fields}, declared_formats({"fields": fields})[-1]
    text = answer_of(format, [("edit", {"code": CODE, "digits": "12", "line": 3}), ("clock", {})])
    expected = parse_response(text, template, prefix="", tools=list(FUNCTIONS))
    reasoning, content, calls, _ = at_every_split(format, text)
    assert (reasoning, content) == (expected["reasoning_content"], expected["content"])
    assert [{"name": name, "arguments": json.loads(own)} for name, own in calls] == [
        call["function"] for call in expected["tool_calls"]
    ]


def test_a_response_template_that_says_more_than_we_read_is_left_alone():
    assert declared_formats({"fields": {"tool_calls": {"open_pattern": "<(a|b)>"}}}) == declared_formats(None) == []


@pytest.fixture(scope="module", params=["spelled", "special"])
def vocabulary(request, tiny_chat_model, tmp_path_factory):
    """Its markup, and whether a grammar lets a text through to its end."""
    masks = Masks(tiny_chat_model, tmp_path_factory.mktemp("formats"), request.param)
    return masks.markup, masks.accepts


def grammar(format, markup, choice, functions=FUNCTIONS, reasoning="may open", schema=None):
    use = plan_tool_use(parsed_tools(*functions), choice, True)
    return grammar_for(schema, use, Answer(format, markup, [END], reasoning))


@pytest.mark.parametrize("name", FORMATS)
def test_the_grammar_allows_what_is_written_and_no_invalid_call(name, vocabulary):
    format, (markup, accepts) = FORMATS[name], vocabulary
    auto, required = grammar(format, markup, "auto"), grammar(format, markup, "required")
    assert (auto.optional, required.optional) == (True, False)
    calls = calls_of(format)
    assert accepts(auto, answer_of(format, calls))
    assert accepts(auto, "a < b, {c} [d]\n")
    assert accepts(required, answer_of(format, calls, ""))
    assert accepts(required, format.calls.write(calls))
    assert not accepts(required, "Hello")
    for arguments in ({"code": "a"}, {"code": "a", "line": "three"}, ARGUMENTS | {"mode": "c"}):
        assert not accepts(required, format.calls.write([("edit", arguments)]))
        assert not accepts(auto, answer_of(format, [("edit", arguments)]))
    strict = grammar(format, markup, "required", [EDIT | {"strict": True}])
    assert accepts(strict, format.calls.write(calls[:1]))
    assert accepts(strict, format.calls.write([("edit", {"code": "a", "line": 1})]))


def test_a_grammar_starts_after_the_reasoning(vocabulary):
    markup, accepts = vocabulary
    opened = grammar(QWEN, markup, "none", reasoning="open", schema={"type": "object"})
    assert accepts(opened, 'Not JSON {.\n</think>\n\n{"a": 1}')
    assert not accepts(opened, '{"a": 1}')
    assert not accepts(opened, "Hm.</think>No")
    assert not accepts(
        grammar(QWEN, markup, "none", reasoning="closed", schema={"type": "object"}), "<think>a</think>{}"
    )


@pytest.mark.parametrize("name", ["qwen-xml", "gemma-4", "lfm2"])
def test_what_a_notation_cannot_enforce_fails_only_a_strict_function(name):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "x"}}}}
    assert grammar(FORMATS[name], {}, "required", [function])
    with pytest.raises(DraftmeshError, match="strict `f` has pattern"):
        grammar(FORMATS[name], {}, "auto", [function | {"strict": True}])


def takes(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NOTATIONS = ["hermes", "qwen-xml", "glm", "gemma-4", "lfm2"]
VALID_CALLS = [
    (takes(["a"], a=STRING, b=STRING, c=INTEGER) | {"additionalProperties": False}, {"a": "x", "c": 1, "b": "y"}),
    (takes(a={"type": "object"}), {"a": {"$gt": 1, "src/a.py": "x", "Which one?": None}}),
    (takes(a={"type": "float"}, b={"type": "any"}, c={"type": "STRING"}), {"a": 1.5, "b": "hi", "c": "1"}),
    (takes(a={"anyOf": [STRING, {"type": "array"}]}), {"a": "123"}),
    (takes(a={"allOf": [{"$ref": "#/$defs/A"}]}) | {"$defs": {"A": {"enum": ["1", "2"]}}}, {"a": "1"}),
    (takes(["a"], a=STRING, b={"type": "array", "items": {"$ref": "#"}}), {"a": "x", "b": [{"a": "y"}]}),
    ({"$ref": "#/$defs/A", "$defs": {"A": takes(a=INTEGER, b=STRING)}}, {"a": 1, "b": "12"}),
    ({"type": "object", "anyOf": [takes(a=STRING), takes(b=INTEGER)]}, {"a": "12"}),
    (takes(a=STRING) | {"additionalProperties": True}, {"a": "x", "b": "y"}),
    (takes(a={"type": "array", "prefixItems": [STRING], "items": INTEGER}), {"a": ["x", 1]}),
    (takes(body=INTEGER, URL=INTEGER), {"body": 1, "URL": 2}),
    (takes(a={"type": "array"}), {"a": ["\x1b[0m \U000e0001"]}),
]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_valid_call_passes_the_grammar_and_keeps_its_values(name, vocabulary):
    format, (markup, accepts) = FORMATS[name], vocabulary
    for schema, arguments in VALID_CALLS:
        functions, text = [{"name": "f", "parameters": schema}], format.calls.write([("f", arguments)])
        assert accepts(grammar(format, markup, "required", functions), text), text
        assert json.loads(parse(format, text, functions)[2][0][1]) == arguments


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_strict_function_is_enforced_behind_references_and_alternatives(name, vocabulary):
    format, (markup, accepts) = FORMATS[name], vocabulary
    inner = takes(a={"anyOf": [{"type": "string", "enum": ["x"]}, {"type": "null"}]})
    function = {"name": "f", "strict": True, "parameters": {"$ref": "#/$defs/A", "$defs": {"A": inner}}}
    strict = grammar(format, markup, "required", [function])
    calls = [{"a": "x"}, {"a": None}, {"a": "y"}, {"b": "x"}]
    assert [accepts(strict, format.calls.write([("f", each)])) for each in calls] == [True, True, False, False]


@pytest.mark.parametrize("vocabulary", ["special"], indirect=True)
def test_gpt_oss_may_call_as_its_template_does_and_after_a_preamble(vocabulary):
    format, (markup, accepts) = FORMATS["harmony"], vocabulary
    functions = [{"name": "f", "parameters": takes(a=INTEGER)}]
    auto, call = (
        grammar(format, markup, "auto", functions),
        ' to=functions.f<|channel|>commentary json<|message|>{"a":1}',
    )
    for before, content in (("", ""), ("<|channel|>commentary<|message|>Plan<|end|><|start|>assistant", "Plan")):
        assert accepts(auto, before + call)
        assert not accepts(auto, before + call.replace("1", "[]"))
        assert parse(format, before + call, functions)[1:] == (content, [("f", '{"a":1}')], True)
