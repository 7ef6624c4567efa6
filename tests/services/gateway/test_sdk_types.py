"""Our requests and answers, held against the types of the installed OpenAI and Anthropic SDKs."""

import collections.abc
import itertools
import json
import re
import types
import typing

import anthropic
import openai
import pytest
from anthropic.types.beta import message_create_params as beta_params
from msgspec import Raw
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api import foreign_fields
from draftmesh.services.gateway.api.anthropic.request import CountTokensRequest, MessagesRequest
from draftmesh.services.gateway.api.infill import InfillRequest
from draftmesh.services.gateway.api.requests import ChatRequest, CompletionRequest
from draftmesh.services.gateway.api.responses.request import ResponsesRequest
from draftmesh.shared.wire import Failure, Step
from tests.harness.calls import call
from tests.harness.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, Gateway, body_of, user
from tests.harness.tool_models import tool_folder

REQUESTS = [ChatRequest, CompletionRequest, ResponsesRequest, MessagesRequest, CountTokensRequest, InfillRequest]
SDK_PARAMS = [
    openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
    openai.types.completion_create_params.CompletionCreateParamsStreaming,
    response_create_params.ResponseCreateParamsStreaming,
    anthropic.types.message_create_params.MessageCreateParamsStreaming,
    beta_params.MessageCreateParamsStreaming,
]
CALL = "<tool_call>\n<function={}>\n<parameter={}>\nOslo\n</parameter>\n</function>\n</tool_call>"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
ANSWER = {"role": "assistant", "content": "I see."}


def function(path, name, schema=SCHEMA, **fields):
    if path == MESSAGES:
        return {"name": name, "input_schema": schema} | fields
    own = {"name": name, "parameters": schema} | fields
    return {"type": "function"} | ({"function": own} if path == CHAT else own)


