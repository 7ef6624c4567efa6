"""The official client against real processes and the real model."""

import asyncio
import json

import aiohttp
import openai
import pytest

from tests.harness.mesh import MAX_MODEL_LEN, MODEL_NAME
from tests.harness.processes import run_command, until

PASSAGE = "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote the weather in his log."
REPEAT = [{"role": "user", "content": f"Repeat this sentence exactly: {PASSAGE}"}]

# The client warns about every use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def chat(client, *, speculation=True, top_n_sigma=0, **fields):
    fields = {"model": MODEL_NAME, "messages": REPEAT, "temperature": 0, "max_tokens": 32} | fields
    return client.chat.completions.create(**fields, extra_body={"speculation": speculation, "top_n_sigma": top_n_sigma})


def outcome(reply):
    return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.completion_tokens


def drafts(reply):
    return reply.metrics["speculative_decoding"]


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.7, "seed": 1}, {"temperature": 3, "seed": 0, "top_n_sigma": 1}]
)
async def test_speculation_changes_nothing_but_the_steps(openai_client, sampling):
    off = await chat(openai_client, speculation=False, **sampling)
    first, second = await chat(openai_client, **sampling), await chat(openai_client, **sampling)
    assert outcome(off) == outcome(first) == outcome(second)
    assert drafts(off)["num_draft_tokens"] == 0
    assert drafts(second)["num_accepted_draft_tokens"] > 0
    assert second.metrics["num_steps"] < off.metrics["num_steps"] == off.usage.completion_tokens


async def test_a_prediction_is_drafted_from_across_an_edit(openai_client):
    request = {"model": MODEL_NAME, "prompt": "Once upon a time", "temperature": 0, "max_tokens": 48}
    plain = await openai_client.completions.create(**request, extra_body={"speculation": False})
    words = plain.choices[0].text.split(" ")
    edited = " ".join([*words[:10], "quite", "unforeseen", *words[10:25], *words[28:]])
    extra = {"prediction": {"type": "content", "content": edited}, "cache_salt": "prediction", "corpora": []}
    reply = await openai_client.completions.create(**request, extra_body=extra)
    assert reply.choices[0].text == plain.choices[0].text
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0
    counts = reply.usage.completion_tokens_details
    assert counts.accepted_prediction_tokens >= 30
    assert counts.rejected_prediction_tokens > 0
    sources = reply.metrics["draft_sources"].values()
    assert sum(source["accepted"] for source in sources) == drafts(reply)["num_accepted_draft_tokens"]
    assert sum(source["accepted"] + source["rejected"] for source in sources) == drafts(reply)["num_draft_tokens"]


async def test_batched_answers_equal_lone_ones_and_seeds_differ(openai_client):
    story = {"messages": [{"role": "user", "content": "Tell a story."}], "temperature": 1, "max_tokens": 12}
    alone = [outcome(await chat(openai_client, seed=seed, **story)) for seed in range(3)]
    together = await asyncio.gather(*(chat(openai_client, seed=seed, **story) for seed in range(3)))
    assert list(map(outcome, together)) == alone
    assert len(set(alone)) == 3


async def test_streamed_equals_unstreamed(openai_client):
    whole = await chat(openai_client)
    *chunks, last = [c async for c in await chat(openai_client, stream=True, stream_options={"include_usage": True})]
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert (text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == outcome(whole)


@pytest.mark.parametrize("speculation", [False, True])
async def test_a_stop_inside_a_token(openai_client, speculation):
    request = {"model": MODEL_NAME, "prompt": f"{PASSAGE} {PASSAGE} The lighthouse", "temperature": 0, "stop": "ry eve"}
    request["extra_body"] = {"speculation": speculation}
    reply = await openai_client.completions.create(**request)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" keeper climbed the stairs eve", "stop")
    assert reply.usage.completion_tokens == 6
    pieces = [chunk.choices[0].text async for chunk in await openai_client.completions.create(**request, stream=True)]
    assert "".join(pieces) == reply.choices[0].text


async def test_the_end_token_stops_unless_ignored(openai_client):
    request = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 40}
    text, reason, tokens = outcome(await openai_client.chat.completions.create(**request))
    assert (reason, "<|im_end|>" in text) == ("stop", False)
    request["max_tokens"] = tokens + 3
    longer = await openai_client.chat.completions.create(**request, extra_body={"ignore_eos": True})
    assert outcome(longer)[1:] == ("length", tokens + 3)


