"""A thinking model's turn with a tool call, through each dialect's own SDK."""

import itertools
import json

import anthropic
import openai
import pydantic
import pytest

from draftmesh.services.gateway.api import sse
from draftmesh.shared.wire import Failure
from tests.harness.processes import until
from tests.harness.scripted import MODEL, error_of
from tests.harness.tool_models import CLOCK, WEATHER, offered, steps_of, tool_folder

CALL = "<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
ANSWER = "Ask the tool.\n</think>\n\nLooking.\n\n" + CALL.format("weather", "city", "Oslo")
QUESTION = {"role": "user", "content": "Weather?"}
FUNCTION = {"type": "function"} | WEATHER
TOOL = {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def smollm(smollm, tmp_path_factory):
    return tool_folder(smollm, tmp_path_factory.mktemp("tools"), "thinking")


class Served:
    def __init__(self, client, worker, tokenizer):
        self.client, self.worker, self.tokenizer = client, worker, tokenizer
        options = {"api_key": "key-of-sixteen-chars", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.AsyncOpenAI(
            base_url=str(client.make_url("/v1")), **options | {"_strict_response_validation": False}
        )
        self.anthropic = anthropic.AsyncAnthropic(base_url=str(client.make_url("/")), **options)
        self.says(ANSWER)

    def says(self, text, **options):
        self.worker.script = steps_of(self.tokenizer, text, **options)

    def prompt(self, index=-1):
        return self.tokenizer.decode(self.worker.requests[index].prompt_ids, skip_special_tokens=False)

    def assert_turn_was_rendered_as_it_was_made(self):
        first, second = (request.prompt_ids for request in self.worker.requests[-2:])
        made = first + self.tokenizer.encode(ANSWER).ids
        assert second[: len(made)] == made

    async def chat(self, messages, **fields):
        return await self.openai.chat.completions.create(
            model=MODEL, messages=messages, tools=offered(WEATHER), **fields
        )

    async def respond(self, input, **fields):
        return await self.openai.responses.create(**{"model": MODEL, "input": input, "tools": [FUNCTION]} | fields)

    def message_fields(self, messages, **fields):
        return {"model": MODEL, "messages": messages, "tools": [TOOL], "max_tokens": 99, "thinking": THINKING} | fields


@pytest.fixture
async def served(start, tokenizer):
    served = Served(*await start(max_model_len=16384), tokenizer)
    async with served.openai, served.anthropic:
        yield served


async def test_chat_returns_reasoning_and_takes_it_back(served):
    reply = await served.chat([QUESTION])
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (
        "Ask the tool.",
        "Ask the tool.",
        "Looking.",
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(
        served.tokenizer.encode("Ask the tool.\n</think>")
    )
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    stream = await served.chat([QUESTION, message, result], stream=True)
    assert (
        "".join([getattr(chunk.choices[0].delta, "reasoning_content", "") async for chunk in stream]) == "Ask the tool."
    )
    served.assert_turn_was_rendered_as_it_was_made()


async def test_responses_returns_items_and_takes_them_back(served):
    whole = await served.respond([QUESTION])
    thought, _, call = whole.output
    assert (thought.content[0].text, whole.output_text, call.name, call.arguments) == (
        "Ask the tool.",
        "Looking.",
        "weather",
        '{"city": "Oslo"}',
    )
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens > 0) == ("completed", True)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    async with served.openai.responses.stream(
        model=MODEL, input=[QUESTION, *whole.output, result], tools=[FUNCTION]
    ) as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()
    served.assert_turn_was_rendered_as_it_was_made()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    pieces = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(pieces) > 1
    assert ("".join(pieces), final.output_text) == (call.arguments, "Looking.")


async def test_responses_parses_a_format_after_the_reasoning(served):
    class Sky(pydantic.BaseModel):
        clear: bool

    served.says('Hm.\n</think>\n\n{"clear": true}')
    assert (await served.openai.responses.parse(model=MODEL, input="Sky?", text_format=Sky)).output_parsed == Sky(
        clear=True
    )
    assert '"clear"' in served.worker.requests[0].grammar.source


async def test_custom_tools_and_namespaces_are_functions_to_the_model(served):
    patch = '*** "é"\n  + a\\b 🙂\n'
    served.says("</think>" + CALL.format("files__patch", "input", patch), size=1)
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]},
    ]
    events = [event async for event in await served.respond("Edit.", tools=tools, stream=True)]
    [call] = events[-1].response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", patch)
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == patch
    await served.respond(
        [QUESTION, call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}], tools=tools
    )
    assert CALL.format("files__patch", "input", patch) in served.prompt()
    assert "web_search" not in served.prompt()


