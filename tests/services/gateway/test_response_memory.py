"""`previous_response_id`, `item_reference` and `truncation` of /v1/responses."""

import itertools
import tracemalloc

import pytest

from draftmesh.services.gateway.api.responses import memory
from tests.harness.dialects import RESPONSES, Gateway, body_of, user
from tests.harness.tool_models import WEATHER, tool_folder
from tests.harness.usage import traced_number

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
TOOLS = {"tools": [{"type": "function"} | WEATHER]}
ONE, TWO = "key-of-the-first-tenant", "key-of-the-second-tenant"


@pytest.fixture(scope="module")
def smollm(smollm, tmp_path_factory):
    return tool_folder(smollm, tmp_path_factory.mktemp("tools"), "thinking")


@pytest.fixture
async def gateway(start, tokenizer):
    return Gateway(*await start(max_model_len=1024), tokenizer)


async def test_a_reference_gives_the_prompt_of_the_whole_conversation(gateway):
    gateway.says(f"Ask.\n</think>\n\nLooking.\n\n{CALL}")
    history, references, previous = [], [], None
    new = user("Weather?")
    for turn in range(4):
        fields = TOOLS | {"instructions": f"Rule {turn}.", "previous_response_id": previous, "stream": turn % 2 == 1}
        reply = await gateway.post(RESPONSES, body_of(RESPONSES, new, **fields))
        response, chained = reply[-1]["response"] if fields["stream"] else reply, gateway.prompt
        assert (response["previous_response_id"], response["store"]) == (previous, True)
        assert (chained.count("Rule"), chained.count("Looking.")) == (1, turn)
        for earlier in history, references:
            assert await gateway.prompt_for(RESPONSES, *earlier, new, **TOOLS, instructions=f"Rule {turn}.") == chained
        history += [new, *response["output"]]
        references += [
            new,
            *({"id": item["id"]} | ({"type": "item_reference"} if turn else {}) for item in response["output"]),
        ]
        previous = response["id"]
        new = {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": f"Rain {turn}"}


async def test_nothing_is_kept_for_another_tenant_or_against_the_clients_will(start, tokenizer, tmp_path):
    (tmp_path / "keys").write_text(f"one {ONE}\ntwo {TWO}")
    gateway = Gateway(*await start(api_keys_file=str(tmp_path / "keys")), tokenizer)
    kept = await gateway.post(RESPONSES, {"input": "A private word"}, ONE)
    unkept = await gateway.post(RESPONSES, {"input": "Hi", "store": False, "previous_response_id": kept["id"]}, ONE)
    assert ("A private word" in gateway.prompt, unkept["store"]) == (True, False)
    for response, key in (kept, TWO), (unkept, ONE):
        error = await gateway.refusal(RESPONSES, {"input": "Hi", "previous_response_id": response["id"]}, key)
        assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")
        error = await gateway.refusal(RESPONSES, {"input": [{"id": response["output"][0]["id"]}]}, key)
        assert "not found" in error["message"]
    await gateway.refusal(RESPONSES, {"input": [{"id": kept["id"]}]}, ONE)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"private word" in path.read_bytes()]


async def test_a_short_request_cannot_refer_to_a_vast_conversation(gateway):
    gateway.says("</think>" + " internationalization" * 500, size=500)
    item = (await gateway.post(RESPONSES, {"input": "Hi"}))["output"][0]
    error = await gateway.refusal(RESPONSES, {"input": [{"id": item["id"]}] * 4096})
    assert "The conversation may have at most" in error["message"]


@pytest.mark.parametrize("item_bytes", [8, 10_000])
def test_the_memory_stays_within_its_bound_and_keeps_what_is_in_use(monkeypatch, item_bytes):
    monkeypatch.setattr(memory, "MAX_BYTES", 1 << 20)

    def held_bytes():
        own = memory.ResponseMemory()
        own.put("in use", [b"a", b"b"])
        for number in range(5000):
            own.put(f"resp_{number:032}", [str(number).encode().ljust(item_bytes)])
            assert own.get("in use") == [b"a", b"b"]
        assert (own.get(f"resp_{0:032}"), len(own.get(f"resp_{4999:032}"))) == (None, 1)
        return tracemalloc.get_traced_memory()[0]

    assert traced_number(held_bytes) < 1.1 * memory.MAX_BYTES


def test_the_turns_of_a_conversation_share_their_items(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 2 << 20)
    own, items = memory.ResponseMemory(), [str(number).encode().ljust(10_000) for number in range(100)]
    for count in range(1, 101):
        own.put(str(count), items[:count])
    assert [own.get(str(count)) for count in (1, 50, 100)] == [items[:1], items[:50], items]


async def test_truncation_drops_the_oldest_turns_only_when_they_do_not_fit(gateway):
    fields = TOOLS | {"instructions": "Be brief.", "truncation": "auto"}
    history, prompts = [user("Old question"), {"role": "assistant", "content": "Old answer"}, user("Watch it.")], []
    assert await gateway.prompt_for(RESPONSES, *history, **fields) == await gateway.prompt_for(
        RESPONSES, *history, **fields | {"truncation": "disabled"}
    )
    for turn in range(40):
        history += [
            {"type": "function_call", "call_id": f"{turn}", "name": "weather", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": f"{turn}",
                "output": f"Day {turn}: " + "it rains all day, " * 4,
            },
        ]
        prompts.append(prompt := await gateway.prompt_for(RESPONSES, *history, **fields))
        assert all(text in prompt for text in ("Be brief.", "Watch it.", f"Day {turn}:"))
        assert prompt.count("<function=weather>") == prompt.count("Day ")
    assert ("Old" in prompt, prompt.count("Day ") > 5) == (False, True)
    assert (
        sum(not after.startswith(before.removesuffix("<think>\n")) for before, after in itertools.pairwise(prompts)) < 8
    )
    for body in body_of(RESPONSES, *history), body_of(RESPONSES, user("word " * 2000), truncation="auto"):
        assert (await gateway.refusal(RESPONSES, body))["code"] == "context_length_exceeded"
