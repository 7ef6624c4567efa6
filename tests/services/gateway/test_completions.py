"""Samplers, several choices, logprobs and echo, before workers that follow a script."""

import asyncio
from unittest import mock

import msgspec
import pytest

from draftmesh.cython_ext.draft.source_names import PREDICTED
from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.prompt import worker_requests as jobs
from draftmesh.shared.wire import UNDRAFTED, Failure, Logprobs, ProcessorCall, Sampling, Step
from tests.harness.processes import metric_value, until
from tests.harness.scripted import complete, error_of, events

END = 2


def scored(token):
    return Logprobs(-token / 7, [token], [-token / 7])


def saying(tokens):
    """A script of one token a step, then the end token. A logprob tells which token it belongs to."""

    def script(job):
        output = [*tokens, END][: job.max_tokens]
        steps = [Step(tokens=[t], sources=[UNDRAFTED], logprobs=[scored(t)]) for t in output]
        steps = steps or [Step(tokens=[], sources=[])]
        if job.prompt_logprobs:
            steps[0].prompt_logprobs = list(map(scored, job.prompt_ids[1:]))
        steps[-1].finish_reason = "stop" if END in output else "length"
        return steps

    return script


async def test_samplers_reach_the_worker_from_both_routes(start):
    client, worker = await start()
    numbers = {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "frequency_penalty": 1, "presence_penalty": -1}
    numbers |= {"repetition_penalty": 1.5}
    fields = numbers | {"logit_bias": {"7": -100}, "min_tokens": 3, "stop_token_ids": [9]}
    fields["logits_processors"] = [{"name": "a", "args": {"size": 3}}, {"name": "b", "args": None}]
    assert (await complete(client, **fields)).ok
    assert (await client.post("/v1/chat/completions", json={"messages": {"role": "user", "content": "hi"}} | fields)).ok
    calls = [ProcessorCall("a", {"size": 3}), ProcessorCall("b")]
    expected = (Sampling(**numbers, logit_bias={7: -100}, logits_processors=calls), 3, [9], None)
    assert [(j.sampling, j.min_tokens, j.stop_token_ids, j.logprobs) for j in worker.requests] == [expected] * 2
    assert (await complete(client, top_k=10**30)).ok
    assert worker.requests[-1].sampling.top_k == 0


async def test_what_the_model_cannot_hold_is_refused_before_any_work(start):
    client, worker = await start()
    for name, value in [
        ("logit_bias", {"49152": 1}),
        ("stop_token_ids", [49152]),
        ("min_tokens", 17),
        ("prompt", [[1], [49152]]),
        ("prompt", [[1], [1] * 49]),
        ("prompt", ["a", "\x04"]),
    ]:
        status, error = await error_of(await complete(client, echo=True, logprobs=0, **{name: value}))
        assert (status, error["param"]) == (400, name)
    assert not worker.requests


