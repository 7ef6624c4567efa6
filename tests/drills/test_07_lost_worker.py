"""A worker is killed, then frozen, in mid-stream."""

import asyncio
import json

import pytest

from tests.harness.clients import LONG, Streamed
from tests.harness.processes import until

pytestmark = pytest.mark.timeout(180)

FAILOVERS = "draftmesh_failovers_total"
TOKENS = 3000
BASE = LONG | {"max_tokens": TOKENS, "seed": 7}
_NUMBERS = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": TOKENS}
KINDS = [
    BASE
    | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": _NUMBERS}},
        "ignore_eos": False,
    },
    BASE | {"temperature": 0},
    BASE | {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2},
    BASE | {"logprobs": 2, "echo": True, "n": 2},
    BASE | {"temperature": 0.8, "top_p": 0.9, "speculation": True},  # Last, since it is the soonest to end.
]


async def test_answers_outlive_their_worker_unchanged(start_cluster, http):
    cluster = await start_cluster(workers=2, gateway_flags=["--routing", "round-robin"])
    gateway, (first, second) = cluster.gateway, cluster.workers

    async def twins(bodies):
        """Each request on both workers, so that the survivor's answer is the reference."""
        return [await Streamed.open(http, gateway, body) for body in bodies for _ in cluster.workers]

    async def assert_alike(streams):
        await asyncio.gather(*(stream.finish() for stream in streams))
        for one, other in zip(streams[::2], streams[1::2], strict=True):
            assert one.completion_tokens() == other.completion_tokens() == TOKENS * len(one.choices())
            assert one.choices() == other.choices()

    streams = await twins(KINDS)
    first.kill()
    await assert_alike(streams)
    assert await gateway.metric(FAILOVERS, outcome="resumed") == 6
    moves = [json.loads(line) for line in gateway.log().splitlines() if '"failover"' in line]
    assert all(0 < move["output_tokens"] < TOKENS for move in moves)
    await until(lambda: all(move["request_id"] in second.log() for move in moves), "the heir to log the same ids")

    await cluster.heal()
    streams = await twins(KINDS[1:3])  # Drafted from its history, an answer could end before the freeze.
    second.freeze()
    # One of these goes to the frozen worker before a probe has told on it.
    unstarted = [http.post(f"{gateway.url}/v1/completions", json=BASE | {"max_tokens": 5}) for _ in range(2)]
    assert [answer.status for answer in await asyncio.gather(*unstarted)] == [200, 200]
    await assert_alike(streams)
    assert await gateway.metric(FAILOVERS, outcome="resumed") == 6 + 3

    stream = await Streamed.open(http, gateway, LONG)
    first.kill()
    await stream.finish()
    assert "no other could take over" in stream.events[-1]["error"]["message"]
    assert not stream.choices()[0]["finish_reason"]
    assert await gateway.metric(FAILOVERS, outcome="no_backend") == 1

    second.thaw()
    await second.until_metric("draftmesh_worker_kv_pages_used", 0)
    await gateway.until_metric("draftmesh_workers_ready", 1)
