"""Whoever lacks the mesh's secret gets nothing from a worker or an ingest server, and cannot pose as one."""

import aiohttp
import msgspec
import pytest_asyncio
import zmq
import zmq.asyncio
from aiohttp import web

from draftmesh.shared.wire import WorkerInfo
from tests.harness.calls import answer, call
from tests.harness.processes import free_port, run_command, until, until_healthy


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(start_module_cluster):
    return await start_module_cluster(ingest=True, kv_index=True)


async def info_of(cluster, worker):
    async with aiohttp.request("GET", f"{worker.url}/info", headers=await cluster.secret_header()) as response:
        return msgspec.msgpack.decode(await response.read(), type=WorkerInfo)


async def test_only_the_probes_are_open(cluster):
    [worker] = cluster.workers
    closed = [(worker, "POST", "/generate"), (worker, "POST", "/flush_cache"), (worker, "GET", "/info")]
    closed += [(cluster.ingest, "GET", "/v1/corpora"), (cluster.ingest, "POST", "/learn")]
    for request in closed:
        for key in None, "0" * 64:
            await call(*request, 401, key=key)
    await until_healthy(worker, cluster.ingest)
    secret = (await run_command("secret", "--data-dir", cluster.folder / "data")).stdout
    assert (await run_command("corpora", "list", "--url", cluster.ingest.url, "--api-key", secret)).returncode == 0


async def test_kv_events_are_open_only_on_a_named_port(cluster):
    named = cluster.add("worker", "--threads", 1, "--fixed-draft", "--kv-events-port", free_port())
    await until_healthy(named)
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as private, context.socket(zmq.SUB) as public:
        for socket, worker in (private, cluster.workers[0]), (public, named):
            socket.linger = 0
            socket.subscribe(b"")
            socket.connect((await info_of(cluster, worker)).kv_events)
        for _ in range(3):  # An idle worker sends a batch every second or two.
            await public.recv_multipart()
        assert not await private.poll(0)
    named.stop()

    async def is_scored():
        await answer(cluster.gateway, prompt=[70] * 40)
        return (await call(cluster.kv_index, "POST", "/v1/score", json={"model": "tiny", "token_ids": [70] * 40}))[
            "scores"
        ]

    await until(is_scored, "kv-index to follow the private events")


async def test_a_stranger_on_a_services_port_gets_neither_prompts_nor_the_secret(cluster, aiohttp_server):
    seen = []

    async def agree(request):
        seen.append((request.path, request.headers.get("Authorization")))
        return web.json_response({"status": "ok"})

    for service in cluster.workers[0], cluster.ingest:
        service.kill()
        await cluster.gateway.until_metric("draftmesh_workers_ready", 0)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", agree)
        await aiohttp_server(app, port=service.port)
    await until(lambda: "does not have the mesh's secret" in cluster.gateway.log(), "a probe")
    await call(cluster.gateway, "POST", "/v1/completions", 503, json={"prompt": "private"})
    await call(cluster.gateway, "PUT", "/v1/corpora/c", 503, json={"documents": ["private"]})
    assert set(seen) == {("/health", None)}