async def test_the_prefix_cache_is_scoped_and_flushed(mesh, openai_client):
    async def cached_tokens(salt):
        reply = await openai_client.completions.create(
            model=MODEL_NAME, prompt=PASSAGE * 2, max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [await cached_tokens(salt) > 0 for salt in "aab"] == [False, True, False]
    async with aiohttp.request("POST", f"{mesh.gateway.url}/flush_cache", raise_for_status=True):
        assert await cached_tokens("a") == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_frees_the_worker(mesh, stream):
    async def running(count):
        return await mesh.gateway.metric("draftmesh_num_requests_running") == count

    async def ask():
        body = {"prompt": "Once", "max_tokens": MAX_MODEL_LEN - 1, "ignore_eos": True, "speculation": False}
        async with aiohttp.request(
            "POST", f"{mesh.gateway.url}/v1/completions", json=body | {"stream": stream}
        ) as reply:
            await reply.read()

    await until(lambda: running(0), "earlier requests to end")
    request = asyncio.create_task(ask())
    await until(lambda: running(1), "the request to run")
    request.cancel()
    await until(lambda: running(0), "the worker to drop the request", timeout_s=5)
    assert await mesh.gateway.metric("draftmesh_kv_cache_usage_perc") == 0
    assert "Traceback" not in mesh.gateway.log() + mesh.worker.log()


async def test_a_corpus_is_swapped_while_serving(mesh, openai_client):
    question = {"messages": [{"role": "user", "content": "Describe a volcano."}], "max_tokens": 24}

    async def put(*documents):
        async with aiohttp.request(
            "PUT", f"{mesh.gateway.url}/v1/corpora/swap", json={"documents": documents}
        ) as reply:
            return reply.status

    async def accepted_from_corpus():
        series = {"name": "draftmesh_draft_source_tokens_total", "source": "corpus", "outcome": "accepted"}
        async with aiohttp.request("POST", f"{mesh.gateway.url}/flush_cache", raise_for_status=True):
            before = await mesh.gateway.metric(**series)
        assert outcome(await chat(openai_client, **question)) == expected
        return await mesh.gateway.metric(**series) - before

    async def keep_asking():
        while not swap.done():
            assert outcome(await chat(openai_client, **question)) == expected

    expected = outcome(await chat(openai_client, speculation=False, **question))
    assert await put("0 1 2 3 4 5 6 7 8 9") == 200
    assert await accepted_from_corpus() == 0
    swap = asyncio.create_task(put(expected[0]))
    await keep_asking()
    assert await swap == 200
    assert await accepted_from_corpus() >= 12
    assert await put() == 400  # A failed upload leaves the corpus in place.
    assert await accepted_from_corpus() >= 12


async def test_the_client_gets_typed_errors(openai_client):
    assert [model.id async for model in openai_client.models.list()] == [MODEL_NAME]
    with pytest.raises(openai.NotFoundError, match=MODEL_NAME):
        await chat(openai_client, model="other")
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {MAX_MODEL_LEN}"):
        await openai_client.completions.create(model=MODEL_NAME, prompt="a", max_tokens=MAX_MODEL_LEN)


async def test_every_service_has_probes(mesh):
    for service in (mesh.gateway, mesh.ingest, mesh.worker):
        assert await service.healthy()
        assert await service.metric("process_resident_memory_bytes") > 0


async def test_bench_compares_speculation_on_and_off(mesh, tmp_path):
    requests = tmp_path / "requests.jsonl"
    prompts = [f"{PASSAGE} {PASSAGE} The", "skipped", "a b c a b c a b", "skipped", "over the limit"]
    requests.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    options = ["--route", "completions", "--every", 2, "--limit", 2, "--max-tokens", 12, "--json"]
    result = await run_command("bench", requests, "--url", mesh.gateway.url, *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    off, on = report["runs"]["off"], report["runs"]["on"]
    assert report["equal_outputs"] == on["requests"] == 2
    assert on["output_tokens"] == off["output_tokens"] == 24
    assert on["tokens_per_step"] > off["tokens_per_step"] == 1