def examples(kind, depth=5):
    """Values of an SDK's type. Each member of a union, and each field of a dictionary, is in at least one of them."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        fields = {name: examples(own, depth - 1) for name, own in get_type_hints(kind).items()} if depth else {}
        needed = {
            name for name, own in get_type_hints(kind, include_extras=True).items() if "Required[" in str(own)[:30]
        }
        if not all(fields.get(name) for name in needed):
            return []
        least = {name: fields[name][0] for name in needed}
        return [
            least,
            *(least | {name: value} for name, values in fields.items() for value in values[name in needed :]),
        ]
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in examples(member, depth)]
    if origin is typing.Literal:
        return list(arguments[:4])
    if origin in (dict, collections.abc.Mapping) or kind is object:
        return [{}]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in examples(arguments[0], depth)]
    return {str: ["x"], int: [1], float: [1.5], bool: [True], type(None): [None]}.get(kind, [])


@pytest.fixture(scope="module")
def smollm(smollm, tmp_path_factory):
    return tool_folder(smollm, tmp_path_factory.mktemp("tools"), "thinking")


@pytest.fixture
async def gateway(start, tokenizer):
    return Gateway(*await start(max_model_len=1 << 20), tokenizer)


def offered_names(gateway):
    [tools] = re.findall(r"system\n(\[.*?\])<\|im_end\|>", gateway.prompt)
    return [tool["function"]["name"] for tool in json.loads(tools)]


def refusal_of(kind, name):
    try:
        foreign_fields.translate({name: Raw(b'"7"')}, kind.__struct_fields__, kind.refused)
    except DraftmeshError as error:
        return str(error)
    return ""


def test_no_field_of_an_sdk_is_taken_for_a_misspelling():
    names = {name for params in SDK_PARAMS for name in params.__annotations__}
    assert {"speed", "previous_response_id", "logit_bias"} <= names
    assert [(kind, name) for kind in REQUESTS for name in names if "is not a field" in refusal_of(kind, name)] == []
    assert "use `seed`" in refusal_of(MessagesRequest, "seeed")


def test_a_refusal_advises_only_fields_that_its_route_has():
    for kind in REQUESTS:
        for name in {*foreign_fields._UNSUPPORTED, *kind.refused}:
            advised = re.findall(r"`(\w+)", refusal_of(kind, name).partition("; use ")[2])
            assert set(advised[:1]) <= set(kind.__struct_fields__), (kind, name)
    assert refusal_of(ResponsesRequest, "regex").endswith("use `text.format`.")


async def refused_in_history(gateway, path, entries):
    refused = []
    for batch in (entries[start : start + 64] for start in range(0, len(entries), 64)):
        if (await gateway.client.post(path, json=body_of(path, user("Hi"), *batch, ANSWER, user("More")))).ok:
            continue
        for entry in batch:
            response = await gateway.client.post(path, json=body_of(path, user("Hi"), entry, ANSWER, user("More")))
            assert response.status in (200, 400), entry
            refused += [] if response.ok else [(entry, (await response.json())["error"]["message"])]
    return refused


async def test_every_block_of_anthropics_sdk_may_be_in_the_history(gateway):
    entries = examples(anthropic.types.beta.BetaMessageParam, 6) + examples(anthropic.types.MessageParam, 6)
    assert all(f'"{kind}"' in json.dumps(entries) for kind in ("tool_addition", "tool_reference", "web_fetch_result"))
    entries = [entry for entry in entries if entry.get("content") or entry.get("output_config")]
    assert await refused_in_history(gateway, MESSAGES, entries) == []


async def test_every_item_of_openais_sdk_may_be_in_the_history(gateway):
    entries = examples(openai.types.responses.ResponseInputItemParam)
    assert len({entry.get("type") for entry in entries}) > 30
    # Only OpenAI can read or write a compaction, and a reference needs a real id.
    entries = [e for e in entries if e.keys() != {"id"} and e.get("type", "") not in ("item_reference", None)]
    compactions = [entry for entry in entries if entry.get("type", "").startswith("compaction")]
    assert await refused_in_history(gateway, RESPONSES, [entry for entry in entries if entry not in compactions]) == []
    assert len(await refused_in_history(gateway, RESPONSES, compactions)) == len(compactions)


async def test_every_part_of_a_chat_message_may_be_in_the_history(gateway):
    entries = examples(openai.types.chat.ChatCompletionMessageParam)
    # The legacy functions and custom tools are refused as `tools`, so no history of ours can have their calls.
    entries = [e for e in entries if e["role"] != "function" and not e.get("function_call") and "custom" not in str(e)]
    assert "input_audio" in str(entries)
    assert await refused_in_history(gateway, CHAT, entries) == []


async def test_a_reasoning_part_counts_as_the_messages_reasoning(gateway):
    wanted = await gateway.prompt_for(CHAT, user("2 + 3?"), ANSWER | {"reasoning": "A sum."}, user("And?"))
    assert "A sum." in wanted
    for part in (
        {"type": "reasoning", "reasoning": "A sum."},
        {"type": "reasoning", "text": "A sum."},
        {"type": "thinking", "thinking": "A sum.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "A sum."}]},
    ):
        answer = ANSWER | {"content": [part, {"type": "text", "text": "I see."}]}
        assert await gateway.prompt_for(CHAT, user("2 + 3?"), answer, user("And?")) == wanted


async def test_null_fields_and_other_providers_ids_are_ignored(gateway):
    text = {"type": "text", "text": "I see."} | dict.fromkeys(["file", "source", "reasoning", "image_url", "title"])
    for path in DIALECTS:
        wanted = await gateway.prompt_for(path, user("Hi"), ANSWER, user("More"))
        answer = ANSWER | {"id": "x" * 500, "content": [text]}
        assert await gateway.prompt_for(path, user("Hi"), answer, user("More")) == wanted


async def test_the_sdks_accept_every_kind_of_answer_and_event(gateway):
    grammar = {"type": "grammar", "syntax": "regex", "definition": ".*"}
    extras = [
        SEARCH,
        {"type": "custom", "name": "run", "format": grammar},
        {"type": "file_search", "vector_store_ids": []},
    ]
    calls = "\n".join(CALL.format(*each) for each in [("weather", "city"), ("tool_search", "city"), ("run", "input")])
    for path, stream, reason in itertools.product(DIALECTS, (False, True), ("stop", "length")):
        gateway.says(f"Hm.\n</think>\n\nLooking.\n\n{calls}"[: None if reason == "stop" else -30], finish_reason=reason)
        others = extras if path == RESPONSES else [function(path, "tool_search"), function(path, "run")]
        body = body_of(path, user("Hi"), tools=[function(path, "weather"), *others], think=True, stream=stream)
        reply = await gateway.post(path, body)
        assert all(name in json.dumps(reply) for name in ("weather", "tool_search", "run"))
    named = {"type": "function", "name": "weather"}
    space = {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}
    for choice in named, {"type": "allowed_tools", "mode": "auto", "tools": [named]}:
        body = {"input": "Hi", "tools": [function(RESPONSES, "weather"), space], "tool_choice": choice}
        assert (await gateway.post(RESPONSES, body))["tool_choice"]["type"] == choice["type"]
    gateway.worker.script = [gateway.worker.script[0], Failure("No token is left.", 400)]
    events = await gateway.post(RESPONSES, {"input": "Hi", "stream": True})
    assert events[-1]["response"]["error"] == {"code": "invalid_prompt", "message": "No token is left."}


async def test_a_client_searches_for_deferred_tools_in_responses(gateway):
    events, shell = function(RESPONSES, "list_events", defer_loading=True), function(RESPONSES, "shell")
    gateway.says("</think>" + CALL.format("tool_search", "city"))
    [search] = (await gateway.post(RESPONSES, {"input": "Hi", "tools": [events, shell, SEARCH]}))["output"]
    assert (search["type"], search["execution"], search["arguments"]) == (
        "tool_search_call",
        "client",
        {"city": "Oslo"},
    )
    assert offered_names(gateway) == ["shell", "tool_search"]

    found = {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client", "tools": [events]}
    gateway.says("</think>" + CALL.format("list_events", "city"))
    for tools in [events, shell, SEARCH], [shell, SEARCH]:
        [made] = (await gateway.post(RESPONSES, {"input": [user("Hi"), search, found], "tools": tools}))["output"]
        assert (made["name"], offered_names(gateway)) == ("list_events", ["shell", "tool_search", "list_events"])
        assert CALL.format("tool_search", "city") in gateway.prompt
    await gateway.prompt_for(RESPONSES, user("Hi"), tools=[events, {"type": "tool_search"}])
    assert offered_names(gateway) == ["list_events"]


async def test_items_change_the_tools_and_settings_of_responses(gateway):
    tools = [
        {"type": "namespace", "name": "functions", "description": "", "tools": [{"type": "custom", "name": "exec"}]}
    ]
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    assert await gateway.prompt_for(RESPONSES, added, user("Hi")) == await gateway.prompt_for(
        RESPONSES, user("Hi"), tools=tools
    )
    new, old = {"definition": function(RESPONSES, "new")}, {"type": "namespace", "name": "functions"}
    for change, wanted in [
        ({"add": [new]}, ["shell", "functions__exec", "new"]),
        ({"remove": [old]}, ["shell"]),
        ({"replace": [new, {"reference": old}]}, ["new", "functions__exec"]),
    ]:
        update = {"type": "configuration_update", "tools": change, "reasoning": {"effort": "none"}}
        prompt = await gateway.prompt_for(RESPONSES, added, update, user("Hi"), tools=[function(RESPONSES, "shell")])
        assert (offered_names(gateway), prompt.endswith("</think>\n\n")) == (wanted, True)


async def test_blocks_change_the_tools_of_messages(gateway):
    tools = [function(MESSAGES, "search"), *(function(MESSAGES, name, defer_loading=True) for name in "abc")]
    history = [user("Hi")]

    async def after(*messages, **fields):
        history.extend(messages)
        await gateway.prompt_for(MESSAGES, *history, **{"tools": tools, "speed": "fast"} | fields)
        return offered_names(gateway)

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    assert await after() == ["search"]
    assert await after(tool_choice={"type": "tool", "name": "c"}) == ["search", "c"]
    assert await after(tools=[*tools, {"type": "tool_search_tool_bm25", "name": "find"}]) == ["search", "a", "b", "c"]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "b"}]}
    assert await after(use, user([result])) == ["search", "b"]
    assert await after(change("tool_addition", type="tool_reference", name="a")) == ["search", "b", "a"]
    assert await after(change("tool_removal", type="tool_reference", name="search")) == ["b", "a"]
    assert await after(change("tool_addition", type="tool_definition", definition=function(MESSAGES, "d"))) == [
        "b",
        "a",
        "d",
    ]

    await after({"role": "system", "content": "Only for now.", "clear_at": "next_user_message"})
    assert "Only for now." in gateway.prompt
    await after(ANSWER, user("More"))
    assert "Only for now." not in gateway.prompt


async def test_a_request_may_have_1024_tools_of_a_usual_size(gateway):
    about = {"type": "string", "description": "Says which of the repository's files the command is to look at."}
    schema = {"type": "object", "properties": {f"option_{n}": about for n in range(8)}, "required": ["option_0"]}
    gateway.says("</think>" + CALL.format("tool_1023", "option_0"))
    for path in DIALECTS:
        tools = [function(path, f"tool_{n}", schema) for n in range(1025)]
        assert '"name": "tool_1023"' in json.dumps(
            await gateway.post(path, body_of(path, user("Hi"), tools=tools[:1024], think=True))
        )
        assert "1024" in (await gateway.refusal(path, body_of(path, user("Hi"), tools=tools)))["message"]


async def test_a_prompt_can_be_cached_without_an_answer(start_cluster):
    cluster = await start_cluster()
    body = {"max_tokens": 0, "messages": [user("Sort the mail of a small office.")]}
    first, second = [await call(cluster.gateway, "POST", MESSAGES, json=body) for _ in range(2)]
    assert (first["content"], first["stop_reason"], first["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert first["usage"]["cache_read_input_tokens"] == 0 < second["usage"]["cache_read_input_tokens"]
    body = {"input": "Water the plants of a large hall.", "prompt_cache_options": {"prewarm": True}}
    first, second = [await call(cluster.gateway, "POST", RESPONSES, json=body) for _ in range(2)]
    assert (first["output"], first["status"], first["usage"]["output_tokens"]) == ([], "completed", 0)
    assert (
        second["usage"]["input_tokens_details"]["cached_tokens"]
        > first["usage"]["input_tokens_details"]["cached_tokens"]
    )


async def test_a_stream_without_an_answer_is_whole(gateway):
    gateway.worker.script = [Step(tokens=[], sources=[], finish_reason="length")]
    events = await gateway.post(MESSAGES, body_of(MESSAGES, user("Hi"), max_tokens=0, stream=True))
    assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]


async def test_a_system_prompt_may_come_in_blocks(gateway):
    blocks = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("Be brief.", "Be kind.")
    ]
    assert "system\nBe brief.\nBe kind.<" in await gateway.prompt_for(MESSAGES, user("Hi"), system=blocks)
