"""`priority` and `service_tier`, from each dialect to each kind of backend."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import parse_request
from draftmesh.services.gateway.api.embeddings import EmbeddingRequest
from draftmesh.services.gateway.api.ollama.embeddings import OllamaEmbedRequest
from draftmesh.services.gateway.api.requests import CompletionRequest
from draftmesh.services.gateway.api.rerank import RerankRequest
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.backends.external import pod_priority
from draftmesh.shared.priority import LOWEST_PRIORITY
from draftmesh.shared.wire import GenerateRequest
from tests.harness.engines import MockEngine
from tests.harness.processes import until
from tests.harness.scripted import MODEL, complete

MESSAGES = [{"role": "user", "content": "count"}]
ROUTES = {
    "/v1/completions": {"prompt": "count"},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/responses": {"input": "count"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 9},
    "/api/chat": {"messages": MESSAGES},
    "/api/generate": {"prompt": "count"},
}


async def test_every_dialect_passes_the_priority_on(start):
    client, worker = await start()
    for path, body in ROUTES.items():
        for fields, priority in [
            ({}, 0),
            ({"priority": -4}, -4),
            ({"service_tier": "flex"}, LOWEST_PRIORITY),
            ({"service_tier": "priority"}, -1),
            ({"service_tier": "standard_only", "priority": 7}, 7),
        ]:
            response = await client.post(path, json=body | fields)
            assert (response.status, worker.requests[-1].priority) == (200, priority)
            is_reported = "service_tier" in fields and path.startswith("/v1")
            assert ("service_tier" in await response.text()) == is_reported


async def test_the_sdks_read_the_tier_that_was_served(start):
    client, _ = await start()
    url = str(client.make_url(""))
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k") as sdk:
        for asked, served in ("auto", "default"), ("flex", "flex"), ("priority", "priority"):
            chat = {"model": MODEL, "messages": MESSAGES, "service_tier": asked}
            assert (await sdk.chat.completions.create(**chat)).service_tier == served
            chunks = await sdk.chat.completions.create(**chat, stream=True)
            assert {chunk.service_tier async for chunk in chunks} == {served}
            assert (await sdk.responses.create(model=MODEL, input="count", service_tier=asked)).service_tier == served
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k") as sdk:
        for priority, served in (0, "standard"), (-1, "priority"), (1, "batch"):
            fields = {"service_tier": "auto", "extra_body": {"priority": priority}}
            message = await sdk.messages.create(model=MODEL, messages=MESSAGES, max_tokens=9, **fields)
            assert message.usage.service_tier == served


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionRequest, {"prompt": "a"}),
        (EmbeddingRequest, {"input": "a"}),
        (OllamaEmbedRequest, {"input": "a"}),
        (RerankRequest, {"query": "a", "documents": ["b"]}),
    ],
)
def test_bad_values_are_refused_by_name(kind, body):
    for name, values in {"priority": ["high", 1.5, True, 2**63], "service_tier": ["cheap", 1]}.items():
        for value in values:
            with pytest.raises(DraftmeshError) as refusal:
                parse_request(json.dumps(body | {name: value}).encode(), kind)
            assert (refusal.value.status, refusal.value.param) == (400, name)


async def test_background_work_leaves_room_at_the_gateway_and_outlasts_the_deadline_of_others(start):
    client, worker = await start(max_requests=4, request_timeout_s=1.0)
    worker.proceed.clear()
    batch = [asyncio.ensure_future(complete(client, priority=1)) for _ in range(3)]
    await until(lambda: worker.open == 3, "the batch to be admitted")
    assert (await complete(client, priority=1)).status == 429
    assert (await complete(client)).status == 504
    worker.proceed.set()
    assert [response.status for response in await asyncio.gather(*batch)] == [200] * 3


async def test_a_person_goes_to_the_worker_that_has_only_background_work(start):
    client, *workers = await start(workers=2)
    batch, people = client.app[MODELS].default.pool.ready()
    batch.in_flight = batch.background_in_flight = 50
    people.in_flight = 3
    for priority, chosen in (0, batch), (1, people):
        assert (await complete(client, priority=priority)).ok
        [worker] = (each for each in workers if each.info.url == chosen.url)
        assert [request.priority for request in worker.requests] == [priority]
    assert (batch.in_flight, batch.background_in_flight, people.background_in_flight) == (50, 50, 0)


@pytest.mark.parametrize(
    ("kind", "info", "sent"),
    [
        ("vllm", {}, [None, 5, 2**31 - 1]),
        ("vllm", None, [None, None, None]),
        ("sglang", None, [None, None, None]),
        ("sglang", {"enable_priority_scheduling": False}, [None, None, None]),
        ("sglang", {"enable_priority_scheduling": True}, [0, -5, 1 - 2**31]),
        ("sglang", {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [0, 5, 2**31 - 1]),
    ],
)
async def test_an_external_backend_gets_a_priority_if_it_takes_one(start, tokenizer, aiohttp_server, kind, info, sent):
    """Without `info`, the pod refuses priorities and describes nothing."""

    @web.middleware
    async def pod(request, handler):
        if info is not None and request.path == "/server_info":
            return web.json_response(info)
        if info is None and request.method == "POST" and (await request.json()).get("priority"):
            return web.json_response({"error": {"message": "Priority scheduling is not enabled."}}, status=400)
        return await handler(request)

    engine = MockEngine(kind, [[tokenizer.token_to_id("<|im_end|>")]], tokenizer)
    engine.app.middlewares.append(pod)
    [client] = await start(workers=0, engine=(f"{kind}={(await aiohttp_server(engine.app)).make_url('')}",))
    await until(client.app[MODELS].default.pool.ready, "the engine to be probed")
    for fields in {}, {"priority": 5}, {"service_tier": "flex"}:
        assert (await complete(client, **fields)).ok
    assert [body.get("priority") for body in engine.requests] == sent


def test_only_the_operator_can_raise_a_request_on_an_external_backend():
    requests = (GenerateRequest(prompt_ids=[1], max_tokens=1, tenant=tenant, priority=-5) for tenant in ("", "acme"))
    assert list(map(pod_priority, requests)) == [-5, 0]