async def test_messages_returns_blocks_and_takes_them_back(served):
    whole = await served.anthropic.messages.create(**served.message_fields([QUESTION]))
    thought, text, call = whole.content
    assert (thought.thinking, text.text, call.input, whole.stop_reason) == (
        "Ask the tool.",
        "Looking.",
        {"city": "Oslo"},
        "tool_use",
    )
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}]}
    fields = served.message_fields([QUESTION, {"role": "assistant", "content": whole.content}, result])
    async with served.anthropic.messages.stream(**fields) as stream:
        final = await stream.get_final_message()
    served.assert_turn_was_rendered_as_it_was_made()
    assert (final.content[0], final.content[2].input, final.usage.output_tokens) == (
        thought,
        call.input,
        whole.usage.output_tokens,
    )
    del fields["max_tokens"]
    assert (await served.anthropic.messages.count_tokens(**fields)).input_tokens == len(
        served.worker.requests[-1].prompt_ids
    )


async def test_an_answer_that_is_cut_says_so(served):
    served.says(ANSWER[:-45], finish_reason="length")
    assert (await served.anthropic.messages.create(**served.message_fields([QUESTION]))).stop_reason == "max_tokens"
    response = await served.respond("Weather?")
    assert (response.status, response.output[-1].status, response.output[0].status) == (
        "incomplete",
        "incomplete",
        "completed",
    )
    served.says("one two three")
    fields = served.message_fields([QUESTION], stop_sequences=["two"], thinking=anthropic.omit)
    message = await served.anthropic.messages.create(**fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "two")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"messages": [QUESTION], "reasoning_effort": "none"}),
        ("chat/completions", {"messages": [QUESTION], "thinking": {"type": "disabled"}}),
        ("responses", {"input": "Hi", "reasoning": {"effort": "none"}}),
        (
            "responses",
            {"input": "Hi", "reasoning": {"effort": "high"}, "chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("messages", {"messages": [QUESTION], "max_tokens": 9}),
    ],
)
async def test_each_dialect_sets_the_templates_switch(served, path, fields):
    assert (await served.client.post(f"/v1/{path}", json=fields)).status == 200
    assert served.prompt().endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": []}, "input"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [FUNCTION], "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input"),
    ],
)
async def test_responses_refuses_by_name_what_it_cannot_do(served, fields, param):
    status, error = await error_of(await served.client.post("/v1/responses", json={"input": "Hi"} | fields))
    assert (status, error["param"]) == (400, param)


async def test_messages_has_its_own_errors_and_takes_its_own_key(start, tokenizer):
    served = Served(*await start(admin_key="key-of-sixteen-chars"), tokenizer)
    fields = served.message_fields([QUESTION], tools=[])
    async with served.anthropic as client:
        assert (await client.messages.create(**fields)).content
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            await client.with_options(api_key="wrong").messages.create(**fields)
        assert refusal.value.body == {
            "type": "error",
            "error": {"type": "authentication_error", "message": "The API key is not valid."},
        }
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await client.messages.create(**fields | {"system": "word " * 99})
        with pytest.raises(anthropic.BadRequestError, match="cannot be given an image"):
            await client.messages.create(**fields | {"messages": [{"role": "user", "content": [{"type": "image"}]}]})


