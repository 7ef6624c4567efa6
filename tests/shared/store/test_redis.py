"""Faults that only Redis has."""

import asyncio
import os
import signal
import sys

import pytest

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store, redis
from tests.harness.corpora import MODEL, manifest_of, publish, worker_info
from tests.harness.redis import PASSWORD

KILLED_BEFORE_THE_COMMIT = """
import asyncio, os, pathlib, signal, sys
from draftmesh.shared.store.redis import RedisStore
from tests.harness.corpora import publish
RedisStore._commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
asyncio.run(publish(RedisStore(sys.argv[1]), pathlib.Path(sys.argv[2])))
"""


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


async def test_a_killed_publisher_leaves_the_old_version(store, redis_server, snapshot, pytestconfig):
    old = await publish(store, snapshot)
    command = sys.executable, "-c", KILLED_BEFORE_THE_COMMIT, redis_server.url, snapshot
    publisher = await asyncio.create_subprocess_exec(*command, cwd=pytestconfig.rootpath)
    assert await publisher.wait() == -signal.SIGKILL
    assert await store.corpora(MODEL) == [old]
    assert ttls(redis_server, "staged")[0] > 0


async def test_a_lost_chunk_stops_the_commit(store, redis_server, snapshot):
    old = await publish(store, snapshot)
    before_the_commit(store, lambda: redis_server.client.hdel(redis_server.client.keys("*:staged:*")[0], 1))
    with pytest.raises(DraftmeshError, match="lost part of the snapshot"):
        await publish(store, snapshot)
    assert await store.corpora(MODEL) == [old]
    assert ttls(redis_server, "staged") == []


async def test_a_commit_that_times_out_and_is_repeated_yields_one_version(
    redis_server, snapshot, tmp_path, monkeypatch
):
    def freeze_past_one_timeout():
        redis_server.freeze()
        asyncio.get_running_loop().call_later(1.2, redis_server.thaw)

    monkeypatch.setattr(redis, "_TIMEOUT_S", 1)
    monkeypatch.setattr(redis, "_FSYNC_TIMEOUT_MS", 900)
    redis_server.client.config_set("appendfsync", "always")
    async with open_store(StoreSettings(redis_url=redis_server.url)) as store:
        before_the_commit(store, freeze_past_one_timeout)
        manifest = await publish(store, snapshot)
        assert await store.corpora(MODEL) == [manifest]
        await store.fetch(manifest, tmp_path / "copy")
    assert ttls(redis_server, "snapshot") == [-1]


async def test_a_version_survives_a_crash_and_the_client_recovers(store, redis_server, snapshot, tmp_path):
    manifest = await publish(store, snapshot)
    redis_server.kill()
    with pytest.raises(DraftmeshError, match=f"Redis at 127.0.0.1:{redis_server.port} does not answer") as raised:
        await store.corpora(MODEL)
    assert raised.value.status == 503
    redis_server.start()
    assert await store.corpora(MODEL) == [manifest]
    await store.fetch(manifest, tmp_path / "copy")
    redis_server.kill()
    redis_server.start(empty=True)
    again = await publish(store, snapshot)
    assert await store.corpora(MODEL) == [again]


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


async def test_an_evicting_policy_is_refused(store, redis_server, snapshot):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(DraftmeshError, match=r"allkeys-lru.*set it to noeviction"):
        await store.publish(manifest_of(snapshot), snapshot, replaces=None)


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
