"""`tool_choice: auto` through the gateway, with a scripted model whose tags are special tokens."""

import msgspec
import pytest

from draftmesh.services.gateway.api.state import MODELS
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.processes import until
from tests.harness.scripted import events
from tests.harness.tool_models import CLOCK, offered, tool_folder

CALL = '\n<tool_call>\n{"name": "clock", "arguments": {"zone": "Tromsø"}}\n</tool_call>'


@pytest.fixture(scope="module")
def smollm(smollm, tmp_path_factory):
    return tool_folder(smollm, tmp_path_factory.mktemp("tools"), "special tags")


async def test_text_and_calls_are_the_same_whole_and_streamed(start, tokenizer):
    client, worker = await start()
    worker.info = msgspec.structs.replace(worker.info, max_model_len=512)
    await until(lambda: client.app[MODELS].default.pool.max_model_len() == 512, "the longer context")
    ids = tokenizer.encode(f"Looking.{CALL}{CALL}<|im_end|>").ids
    worker.script = [Step(tokens=[token], sources=[UNDRAFTED]) for token in ids]
    worker.script[-1].finish_reason = "stop"
    body = {"messages": [{"role": "user", "content": "Time?"}], "tools": offered(CLOCK)}

    [whole] = (await (await client.post("/v1/chat/completions", json=body)).json())["choices"]
    calls, function = whole["message"]["tool_calls"], {"name": "clock", "arguments": '{"zone": "Tromsø"}'}
    assert (whole["message"]["content"], whole["finish_reason"]) == ("Looking.", "tool_calls")
    assert [(call["type"], call["function"]) for call in calls] == [("function", function)] * 2
    assert calls[0]["id"] != calls[1]["id"]
    assert worker.requests[0].grammar.optional

    chunks = [
        c["choices"][0] for c in await events(await client.post("/v1/chat/completions", json=body | {"stream": True}))
    ]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    assert "".join(chunk["delta"]["content"] or "" for chunk in chunks) == "Looking."
    pieces = [piece for chunk in chunks for piece in chunk["delta"].get("tool_calls", [])]
    for index in (0, 1):
        first, *later = (piece for piece in pieces if piece["index"] == index)
        assert (first.keys(), first["function"]["name"]) == ({"index", "id", "type", "function"}, "clock")
        assert {(*piece, *piece["function"]) for piece in later} == {("index", "function", "arguments")}
        assert "".join(piece["function"]["arguments"] for piece in [first, *later]) == function["arguments"]
