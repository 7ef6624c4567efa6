"""Each service gets SIGTERM with work in hand."""

import json
import signal

import pytest

from draftmesh.shared.wire import MSGPACK
from tests.harness.clients import LONG, Streamed, raw_request
from tests.harness.processes import Service, until, until_healthy

pytestmark = pytest.mark.timeout(180)

OPEN = "draftmesh_http_requests_open"
TOKENS = 3000
STREAM = LONG | {"max_tokens": TOKENS}
SHORT = {"prompt": "Once", "max_tokens": 2}


async def terminate(service):
    async def unready():
        return not await service.healthy()

    service.process.terminate()
    await until(unready, "readiness to fail", 10)
    assert await service.metric(OPEN) >= 1  # It is still there, and still at work.


async def test_work_in_progress_finishes(start_cluster, http):
    patient = ["--drain-s", 120]
    cluster = await start_cluster(
        workers=2,
        ingest=True,
        kv_index=True,
        worker_flags=patient,
        gateway_flags=["--routing", "round-robin", *patient],
    )
    gateway, (leaving, staying) = cluster.gateway, cluster.workers
    completions = f"{gateway.url}/v1/completions"

    secret = await cluster.secret_header()
    async with raw_request(leaving.port, "POST /generate", b"?", withhold=1, content_type=MSGPACK, headers=secret):
        await leaving.until_metric(OPEN, 1)  # The half-sent request keeps it up, however soon the stream ends.
        streams = [await Streamed.open(http, gateway, STREAM) for _ in cluster.workers]
        assert await leaving.metric(OPEN) == 2
        await terminate(leaving)
        for _ in range(4):
            assert (await http.post(completions, json=SHORT)).status == 200
    assert [(await stream.finish()).completion_tokens() for stream in streams] == [TOKENS] * 2
    assert await leaving.exit_code() == 0
    assert await gateway.metric("draftmesh_failovers_total") == 0

    score = json.dumps({"model": "tiny", "token_ids": [1, 2]}).encode()
    async with raw_request(cluster.kv_index.port, "POST /v1/score", score, withhold=1) as status:
        await cluster.kv_index.until_metric(OPEN, 1)
        await terminate(cluster.kv_index)
        assert await status() == 200
    assert await cluster.kv_index.exit_code() == 0

    text = b"An upload that is half-way when the signal comes."
    async with raw_request(gateway.port, "PUT /v1/corpora/a", text, withhold=20, content_type="text/plain") as status:
        await cluster.ingest.until_metric(OPEN, 1)
        await terminate(cluster.ingest)
        assert (await http.put(f"{gateway.url}/v1/corpora/b", data="Too late.")).status == 503
        stream = await Streamed.open(http, gateway, STREAM)
        await terminate(gateway)
        refusal = await http.post(completions, json=SHORT)
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert await status() == 200
    assert (await stream.finish()).completion_tokens() == TOKENS
    assert await gateway.exit_code() == await cluster.ingest.exit_code() == 0

    staying.process.terminate()
    assert await staying.exit_code() == 0  # Idle, so long before its --drain-s.
    assert not any("Traceback" in service.log() for service in cluster.services)


async def test_up_keeps_its_workers_while_the_gateway_drains(tiny_chat_model, tmp_path, http):
    flags = ["--model", tiny_chat_model, "--data-dir", tmp_path, "--threads", 1, "--fixed-draft", "--drain-s", 120]
    body = json.dumps(SHORT).encode()
    with Service(tmp_path, "up", *flags) as up:
        await until_healthy(up)
        async with (
            raw_request(up.port, "POST /v1/completions", body, withhold=1) as status,
            raw_request(up.port, "POST /v1/completions", body, withhold=1),
        ):
            await up.until_metric(OPEN, 2)
            up.process.send_signal(signal.SIGINT)
            await until(lambda: "Waiting for open requests" in up.log(), "the gateway to drain")
            assert await status() == 200
            assert up.log().count("Waiting for open requests") == 1
            up.process.send_signal(signal.SIGINT)
            assert await up.exit_code() == 0
        assert "Traceback" not in up.log()
