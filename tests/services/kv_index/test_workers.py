"""A real worker, found through the store, whose entry in the index must equal its prefix cache."""

import random
from array import array

import msgspec
import pytest
from aiohttp import web

from draftmesh.services.kv_index.app import SINK
from draftmesh.services.worker import kv_publisher
from draftmesh.services.worker.app import load_worker
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.service import OWN_URL
from draftmesh.shared.wire import MSGPACK, GenerateRequest, WorkerInfo
from tests.harness.processes import until

POD = "127.0.0.1:8001"


def cached_prefixes(pool):
    """The scope and tokens of every prefix that the pool holds, read from its own tables."""
    prefixes = {}
    for entry in sorted(pool._entries.values(), key=lambda entry: entry.serial):
        before, tokens = entry.key
        scope, start = (before, []) if isinstance(before, str) else prefixes[before]
        prefixes[entry.serial] = (scope, [*start, *array("i", tokens)])
    return list(prefixes.values())


@pytest.mark.parametrize("kept_batches", [1000, 2], ids=["by replay", "by announcing all"])
async def test_the_index_equals_the_prefix_cache(
    kv_index, aiohttp_client, tiny_chat_model, tmp_path, monkeypatch, kept_batches
):
    monkeypatch.setattr(kv_publisher, "_KEPT_BATCHES", kept_batches)
    store = {"model": str(tiny_chat_model), "served_model_name": "m", "data_dir": str(tmp_path)}
    index = await kv_index(block_size=16, **store)
    worker = load_worker(WorkerSettings(**store, fixed_draft=True, draft_tokens=3, threads=1, kv_cache_gb=0.0005))
    app = web.Application()
    app[OWN_URL] = f"http://{POD}"
    app.cleanup_ctx.append(worker.lifetime)
    app.add_routes([web.post("/generate", worker.generate), web.post("/flush", worker.flush_cache)])
    app.router.add_get("/info", worker._send_info)
    client, pool = await aiohttp_client(app), worker._engine.pool
    info = msgspec.msgpack.decode(await (await client.get("/info")).read(), type=WorkerInfo)
    assert info.kv_events.startswith("tcp://127.0.0.1:")
    rng = random.Random(0)
    stems = [rng.choices(range(3, 259), k=40) for _ in range(3)]

    async def generate(requests):
        for _ in range(requests):
            prompt = rng.choice(stems) + rng.choices(range(3, 259), k=rng.randrange(4 * pool.total))
            request = GenerateRequest(prompt_ids=prompt, max_tokens=20, ignore_eos=True, scope=rng.choice(["", "s"]))
            body = msgspec.msgpack.encode(request)
            response = await client.post("/generate", data=body, headers={"Content-Type": MSGPACK})
            assert response.status == 200
            await response.read()

    async def agrees():
        prefixes = cached_prefixes(pool)
        scores = [await index.scores(tokens, cache_salt=scope) for scope, tokens in prefixes]
        expected = [{POD: len(tokens) / 16} for _, tokens in prefixes]
        return scores == expected and await index.metric("index_blocks") == len(prefixes)

    await until(lambda: index.metric("batches_total"), "an idle batch")
    await generate(20)
    await until(agrees, "the index to follow evictions")
    assert index.client.app[SINK].index.evictions > 0
    assert {scope for scope, _ in cached_prefixes(pool)} == {"", "s"}

    await client.post("/flush")
    await until(agrees, "the index to follow a flush")
    assert await index.metric("index_blocks") == 0

    await index.client.close()
    await generate(20)
    index = await kv_index(block_size=16, **store)
    await until(agrees, "a new index to fill")
    assert (await index.metric("batches_total") < 20) == (kept_batches == 2)
    await generate(5)
    await until(agrees, "the new index to follow")

    await client.close()
    await index.comes_to(cached_prefixes(pool)[0][1], {}, cache_salt=cached_prefixes(pool)[0][0])
    assert await index.metric("sources") == 0
