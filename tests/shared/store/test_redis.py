"""Faults that only Redis has. The drills have more."""

import asyncio
import os

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store, redis
from tests.harness.corpora import MODEL, publish, worker_info
from tests.harness.redis import PASSWORD


@pytest.fixture
async def store(redis_url):
    async with open_store(StoreSettings(redis_url=redis_url)) as store:
        yield store


def before_the_commit(store, fault):
    commit = store._commit

    async def disturbed(*arguments):
        fault()
        await commit(*arguments)

    store._commit = disturbed


def ttls(server, kind):
    return sorted(server.client.ttl(key) for key in server.client.keys(f"*:{kind}:*"))


async def test_only_replaced_snapshots_expire(store, redis_server, snapshot, tmp_path):
    old = await publish(store, snapshot)
    await publish(store, snapshot)
    await store.fetch(old, tmp_path / "copy")
    live, retired = ttls(redis_server, "snapshot")
    assert live == -1
    assert 0 < retired <= redis.RETIRED_TTL_S
    assert ttls(redis_server, "staged") == []


async def test_a_lost_chunk_stops_the_commit(store, redis_server, snapshot):
    old = await publish(store, snapshot)
    before_the_commit(store, lambda: redis_server.client.hdel(redis_server.client.keys("*:staged:*")[0], 1))
    with pytest.raises(DraftmeshError, match="lost part of the snapshot"):
        await publish(store, snapshot)
    assert await store.corpora(MODEL) == [old]
    assert ttls(redis_server, "staged") == []


async def test_a_full_redis_refuses_uploads_and_serves_the_rest(store, redis_server, snapshot, tmp_path):
    old = await publish(store, snapshot)
    redis_server.client.config_set("maxmemory", "1mb")
    with pytest.raises(DraftmeshError, match="raise its maxmemory"):
        await publish(store, snapshot)
    await store.fetch(old, tmp_path / "copy")
    await store.heartbeat(worker_info())
    assert await store.workers(MODEL) == [worker_info()]
    assert await store.delete(old.key)


async def test_filling_up_midway_returns_the_staged_memory(store, redis_server, snapshot):
    snapshot.write_bytes(os.urandom(16 << 20))
    redis_server.client.config_set("maxmemory", "12mb")
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-info")  # So the room cannot be checked first.
    with pytest.raises(DraftmeshError, match="is full"):
        await publish(store, snapshot)
    assert redis_server.client.keys() == [b"draftmesh:layout"]


async def test_a_burst_waits_for_connections(store):
    assert await asyncio.gather(*(store.workers(MODEL) for _ in range(150))) == [[]] * 150


@pytest.mark.parametrize(
    ("password", "problem"),
    [("hush", "refused the credentials"), ("hush/hush", "percent-encoded"), ("1#hush", "percent-encoded")],
)
async def test_messages_hide_the_password(redis_url, password, problem):
    with pytest.raises(DraftmeshError, match=problem) as raised:
        async with open_store(StoreSettings(redis_url=redis_url.replace(PASSWORD, password))) as store:
            await store.workers(MODEL)
    assert "hush" not in str(raised.value)


async def test_models_are_found_among_many_keys_in_bounded_steps(store, monkeypatch):
    monkeypatch.setattr(redis, "_SCAN_STEPS", 1)
    await store._redis.mset({f"another application:{number}": "" for number in range(5000)})
    names = {f"model {number}" for number in range(30)}
    for name in names:
        await store.heartbeat(worker_info(model_name=name))
    found = [{info.model_name for info in await store.every_worker()} for _ in range(8)]
    assert found[0] < found[-2] == found[-1] == names


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n"])
async def test_a_password_file_is_read_for_each_connection(redis_server, tmp_path, saved):
    path = tmp_path / "password"
    url = f"redis://127.0.0.1:{redis_server.port}?password_file={path}"
    async with open_store(StoreSettings(redis_url=url)) as store:
        for content, problem in (None, "no such file"), (b"\xff\xfe", "not text in UTF-8"), (b"wrong", "refused"):
            if content:
                path.write_bytes(content)
            with pytest.raises(DraftmeshError, match=problem):
                await store.corpora(MODEL)
        path.write_bytes(saved.format(PASSWORD).encode())
        assert await store.corpora(MODEL) == []
    with pytest.raises(DraftmeshError, match="both a password and a password_file"):
        redis.RedisStore(f"{redis_server.url}?password_file={path}")