@pytest.mark.parametrize(
    ("path", "fields", "ping", "last"),
    [
        ("responses", {"input": "Hi"}, "response.in_progress", "response.failed"),
        ("messages", {"messages": [QUESTION], "max_tokens": 9}, "ping", "error"),
    ],
)
async def test_keep_alives_and_failures_are_events_of_the_dialect(served, monkeypatch, path, fields, ping, last):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    served.worker.proceed.clear()
    served.worker.script = [served.worker.script[0], Failure("No token is left.", 400)]
    names = []
    async for line in (await served.client.post(f"/v1/{path}", json=fields | {"stream": True})).content:
        names += [line[7:-1].decode()] if line.startswith(b"event: ") else []
        if names.count(ping) == 3:
            served.worker.proceed.set()
    assert names[-1] == last


async def test_allowed_tools_keeps_the_prompt_and_narrows_the_calls(served):
    fields = {"model": MODEL, "messages": [QUESTION], "tools": offered(WEATHER, CLOCK)}
    await served.openai.chat.completions.create(**fields)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": offered({"name": "clock"})}}
    reply = await served.openai.chat.completions.create(**fields, tool_choice=allowed)
    assert served.prompt(0) == served.prompt(1)
    assert "weather" not in served.worker.requests[1].grammar.source
    assert reply.choices[0].message.tool_calls is None


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
async def test_ten_turns_keep_their_prefix(served, dialect):
    """Each turn has another billing header, and a system message in mid-conversation."""
    history = [QUESTION]
    for turn in range(10):
        system = f"x-anthropic-billing-header: cch={turn};\n" + "Follow the rules. " * 200
        if dialect == "chat":
            message = (await served.chat([{"role": "system", "content": system}, *history])).choices[0].message
            history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}]
        elif dialect == "responses":
            output = (await served.respond(history, instructions=system)).output
            history += [*output, {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Rain"}]
        else:
            blocks = (await served.anthropic.messages.create(**served.message_fields(history, system=system))).content
            result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "Rain"}
            history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        history.append({"role": "system", "content": f"Reminder {turn}."})
    for before, after in itertools.pairwise(request.prompt_ids for request in served.worker.requests):
        assert after[: len(before)] == before
    assert "Rain\n\nReminder 8." in served.prompt()


async def test_a_file_is_offered_to_the_drafter_without_its_line_numbers(served):
    lines = ["def f():", '    return "a"', "", "x = f()"]
    read = {
        "role": "tool",
        "tool_call_id": "1",
        "content": "\n".join(f"{n:6}\t{line}" for n, line in enumerate(lines, 1)),
    }
    await served.chat([QUESTION, read])
    assert served.tokenizer.decode(served.worker.requests[0].quoted_ids) == "\n".join(lines)


async def test_a_suffix_and_infill_put_the_gap_between_its_tokens(served):
    served.says("a + b\n    return c\nprint(1)")
    reply = await served.openai.completions.create(model=MODEL, prompt="c = <|im_end|>", suffix="\nend", max_tokens=50)
    assert reply.choices[0].text == "a + b\n    return c\nprint(1)"
    assert served.prompt() == "<|fim_prefix|>c = <|im_end|><|fim_suffix|>\nend<|fim_middle|>"
    assert served.tokenizer.token_to_id("<|im_end|>") not in served.worker.requests[0].prompt_ids

    body = {"input_prefix": "def f():\n", "prompt": "    c = ", "input_suffix": "", "n_indent": 4, "cache_prompt": True}
    body |= {
        "input_extra": [{"filename": "a.py", "text": "a = 1"}],
        "samplers": ["top_k", "top_p", "infill"],
        "top_k": 40,
    }
    whole = await (await served.client.post("/infill", json=body)).json()
    assert (whole["content"], whole["stop"]) == ("a + b\n    return c\n", True)
    assert served.prompt() == "a = 1\n\n<|fim_prefix|>def f():\n    c = <|fim_suffix|><|fim_middle|>"
    stream = await (await served.client.post("/infill", json=body | {"stream": True})).text()
    assert "".join(json.loads(line[6:])["content"] for line in stream.split("\n\n")[:-1]) == whole["content"]
    await until(lambda: not served.worker.open, "the work to end")
