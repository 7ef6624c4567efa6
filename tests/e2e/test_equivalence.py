"""Under any mix of request fields, the answer is the same with drafts or without, streamed or not, alone or batched."""

import asyncio
import json
import random
from collections import Counter

import aiohttp
import pytest_asyncio
from tokenizers.pre_tokenizers import ByteLevel

from tests.harness.processes import Service, until, until_healthy

CASES = 80
TOKENS = range(3, 259)
WHITE_SPACE = [3 + sorted(ByteLevel.alphabet()).index(piece) for piece in "ĉĊčĠ"]  # Tab, LF, CR and space.
SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"enum": ["guilty", "innocent"]}, "reason": {"type": "string", "maxLength": 4}},
    "required": ["verdict", "reason"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("judge", "appeal")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(tiny_chat_model, tmp_path_factory):
    """The KV cache is so small that batches are preempted."""
    folder = tmp_path_factory.mktemp("equivalence")
    flags = ["--model", tiny_chat_model, "--data-dir", folder]
    engine = ["--fixed-draft", "--draft-tokens", 6, "--threads", 1, "--kv-cache-gb", 0.0008, "--max-batch-tokens", 96]
    with Service(folder, "worker", *flags, *engine) as worker, Service(folder, "gateway", *flags) as gateway:
        await until_healthy(worker, gateway)
        yield gateway


def some_of(rng, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.35}


def random_request(rng):
    body = {"seed": rng.getrandbits(63), "max_tokens": rng.randint(8, 64)} | some_of(
        rng,
        temperature=[0, 0.3, 4],
        top_n_sigma=[0.5, 2],
        top_k=[-1, 1, 20],
        top_p=[0.2, 0.9],
        min_p=[0.05, 0.5],
        frequency_penalty=[-0.5, 1.5],
        presence_penalty=[-1, 2],
        repetition_penalty=[0.7, 1.6],
        n=[2, 3],
    )
    chat, text = rng.random() < 0.5, "".join(rng.choices("ab ñ€", k=rng.randint(1, 40)))
    if chat:
        body["messages"] = [{"role": "user", "content": text}]
        body |= rng.choice([{}, {"logprobs": True}, {"logprobs": True, "top_logprobs": 3}])
    else:
        body["prompt"] = rng.choice([text, [text, "b"], rng.choices(TOKENS, k=35), [rng.choices(TOKENS, k=20)] * 2])
        body |= some_of(rng, logprobs=[0, 2], echo=[True])
    if rng.random() < 0.7:
        return body | some_of(
            rng,
            logit_bias=[{str(rng.choice(TOKENS)): -100, str(rng.choice(TOKENS)): 3, "2": 3}],
            logits_processors=[[{"name": "no_repeat_ngram", "args": {"size": 2}}]],
            stop=[rng.sample("abcdefghijkl", 6)],
            stop_token_ids=[rng.sample(TOKENS, 6)],
            min_tokens=[3, 8],
            ignore_eos=[True],
        )
    constraints = [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "ruling", "schema": SCHEMA}}},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "appeal"}}},
    ]
    # A call may have any white space, and the random model would fill its tokens with that.
    no_white_space = dict.fromkeys(map(str, WHITE_SPACE), -100)
    constraint = rng.choice(constraints if chat else constraints[:2])
    return body | {"max_tokens": 128} | constraint | ({"logit_bias": no_white_space} if "tools" in constraint else {})


def joined(whole, piece):
    """Adds a streamed piece to what came before, as a client does."""
    if whole is None or piece is None:
        return piece if whole is None else whole
    if isinstance(piece, dict):
        return {key: joined(whole.get(key), piece.get(key)) for key in whole | piece}
    return whole + piece


def essence(choice):
    """What must not change in a choice or a piece of one."""
    message = choice.get("message") or choice.get("delta") or {}
    calls = {call.get("index", i): call["function"] for i, call in enumerate(message.get("tool_calls") or [])}
    text = choice.get("text") or message.get("content") or ""
    return {"text": text, "calls": calls, "logprobs": choice.get("logprobs"), "finish_reason": choice["finish_reason"]}


async def answer(client, body, **mode):
    """The choices and the token counts."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    if mode.get("stream"):
        mode["stream_options"] = {"include_usage": True}
    async with client.post(route, json=body | mode) as response:
        data = await response.read()
        assert response.ok, (body, data)
    chunks = map(json.loads, [event[6:] for event in data.split(b"\n\n")[:-2]] if mode.get("stream") else [data])
    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            choices[choice["index"]] = joined(choices.get(choice["index"]), essence(choice))
    return choices, [chunk["usage"][name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")]


async def test_no_mix_of_fields_lets_drafts_streaming_or_batching_show(gateway):
    rng = random.Random(0)
    bodies = [random_request(rng) for _ in range(CASES)]
    reasons, cases_with_accepted_drafts, expected = Counter(), 0, []

    def accepted():
        return gateway.metric("draftmesh_spec_decode_num_accepted_tokens_total")

    async with aiohttp.ClientSession(gateway.url) as client:
        for body in bodies:
            expected.append(plain := await answer(client, body, speculation=False))
            reasons.update(choice["finish_reason"] for choice in plain[0].values())
            before = await accepted()
            # The second time, history holds the very answer, so drafts run right up to whatever ends it.
            assert await answer(client, body) == plain, body
            assert await answer(client, body, stream=True) == plain, body
            cases_with_accepted_drafts += await accepted() > before
        for first in (False, True):
            modes = [{"stream": (i % 2 == 0) == first, "speculation": i % 5 > 0} for i in range(CASES)]
            batched = await asyncio.gather(*(answer(client, b, **m) for b, m in zip(bodies, modes, strict=True)))
            assert batched == expected

    async def preemptions():
        return await gateway.metric("draftmesh_num_preemptions_total")

    await until(preemptions, "the gateway to learn of a preemption", 5)
    assert cases_with_accepted_drafts > 0.8 * CASES
    assert min(reasons[reason] for reason in ("stop", "length", "tool_calls")) >= 3
