import pytest

from draftmesh.services.gateway.formats.call_parser import CallParser
from draftmesh.services.gateway.formats.tools import HERMES, LLAMA, PROMPTED, plan_tool_use
from tests.harness.tool_models import CLOCK, WEATHER, parsed_tools

TRICKY = r'{"a": {"b": ["}", "\\", "\"</tool_call>"]}, "é": {}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def parse(convention, pieces):
    parser = CallParser(plan_tool_use(parsed_tools(WEATHER, CLOCK), "required", True, convention))
    content, calls = "", []
    for count, piece in enumerate(pieces, 1):
        text, parts = parser.push(piece, last=count == len(pieces))
        content += text
        for part in parts:
            if part.id:
                assert part.index == len(calls)
                calls.append((part.name, ""))
            name, arguments = calls[part.index]
            calls[part.index] = name, arguments + part.arguments
    return content, calls, parser.called


def assert_at_every_split(convention, text, expected):
    assert parse(convention, list(text)) == expected
    for first in range(len(text) + 1):
        for second in range(first, len(text) + 1, 7):
            assert parse(convention, [text[:first], text[first:second], text[second:]]) == expected


@pytest.mark.parametrize(
    ("convention", "text", "content", "calls"),
    [
        (HERMES, tagged(call("weather", TRICKY)), "", [("weather", TRICKY)]),
        (HERMES, "a < b.\n\n<" + tagged(call("clock", "{}")) + "\n", "a < b.\n\n<", [("clock", "{}")]),
        (HERMES, "Wait.\n" + (tagged(call("clock", "{}")) + "\n") * 2 + "Done", "Wait.\nDone", [("clock", "{}")] * 2),
        (HERMES, tagged('{"arguments": {"x": 1}, "name": "weather"}'), "", [("weather", '{"x":1}')]),
        (HERMES, '<tool_call>{"name":"clock"}', "", [("clock", "{}")]),
        (LLAMA, " " + call("weather", TRICKY, "parameters"), "", [("weather", TRICKY)]),
        (LLAMA, "; ".join([call("clock", "{}", "parameters")] * 2), "", [("clock", "{}")] * 2),
        (LLAMA, '{"type": "function", "name": "clock", "parameters": {}}', "", [("clock", "{}")]),
        (PROMPTED, call("clock", "{}") + "\n" + call("weather", "{}"), "", [("clock", "{}"), ("weather", "{}")]),
    ],
)
def test_calls_are_found_at_every_split(convention, text, content, calls):
    assert_at_every_split(convention, text, (content, calls, True))


@pytest.mark.parametrize(
    ("convention", "text"),
    [
        (HERMES, " Use <tool_call> or <tool_c, {x} \n"),
        (HERMES, tagged(call("unknown", "{}"))),
        (HERMES, tagged("{not json}")),
        (HERMES, call("clock", "{}")),
        (HERMES, '<tool_call>\n{"name": "wea'),
        (LLAMA, '{"name": "clock"} is JSON'),
        (LLAMA, "Write " + call("clock", "{}", "parameters")),
        (LLAMA, "\n"),
    ],
)
def test_what_is_no_call_stays_text(convention, text):
    assert_at_every_split(convention, text, (text, [], False))


def test_arguments_are_passed_on_before_they_are_complete():
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Par'
    assert_at_every_split(HERMES, text, ("", [("weather", '{"city": "Par')], False))
