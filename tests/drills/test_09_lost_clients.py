"""Clients leave at every stage, or stall."""

import json

import pytest

from tests.harness.clients import LONG, raw_request
from tests.harness.processes import until

pytestmark = pytest.mark.timeout(120)

WORKER = "draftmesh_worker_"
CUT = "draftmesh_http_requests_cut_total"


async def test_a_client_that_leaves_or_stalls_holds_nothing(start_cluster):
    cluster = await start_cluster(
        worker_flags=["--max-running", 1, "--max-batch-tokens", 16], gateway_flags=["--stall-s", 1]
    )
    gateway, [worker] = cluster.gateway, cluster.workers

    def request(fields, **options):
        return raw_request(gateway.port, "POST /v1/completions", json.dumps(LONG | fields).encode(), **options)

    async def all_free():
        for gauge in ("requests_running", "requests_waiting", "kv_pages_used"):
            await worker.until_metric(WORKER + gauge, 0, timeout_s=5)
        for service in (worker, gateway):
            await service.until_metric("draftmesh_http_requests_open", 0, timeout_s=5)

    async def generated():
        return await gateway.metric("draftmesh_generation_tokens_total")

    for stream in (True, False):
        before = await generated()
        async with request({"stream": stream, "prompt": [5 + stream] * 8000, "max_tokens": 100}):
            await worker.until_metric(WORKER + "requests_running", 1)
        await all_free()
        assert await generated() == before  # It left during the prefill.

        async def decoding(before=before):
            return await generated() > before

        async with request({"stream": stream}):
            await until(decoding, "a token")
            async with request({"stream": stream}):
                await worker.until_metric(WORKER + "requests_waiting", 1)
            await worker.until_metric(WORKER + "requests_waiting", 0, timeout_s=5)
            assert await worker.metric(WORKER + "requests_running") == 1
        await all_free()
    assert await gateway.metric("draftmesh_request_success_total") == await gateway.metric(CUT) == 0

    async with request({}, withhold=5) as status:
        assert await status(complete=False) == 408
    assert await gateway.metric(CUT, reason="stalled_sender") == 1

    async with request({"stream": True, "logprobs": 20, "n": 3}):
        await gateway.until_metric(CUT, 1, reason="stalled_reader")
        await all_free()
    assert "Traceback" not in gateway.log() + worker.log()
