import asyncio
from types import SimpleNamespace

import msgspec
from aiohttp import ClientSession, TraceConfig, web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.router import MAX_LEAD, Router
from draftmesh.services.gateway.backends.worker import Worker
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.settings import ServiceStoreSettings
from tests.harness.processes import metric_value
from tests.harness.scripted import MODEL, complete


class Pod(SimpleNamespace):
    __hash__ = object.__hash__

    def load_for(self, priority):
        return self.load


def pods():
    return [Pod(pod=name, load=0, turn=0) for name in "ab"]


def test_a_hot_prefix_spreads():
    router, (a, b), reasons = Router(), pods(), []
    for _ in range(40):
        chosen, reason = router.cheapest([a, b], 4097, {"a": 4096})
        chosen.load += 1
        reasons.append(reason)
        assert 0 < a.load - b.load <= MAX_LEAD + 1
    assert set(reasons[:MAX_LEAD]) == {"prefix"}
    assert "spread" in reasons


def test_new_prefixes_are_dealt_out_despite_a_preamble_and_hits_between_them():
    router, both, dealt = Router(), pods(), ""
    for _ in range(4):
        dealt += router.cheapest(both, 1000, {"a": 32})[0].pod
        assert router.cheapest(both, 1000, {"a": 32, "b": 992}) == (both[1], "prefix")
    assert dealt == "abab"


async def test_round_robin_and_a_full_queue(start):
    client, full, other = await start(workers=2, routing="round-robin")
    for _ in range(4):
        assert (await complete(client)).ok
    assert (len(full.requests), len(other.requests)) == (2, 2)

    full.refusal = DraftmeshError("The queue is full.", status=429)
    for _ in range(2):
        assert (await complete(client)).ok
    assert len(other.requests) == 4
    exposition = await (await client.get("/metrics")).text()
    assert metric_value(exposition, "draftmesh_routing_decisions_total", reason="retry") == len(full.requests) - 2 > 0
    other.refusal = full.refusal
    assert (await complete(client)).status == 429


async def test_only_one_request_waits_for_an_index_that_hangs(start, aiohttp_server):
    asked = []

    async def hang(request):
        asked.append((await request.json())["token_ids"])
        await asyncio.Event().wait()

    index = web.Application()
    index.router.add_post("/v1/score", hang)
    client, *_ = await start(workers=2, kv_index_url=str((await aiohttp_server(index)).make_url("")))
    for _ in range(4):
        assert (await complete(client, prompt=[5, 6, 7])).ok
    assert asked.count([5, 6]) <= 1
    exposition = await (await client.get("/metrics")).text()
    assert metric_value(exposition, "draftmesh_routing_decisions_total", reason="index_down") == 4


async def test_a_request_that_ends_during_a_probe_is_not_taken_for_another_gateways(start, tmp_path):
    _, scripted = await start()
    secret = MeshSecret(ServiceStoreSettings(data_dir=str(tmp_path)))
    scripted.info = msgspec.structs.replace(scripted.info, running=3)
    worker = Worker(scripted.info.url, MODEL, scripted.info.tokenizer_fingerprint, secret)
    worker.in_flight = 1

    async def end_the_request(session, context, call):
        if call.url.path == "/info":
            worker.in_flight = 0

    trace = TraceConfig()
    trace.on_request_end.append(end_the_request)
    async with ClientSession(trace_configs=[trace]) as client:
        await worker.probe(client)
    assert worker.load == 2
