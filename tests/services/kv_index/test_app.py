import itertools

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.kv_index.feed import Feed
from tests.harness.kv_engine import KvEngine, stored
from tests.harness.processes import free_port, run_command


@pytest.mark.parametrize("page", [1, 16, 24])
async def test_a_bigram_pod_and_a_flat_pod_score_alike(kv_index, page):
    prompt = list(range(100, 197))
    central = f"tcp://127.0.0.1:{free_port()}"
    async with KvEngine("") as eagle, KvEngine("flat:1", central=central) as flat:
        index = await kv_index(f"{eagle.endpoint},pod=eagle:1,model=m", bind=(central,), block_size=16)
        await eagle.subscribed()
        await flat.subscribed()
        for number, start in enumerate(range(0, 96, page), 1):
            pairs = list(itertools.pairwise(prompt[start : start + page + 1]))
            await eagle.publish(["BlockStored", [-number], 1 - number or None, pairs, page, None])
        await flat.publish(stored(list(range(6)), prompt[:96], page=16))
        await index.comes_to(prompt, {"eagle:1": 6, "flat:1": 6})
        assert await index.scores([*prompt[:40], *[0] * 30]) == {"eagle:1": 2, "flat:1": 2}
        assert await index.metric("events_total", type="stored", shape="bigram") == 96 // page
        assert await index.metric("events_total", type="stored", shape="flat") == 1
        assert await index.metric("index_blocks") == 12
        assert await index.metric("events_total", type="cleared") == 0
        assert await index.metric("errors_total", kind="bad_pair") == 0
        assert await index.metric("skipped_events_total", reason="memory_cap") == 0


async def test_salts_adapters_and_tiers_reach_the_index(kv_index):
    async with KvEngine() as engine:
        index = await kv_index(engine.endpoint, tier_weight=("disk=0.25",))
        await engine.subscribed()
        await engine.publish(
            stored([1], range(4), cache_salt="s"),
            stored([2, 3], range(8), lora_name="adapter"),
            stored([4], range(4), medium="DISK"),
        )
        await index.comes_to(range(8), {"a:1": 1}, cache_salt="s")
        assert await index.scores(range(8), model="adapter") == {"a:1": 2}
        assert await index.scores(range(8)) == await index.scores(range(8), cache_salt="") == {"a:1": 0.25}
        assert await index.scores(range(8), model="other") == await index.scores(range(8), cache_salt="t") == {}


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[" * 100_000,
        b'{"model": "m"}',
        b'{"model": "\\ud800", "token_ids": []}',
        b'{"model": "\xff", "token_ids": []}',
    ]
    + [b'{"model": "m", "token_ids": [%s]}' % token for token in (b"-1", b"4294967296", b"1.5", b"true")]
    + [b'{"model": "m", "token_ids": [], "pods": []}'],
    ids=lambda body: repr(body[:40]),
)
async def test_a_malformed_request_is_refused(kv_index, body):
    response = await (await kv_index()).client.post("/v1/score", data=body)
    assert response.status == 400
    assert (await response.json())["error"]["message"].startswith("Malformed request")


async def test_an_empty_prompt_scores_nothing(kv_index):
    response = await (await kv_index()).client.post("/v1/score", json={"model": "m", "token_ids": []})
    assert await response.json() == {"scores": {}, "block_size": 4}


def test_a_feed_survives_its_spelling():
    feed = Feed("tcp://[::1]:5557", "tcp://pod-0.pods:5558", "[::1]:80", "my models/a,b=100%", 2, "count")
    assert Feed.parse(str(feed)) == feed
    assert " " not in str(feed)  # A variable's list is split there.
    assert (feed.of_rank(1).endpoint, feed.of_rank(1).replay) == ("tcp://[::1]:5558", "tcp://pod-0.pods:5559")


@pytest.mark.parametrize(
    "text",
    ["", "host:1", "tcp://*:1", "tcp://h:0", "tcp://h:65535,ranks=2", "ipc:///a,ranks=2"]
    + [f"tcp://h:1,{option}" for option in ("pod", "pod=a,pod=b", "port=1", "ranks=0", "replay=2", "duplicates=yes")],
)
def test_a_bad_feed_is_refused(text):
    with pytest.raises(DraftmeshError, match="for --connect"):
        Feed.parse(text)


async def test_a_taken_endpoint_is_one_sentence():
    async with KvEngine() as engine:
        result = await run_command("kv-index", "--port", 0, "--bind", engine.endpoint)
    assert result.returncode == 1
    assert result.stderr == (
        f"Error: Cannot listen on {engine.endpoint} (address already in use); choose another --bind.\n"
    )
