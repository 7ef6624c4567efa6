import asyncio
import time

import aiohttp
import pytest
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from draftmesh.shared.settings import ListenSettings
from draftmesh.shared.traffic import ERROR_EVENT, Traffic
from tests.harness.clients import raw_request
from tests.harness.processes import until


async def endless(request):
    if "events" in request.query:
        request[ERROR_EVENT] = lambda error: error.code.encode()
    response = web.StreamResponse()
    await response.prepare(request)
    await asyncio.Event().wait()


async def flood(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(bytes(1 << 16))


async def large(request):
    return web.Response(body=bytes(32 << 20))


async def slow(request):
    await asyncio.sleep(float(request.query.get("wait", 0)))
    return web.Response(text=str(len(await request.read())))


@pytest.fixture
def serve(aiohttp_client):
    async def serve(**flags):
        registry, app = CollectorRegistry(), web.Application(client_max_size=64 << 20)
        traffic = Traffic(ListenSettings(**flags), registry, None)
        traffic.attach(app)
        app.add_routes([web.post(f"/{handler.__name__}", handler) for handler in (endless, flood, large, slow)])
        app.router.add_get("/health", slow)
        return await aiohttp_client(app), traffic, registry.get_sample_value

    return serve


@pytest.mark.parametrize("route", ["/flood", "/large"])
async def test_a_stalled_reader_is_cut_off(serve, route):
    client, _, metric = await serve(stall_s=0.3)
    async with raw_request(client.port, f"POST {route}", b""):
        await until(lambda: metric("draftmesh_http_requests_cut_total", {"reason": "stalled_reader"}), "the cut", 10)
        await until(lambda: not metric("draftmesh_http_requests_open"), "the handler to end", 10)


@pytest.mark.parametrize("size", [1, 32 << 20])
async def test_the_servers_own_slowness_is_no_stall(serve, size):
    async def body():
        yield bytes(size)

    client, *_ = await serve(stall_s=0.5)
    assert await (await client.post("/slow?wait=1.2", data=body())).text() == str(size)


async def test_a_pause_of_the_whole_process_is_no_stall(serve):
    client, traffic, metric = await serve(stall_s=2)
    async with raw_request(client.port, "POST /slow", b"body", withhold=1) as status:
        await until(lambda: metric("draftmesh_http_requests_open"), "the request to open")
        await traffic._sweep()
        time.sleep(2.1)  # noqa: ASYNC251
        await traffic._sweep()
        assert await status() == 200


async def test_what_outlasts_the_drain_never_looks_complete(serve):
    client, traffic, _ = await serve(drain_s=0.1)
    with_events, without = await client.post("/endless?events"), await client.post("/endless")
    await traffic.drain(asyncio.Event())
    assert await with_events.read() == b"shutdown"
    with pytest.raises(aiohttp.ClientPayloadError):
        await without.read()


async def test_one_line_for_a_request_and_none_for_a_probe(serve):
    client, *_ = await serve()
    with structlog.testing.capture_logs([structlog.contextvars.merge_contextvars]) as lines:
        await client.get("/health")
        for path in ("/slow?key=secret", "/v1/api/secret-0123456789"):
            await client.post(path, data="secret", headers={"x-request-id": "mine", "Authorization": "Bearer secret"})
    assert [(line["request_id"], line["route"], line["status"]) for line in lines] == [
        ("mine", "/slow", 200),
        ("mine", "/v1/api/*", 404),
    ]
    assert "secret" not in str(lines)
