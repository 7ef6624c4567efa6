"""Ten times the capacity is offered at once."""

import asyncio

import aiohttp
import pytest

from draftmesh.shared.service import raise_open_files_limit
from tests.harness.clients import LONG

pytestmark = pytest.mark.timeout(120)

RUNNING, WAITING = 8, 102
CAPACITY = RUNNING + WAITING


async def test_the_excess_is_refused_at_once(start_cluster, http):
    cluster = await start_cluster(
        worker_flags=["--max-running", RUNNING, "--max-waiting", WAITING], gateway_flags=["--max-requests", 200]
    )
    gateway, [worker] = cluster.gateway, cluster.workers
    raise_open_files_limit()

    async def probe_all(prober):
        for url in (service.url + path for service in cluster.services for path in ("/health", "/metrics")):
            async with prober.get(url, raise_for_status=True) as answer:
                await answer.read()

    async def keep_probing(prober):
        while True:
            await probe_all(prober)
            await asyncio.sleep(0.05)

    # The timeout leaves room for a busy machine; benchmarks/gateway.py has the real figure.
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as prober, asyncio.TaskGroup() as group:
        await probe_all(prober)
        probing = group.create_task(keep_probing(prober))
        body = LONG | {"stream": True}
        offers = [http.post(f"{gateway.url}/v1/completions", json=body) for _ in range(10 * CAPACITY)]
        answers = await asyncio.gather(*offers)
        probing.cancel()

    # No answer has ended, so no refusal waited for room.
    assert await gateway.metric("draftmesh_request_success_total") == 0
    refused = [answer for answer in answers if not answer.ok]
    assert len(refused) == 9 * CAPACITY
    assert {(answer.status, answer.headers["Retry-After"]) for answer in refused} == {(429, "1")}
    assert await gateway.metric("draftmesh_http_responses_total", status="429") == len(refused)
    await worker.until_metric("draftmesh_worker_requests_waiting", WAITING)

    for answer in answers:
        answer.close()
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "http_requests_open"):
        await gateway.until_metric(f"draftmesh_{gauge}", 0)
    await worker.until_metric("draftmesh_http_requests_open", 0)
    assert (await http.post(f"{gateway.url}/v1/completions", json={"prompt": "Once"})).ok
