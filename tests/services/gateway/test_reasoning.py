"""Turning reasoning on and off, and stop strings in an answer that has reasoning."""

import itertools

import pytest

from tests.harness.dialects import CHAT, DIALECTS, MESSAGES, Gateway, body_of, user
from tests.harness.tool_models import WEATHER, offered, tool_folder

QUESTION = user("Capital of France?")
OFF = [
    {"enable_thinking": False},
    {"think": False},
    {"think": "none"},
    {"reasoning": {"enabled": False}},
    {"thinking": {"type": "between_tools"}},
    {"thinking": {"type": "disabled"}, "enable_thinking": False, "reasoning": {"effort": "high"}},
]
ON = [
    {"enable_thinking": True},
    {"think": True},
    {"think": "high"},
    {"reasoning": {"enabled": True}},
    {"reasoning": {"max_tokens": 2000}},
    {"thinking": {"type": "adaptive"}},
]


@pytest.fixture(scope="module")
def smollm(smollm, tmp_path_factory):
    return tool_folder(smollm, tmp_path_factory.mktemp("tools"), "thinking")


@pytest.fixture
async def gateway(start, tokenizer):
    return Gateway(*await start(max_model_len=1024), tokenizer)


async def test_every_switch_works_in_every_dialect(gateway):
    for is_on, switches in (False, OFF), (True, ON):
        wanted = await gateway.prompt_for(CHAT, QUESTION, chat_template_kwargs={"enable_thinking": is_on})
        assert wanted.endswith("<think>\n") == is_on
        for path, fields in itertools.product(DIALECTS, switches):
            assert await gateway.prompt_for(path, QUESTION, **fields) == wanted, (path, fields)
            tokenized = await gateway.post("/tokenize", {"messages": [QUESTION]} | fields)
            assert tokenized["tokens"] == gateway.worker.requests[-1].prompt_ids
    assert (await gateway.refusal("/v1/completions", {"prompt": "a", "think": True}))["param"] == "think"


async def test_a_stop_string_cuts_only_the_answer(gateway):
    thought = "Question: which city?\n\nI think so."
    cases = [
        ("Question:", "Paris.\nQuestion: and Spain?", "Paris.\n"),
        ("\n", "Paris.\nMore", "Paris."),
        ("\n\n", "Paris.\nMore\n\nAnd more", "Paris.\nMore"),
        ("think", "Paris, I think.", "Paris, I "),
        ("aris", "Paris.", "P"),
        ("Paris.", "Paris. Yes", ""),
        ("Question:", "Paris. Quest", "Paris. Quest"),
    ]
    for (stop, answer, wanted), size in itertools.product(cases, (1, 4, 99)):
        gateway.says(f"{thought}\n</think>\n\n{answer}", size=size)
        message = (await gateway.post(CHAT, body_of(CHAT, QUESTION, stop=[stop])))["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == (thought, wanted)
        chunks = await gateway.post(CHAT, body_of(CHAT, QUESTION, stop=[stop], stream=True))
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == wanted
        reply = await gateway.post(MESSAGES, body_of(MESSAGES, QUESTION, stop_sequences=[stop], think=True))
        assert [block.get("thinking") or block["text"] for block in reply["content"]] == [thought, wanted][
            : 1 + bool(wanted)
        ]
        assert reply["stop_sequence"] == (stop if wanted != answer else None)


async def test_text_that_may_start_a_stop_string_stays_before_a_call(gateway):
    call = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    gateway.says(f"Wait!\n</think>\n\nWait{call}")
    [choice] = (await gateway.post(CHAT, body_of(CHAT, QUESTION, stop="Wait!", tools=offered(WEATHER))))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Wait", "tool_calls")
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'
