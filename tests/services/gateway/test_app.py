"""The gateway over real sockets, before workers that follow a script. tests/e2e has it before a real one."""

import asyncio

import msgspec
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway import app as gateway_app
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.shared.wire import Failure
from tests.harness.processes import metric_value, until
from tests.harness.scripted import MODEL, SECRET, complete, error_of, events, ingest_app


async def test_fields_reach_the_worker(start):
    client, worker = await start()
    fields = {"temperature": 0.5, "top_n_sigma": 2, "seed": 0, "ignore_eos": True, "speculation": False}
    for extra in ({"prompt": [5, 6], "max_tokens": 62, **fields}, {"cache_salt": "a"}, {"cache_salt": "b"}):
        assert (await complete(client, **extra)).ok
    await client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "hi"}]})
    explicit, salt_a, salt_b, chat = worker.requests
    assert (explicit.prompt_ids, explicit.max_tokens, explicit.seed) == ([5, 6], 62, 0)
    assert (explicit.sampling.temperature, explicit.sampling.top_n_sigma) == (0.5, 2)
    assert (explicit.ignore_eos, explicit.speculation, salt_a.speculation) == (True, False, True)
    assert len({explicit.scope, salt_a.scope, salt_b.scope}) == len({salt_a.seed, salt_b.seed, chat.seed}) == 3
    assert len(chat.prompt_ids) + chat.max_tokens == 64


async def test_usage_and_draft_statistics_count_only_what_was_kept(start):
    client, _ = await start()
    assert metric_value(await (await client.get("/metrics")).text(), "draftmesh_request_success_total") == 0
    body = await (await complete(client, stop="wo")).json()
    assert body["choices"] == [{"index": 0, "text": "one t", "logprobs": None, "finish_reason": "stop"}]
    assert (body["usage"]["completion_tokens"], body["usage"]["prompt_tokens_details"]) == (2, {"cached_tokens": 1})
    assert body["metrics"]["speculative_decoding"] == {
        "num_spec_steps": 1,
        "num_draft_tokens": 4,
        "num_accepted_draft_tokens": 1,
        "acceptance_histogram": [0, 1],
        "mean_acceptance_length": 2,
        "draft_acceptance_rate": 0.25,
    }
    await complete(client)
    exposition = await (await client.get("/metrics")).text()
    for name, labels, value in [
        ("generation_tokens_total", {"model_name": MODEL}, 7),
        ("request_success_total", {"finished_reason": "stop"}, 1),
        ("spec_decode_num_drafts_total", {}, 3),
        ("spec_decode_num_accepted_tokens_per_pos_total", {"position": "0"}, 2),
        ("spec_decode_num_accepted_tokens_per_pos_total", {"position": "1"}, 1),
        ("draft_source_tokens_total", {"source": "corpus", "outcome": "rejected"}, 4),
        ("time_to_first_token_seconds_count", {}, 2),
        ("kv_cache_usage_perc", {}, 0.25),
    ]:
        assert metric_value(exposition, "draftmesh_" + name, **labels) == value, name


async def test_stream_events(start):
    client, _ = await start(metrics_prefix="vllm:")
    body = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
    chunks = await events(await client.post("/v1/chat/completions", json=body))
    assert [(chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]) for chunk in chunks] == [
        ({"role": "assistant", "content": "one"}, None),
        ({"content": " two three four"}, None),
        ({"content": " five"}, "length"),
    ]
    assert len({chunk["id"] for chunk in chunks}) == 1

    *chunks, last = await events(await complete(client, stream=True, stream_options={"include_usage": True}))
    assert [chunk["usage"] for chunk in chunks] == [None] * 3
    assert (last["choices"], last["usage"]["completion_tokens"], last["metrics"]["num_steps"]) == ([], 5, 3)

    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await events(await complete(client, stream=True, stream_options=options))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 4, 5, 5]
    assert f'vllm:generation_tokens_total{{model_name="{MODEL}"}} 15.0' in await (await client.get("/metrics")).text()


async def test_a_workers_fault_never_looks_like_success(start, script):
    client, worker = await start()
    for ending, sentence in [([], "before the answer was complete"), ([Failure("The model broke.")], "model broke")]:
        worker.script = script[:1] + ending
        assert sentence in (await events(await complete(client, stream=True)))[-1]["error"]["message"]
        status, error = await error_of(await complete(client))
        assert (status, error["type"]) == (500, "server_error")
    worker.refusal = DraftmeshError("The queue is full.", status=429)
    response = await complete(client, stream=True)
    assert (response.status, response.headers["Retry-After"]) == (429, "1")


