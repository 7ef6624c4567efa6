"""Structured output and tools: the official client, real processes and the real model."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.harness.mesh import MODEL_NAME
from tests.harness.tool_models import CLOCK, WEATHER, offered

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
REQUEST = {"model": MODEL_NAME, "messages": QUESTION, "temperature": 0, "max_tokens": 40}
TOOLS = offered(WEATHER, CLOCK)
NAMED = {"type": "function", "function": {"name": "weather"}}

# The client warns about every use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Forecast(pydantic.BaseModel):
    state_of_the_sky: Literal["clear", "overcast"]
    chance_of_rain: int = pydantic.Field(ge=0, le=100)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


async def test_a_schema_is_followed_in_fewer_steps(openai_client):
    request = REQUEST | {"response_format": Forecast, "temperature": 1, "seed": 4}
    on = await openai_client.chat.completions.parse(**request)
    off = await openai_client.chat.completions.parse(**request, extra_body={"speculation": False})
    assert isinstance(on.choices[0].message.parsed, Forecast)
    assert on.choices == off.choices
    assert on.metrics["draft_sources"]["grammar"]["accepted"] >= 10
    assert on.metrics["num_steps"] * 2 < off.metrics["num_steps"]


async def test_json_object_on_the_completions_route(openai_client):
    prompt = '{"city": "Oslo"}\n{"city": "Rome"}\n'
    extra = {"response_format": {"type": "json_object"}}
    reply = await openai_client.completions.create(model=MODEL_NAME, prompt=prompt, temperature=0, extra_body=extra)
    assert reply.choices[0].finish_reason == "stop"
    assert list(json.loads(reply.choices[0].text)) == ["city"]


async def test_a_named_function_is_called_and_its_result_read(openai_client):
    [choice] = (await openai_client.chat.completions.create(**REQUEST, tools=TOOLS, tool_choice=NAMED)).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert calls_of(choice) == [("weather", {"city": "Oslo"})]

    async def answer_to(result):
        message = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": result}
        request = REQUEST | {"messages": [*QUESTION, choice.message, message], "max_tokens": 1, "logprobs": True}
        return (await openai_client.chat.completions.create(**request, tools=TOOLS, tool_choice="none")).choices[0]

    rain, snow = await answer_to("Rain"), await answer_to("Snow")
    assert rain.logprobs != snow.logprobs
    assert rain.message.tool_calls is None


async def test_required_calls_stream_as_they_come_whole(openai_client):
    request = REQUEST | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    request |= {"n": 2, "temperature": 1, "seed": 0}
    whole = await openai_client.chat.completions.create(**request, extra_body={"speculation": False})
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    async for chunk in await openai_client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    streamed = sorted(state.get_final_completion().choices, key=lambda choice: choice.index)
    assert list(map(calls_of, streamed)) == list(map(calls_of, whole.choices))
    assert [(c.finish_reason, c.message.content, len(calls_of(c))) for c in streamed] == [("tool_calls", None, 1)] * 2


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": schema_format({"uniqueItems": True}), "stream": True}, "response_format", "uniqueItems"),
        ({"response_format": schema_format({"title": "a" * 300_000})}, "response_format", "limit"),
        ({"response_format": schema_format({"enum": json.loads("[" * 101 + "]" * 101)})}, "response_format", "nests"),
        ({"response_format": schema_format([])}, "response_format", "not a JSON object"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "goes in"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format", "goes in"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos", "end"),
        ({"tool_choice": "required"}, "tool_choice", "no `tools`"),
        ({"tools": offered(CLOCK), "tool_choice": NAMED}, "tool_choice", "weather"),
        ({"tools": offered(WEATHER, WEATHER), "tool_choice": NAMED}, "tools", "2 tools"),
        ({"tools": offered({"name": 'a"b'}), "tool_choice": "required"}, "tools", "name"),
        ({"tools": offered(WEATHER | {"parameters": {"type": "array"}}), "tool_choice": NAMED}, "tools", "object"),
        (
            {"tools": offered(WEATHER | {"parameters": {"if": {}}, "strict": True}), "tool_choice": NAMED},
            "tools",
            "enforced",
        ),
    ],
)
async def test_refusals_name_their_field(openai_client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        await openai_client.chat.completions.create(**REQUEST | fields)
    assert refusal.value.param == param