async def test_prompts_spread_over_workers_and_their_samples_stay_together(start, tokenizer):
    client, *workers = await start(workers=2)
    digits = [tokenizer.token_to_id(digit) for digit in "012"]
    for worker in workers:
        worker.script = lambda job: [
            Step(tokens=job.prompt_ids[:1], sources=[UNDRAFTED], cached_tokens=1 + job.sample_index),
            Step(tokens=[digits[job.sample_index]], sources=[UNDRAFTED], finish_reason="length"),
        ]
    fields = {"prompt": ["a b", "c d e"], "n": 3, "best_of": 3, "seed": 4}
    body = await (await complete(client, **fields)).json()
    texts = ["a0", "a1", "a2", "c0", "c1", "c2"]
    assert [(choice["index"], choice["text"]) for choice in body["choices"]] == list(enumerate(texts))
    usage = body["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 12)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 2}
    assert (body["metrics"]["speculative_decoding"], body["metrics"]["num_steps"]) == (None, 12)
    seen = [sorted((len(job.prompt_ids), job.sample_index, job.seed) for job in w.requests) for w in workers]
    assert sorted(seen) == [[(length, sample, 4) for sample in range(3)] for length in (2, 3)]
    assert metric_value(await (await client.get("/metrics")).text(), "draftmesh_prompt_tokens_total") == 5

    *chunks, last = await events(await complete(client, **fields, stream=True, stream_options={"include_usage": True}))
    assert last["usage"] == usage
    for index, text in enumerate(texts):
        own = [(c["text"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert own == [(text[0], None), (text[1], "length")]


async def test_running_usage_counts_the_prediction_over_all_choices(start):
    client, worker = await start()
    step = Step(tokens=[500, 501], sources=[PREDICTED, UNDRAFTED], drafted=[PREDICTED] * 3)
    worker.script = [step, msgspec.structs.replace(step, finish_reason="length")]
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await events(await complete(client, n=2, stream=True, stream_options=options))
    assert [chunk["usage"]["completion_tokens_details"] for chunk in chunks] == [
        {"accepted_prediction_tokens": steps, "rejected_prediction_tokens": 2 * steps, "reasoning_tokens": 0}
        for steps in (1, 2, 3, 4, 4)
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_choices_end_together(start, script, stream):
    client, worker = await start()
    worker.hang_up.clear()

    worker.script, worker.refusal, worker.refuse_after = script[:1], DraftmeshError("Full.", status=429), 3
    assert (await complete(client, n=4, stream=stream)).status == 429
    await until(lambda: not worker.open, "a refusal to end the others")

    worker.script, worker.refusal = lambda job: [Failure("It broke.")] if job.sample_index == 3 else script[:1], None
    assert "It broke." in await (await complete(client, n=4, stream=stream)).text()
    await until(lambda: not worker.open, "a failure to end the others")

    worker.script = script[:1]
    _, writer = await asyncio.open_connection(client.host, client.port)
    body = msgspec.json.encode({"prompt": ["a", "b"], "n": 2, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}"
    writer.write(head.encode() + b"\r\n\r\n" + body)
    await until(lambda: worker.open == 4, "all choices to run")
    writer.close()
    await until(lambda: not worker.open, "a disconnect to end them all")


async def test_echo_with_logprobs_streamed_or_not(start, tokenizer):
    client, worker = await start()
    prompt, output = tokenizer.encode("one two").ids, tokenizer.encode(" three four").ids
    worker.script = saying(output)
    values = [scored(token).own for token in [prompt[1], *output, END]]
    tokens = ["one", " two", " three", " four", "<|im_end|>"]
    expected = {
        "tokens": tokens,
        "token_logprobs": [None, *values],
        "top_logprobs": [None, *({token: value} for token, value in zip(tokens[1:], values, strict=True))],
        "text_offset": [0, 3, 7, 13, 18],
    }
    fields = {"echo": True, "logprobs": 1, "n": 2}
    body = await (await complete(client, prompt=[prompt], **fields)).json()
    assert [(choice["text"], choice["logprobs"]) for choice in body["choices"]] == [
        ("one two three four", expected)
    ] * 2
    assert [job.prompt_logprobs for job in worker.requests] == [True, False]

    chunks = await events(await complete(client, prompt="one two", stream=True, stop=" four!", **fields))
    for index in range(2):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(choice["text"] for choice in own) == "one two three four"
        assert {name: [x for choice in own for x in choice["logprobs"][name]] for name in expected} == expected

    body = await (await complete(client, prompt="one two", max_tokens=0, **fields)).json()
    assert body["choices"][1]["logprobs"] == {name: column[:2] for name, column in expected.items()}
    assert (body["choices"][1]["text"], body["usage"]["completion_tokens"]) == ("one two", 0)


async def test_chat_logprobs_hold_true_bytes_and_end_with_the_stop(start, tokenizer):
    client, worker = await start()
    worker.script = saying(tokenizer.encode("a🧬 b c").ids)
    fields = {"messages": {"role": "user", "content": "hi"}, "logprobs": True, "top_logprobs": 1, "stop": "b"}
    body = await (await client.post("/v1/chat/completions", json=fields)).json()
    [choice] = body["choices"]
    content = choice["logprobs"]["content"]
    assert (choice["message"]["content"], worker.requests[0].logprobs) == ("a🧬 ", 1)
    assert bytes(byte for entry in content for byte in entry["bytes"]) == "a🧬 b".encode()
    assert len(content) == body["usage"]["completion_tokens"] > 3
    chunks = await events(await client.post("/v1/chat/completions", json=fields | {"stream": True}))
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == content


async def test_echoed_logprobs_are_limited(start):
    client, _ = await start()
    body = {"prompt": [[5] * 60] * 2, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
    with mock.patch.object(jobs, "MAX_ECHOED_LOGPROBS", 2 * 60 * 128 * 21 - 1):
        status, error = await error_of(await client.post("/v1/completions", json=body))
    assert (status, error["param"]) == (400, "echo")
    assert "322560" in error["message"]