async def test_bad_requests_never_reach_a_worker(start):
    client, worker = await start()
    for request, expected_status, code, words in [
        (complete(client, model="other"), 404, "model_not_found", MODEL),
        (complete(client, max_tokens=64), 400, "context_length_exceeded", "maximum context length is 64 tokens"),
        (complete(client, prompt="x" * 1_000_000), 400, "context_length_exceeded", "1000000 characters"),
        (complete(client, prompt=[49152]), 400, None, "outside the vocabulary"),
        (complete(client, prompt="\x04"), 400, None, "no tokens"),
        (client.post("/v1/completions", data='{"prompt": "a"}'), 400, None, "Content-Type"),
        (client.get("/v1/completions"), 405, None, "GET"),
        (client.get("/v1/models/other"), 404, "model_not_found", "other"),
        (client.get("/v1/corpora"), 404, None, "--ingest-url"),
    ]:
        status, error = await error_of(await request)
        assert (status, error["code"]) == (expected_status, code)
        assert words in error["message"]
    assert not worker.requests


async def test_models_and_request_ids(start):
    client, _ = await start()
    [card] = (await (await client.get("/v1/models")).json())["data"]
    assert (card["id"], card["max_model_len"]) == (MODEL, 64)
    for spelling in ("org/model", "org%2Fmodel"):
        assert await (await client.get(f"/v1/models/{spelling}")).json() == card
    assert (await client.get("/nowhere", headers={"x-request-id": "mine"})).headers["x-request-id"] == "mine"
    assert len((await complete(client, stream=True)).headers["x-request-id"]) == 32


async def test_requests_go_to_the_least_loaded_worker_that_answers(start):
    client, *workers = await start(workers=2)
    for worker in workers:
        worker.proceed.clear()
    streams = [await complete(client, stream=True) for _ in range(4)]
    assert [len(worker.requests) for worker in workers] == [2, 2]
    for worker in workers:
        worker.proceed.set()
    await asyncio.gather(*map(events, streams))
    for route in ("/flush_cache", "/reset_prefix_cache"):
        assert (await client.post(route)).ok
    assert [worker.flushes for worker in workers] == [2, 2]

    first, second = sorted(workers, key=lambda worker: worker.info.url)
    await first.server.close()
    assert (await complete(client)).ok
    await second.server.close()
    assert (await complete(client)).status == (await client.get("/health")).status == 503


async def test_generation_goes_on_without_the_store(start, redis_server):
    client, worker = await start(redis_url=redis_server.url)
    redis_server.kill()
    worker.info = msgspec.structs.replace(worker.info, max_model_len=32)
    await until(lambda: client.app[MODELS].default.pool.max_model_len() == 32, "a probe")
    assert (await complete(client)).ok


async def test_health_follows_the_workers(start):
    client, worker = await start()
    worker.healthy = False
    await until(client.app[MODELS].default.pool.unready_reason, "a probe")
    assert (await client.get("/health")).status == 503
    worker.healthy = True
    await until(client.app[MODELS].default.pool.ready, "a probe")
    assert (await client.get("/health")).status == 200


async def test_a_worker_with_another_tokenizer_is_refused(start):
    client, worker = await start(fingerprint="0" * 64)
    await until(lambda: "another tokenizer" in client.app[MODELS].default.pool.unready_reason(), "the probe")
    assert (await complete(client)).status == (await client.get("/health")).status == 503
    assert not worker.requests


async def test_corpus_uploads_are_relayed_as_they_arrive(start, aiohttp_server, tmp_path):
    first_part_arrived = asyncio.Event()

    async def put(request):
        size = len(await request.content.readany())
        first_part_arrived.set()
        size += len(await request.content.read())
        seen = [request.match_info["name"], request.query["model"], request.content_type, size]
        return web.json_response(seen, status=201)

    async def upload():
        yield b"a"
        await first_part_arrived.wait()
        yield b"a" * gateway_app.MAX_BODY_BYTES

    ingest, _ = ingest_app(tmp_path)
    ingest.router.add_put("/v1/corpora/{name}", put)
    server = await aiohttp_server(ingest)
    [client] = await start(workers=0, ingest_url=str(server.make_url("")), mesh_secret=SECRET)
    url = f"/v1/corpora/my%20docs?model={MODEL}"
    response = await client.put(url, data=upload(), headers={"Content-Type": "text/plain"})
    assert response.status == 201
    assert await response.json() == ["my docs", MODEL, "text/plain", gateway_app.MAX_BODY_BYTES + 1]
    await server.close()
    assert (await client.get("/v1/corpora")).status == 503
