"""What both backends promise."""

import asyncio
import os

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import base, open_store
from draftmesh.shared.store.base import CorpusKey, Pointer
from draftmesh.shared.store.redis import CHUNK_BYTES
from tests.harness.corpora import MODEL, manifest_of, publish, worker_info
from tests.harness.processes import until


@pytest.fixture(params=["folder", "redis"])
def server(request):
    return request.getfixturevalue("redis_server") if request.param == "redis" else None


@pytest.fixture
async def store(server, tmp_path):
    async with open_store(StoreSettings(data_dir=str(tmp_path / "data"), redis_url=server and server.url)) as store:
        yield store


async def test_workers_are_listed_by_model_until_they_leave(store):
    first, second = worker_info("http://127.0.0.1:1", running=3), worker_info("http://127.0.0.1:2")
    assert await store.workers(MODEL) == []
    for info in (second, worker_info(first.url), first, worker_info(model_name="other")):
        await store.heartbeat(info)
    assert await store.workers(MODEL) == [first, second]
    await store.leave(first)
    await store.leave(first)
    assert await store.workers(MODEL) == [second]
    assert {(info.model_name, info.url) for info in await store.every_worker()} == {
        (MODEL, second.url),
        ("other", worker_info().url),
    }


async def test_a_silent_worker_expires(store, monkeypatch):
    monkeypatch.setattr(base, "HEARTBEAT_TTL_S", 1.0)
    await store.heartbeat(worker_info())
    assert await store.workers(MODEL) == [worker_info()]

    async def is_gone():
        return not (await store.workers(MODEL) or await store.every_worker())

    await until(is_gone, "the heartbeat to expire", 4)


async def test_the_newest_version_comes_back_byte_for_byte(store, snapshot, tmp_path):
    await publish(store, snapshot)
    snapshot.write_bytes(snapshot.read_bytes()[::-1])
    manifest = await publish(store, snapshot)
    assert await store.corpora(MODEL) == [manifest]
    await store.fetch(manifest, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == snapshot.read_bytes()


async def test_one_of_several_racing_publishers_wins(store, snapshot, tmp_path):
    old = await publish(store, snapshot)
    rivals = [manifest_of(snapshot) for _ in range(4)]
    results = await asyncio.gather(
        *(store.publish(rival, snapshot, replaces=old.version) for rival in rivals), return_exceptions=True
    )
    assert [error.status for error in results if error] == [409] * 3
    winner = rivals[results.index(None)]
    assert await store.corpora(MODEL) == [winner]
    await store.fetch(winner, tmp_path / "copy")


async def test_a_repeated_publish_changes_nothing(store, snapshot, tmp_path):
    manifest = await publish(store, snapshot)
    await store.publish(manifest, snapshot, replaces=None)
    assert await store.corpora(MODEL) == [manifest]
    await store.fetch(manifest, tmp_path / "copy")


async def test_deleting_leaves_a_marker_and_no_snapshot(store, snapshot, tmp_path):
    *replaced, manifest = [await publish(store, snapshot) for _ in range(3)]
    assert await store.delete(manifest.key)
    assert not await store.delete(manifest.key)
    assert await store.pointers(MODEL) == [Pointer(manifest.key, None)]
    for version in (*replaced, manifest):
        with pytest.raises(DraftmeshError, match="missing from the store"):
            await store.fetch(version, tmp_path / "copy")
    again = await publish(store, snapshot)
    assert await store.corpora(MODEL) == [again]


async def test_models_and_tenants_are_apart_whatever_their_names(store, snapshot):
    snapshot.write_bytes(b"small")
    owners = [("../..", "../x", "a"), ("m", "a", "b:c"), ("m", "a:b", "c"), ("m", "x", "{*} é"), ("m/", "", "{*} é")]
    manifests = [await publish(store, snapshot, name, tenant=tenant, model_name=m) for m, tenant, name in owners]
    assert [await store.corpora(model, tenant) for model, tenant, _ in owners] == [[m] for m in manifests]


@pytest.mark.parametrize("name", ["", " ", "..", "a/b", "a\n", "x" * 129])
def test_bad_names_are_refused(name):
    with pytest.raises(DraftmeshError, match="Invalid corpus name"):
        CorpusKey(model_name=MODEL, name=name)


@pytest.mark.parametrize("damage", [b"cut", bytes(CHUNK_BYTES)], ids=["cut", "changed"])
async def test_a_damaged_snapshot_leaves_no_copy(store, server, snapshot, tmp_path, damage):
    manifest = await publish(store, snapshot)
    if server:
        server.client.hset(server.client.keys("*:snapshot:*")[0], 0, damage)
    else:
        stored = next(tmp_path.glob("data/store/*/snapshots/*"))
        stored.write_bytes(damage + stored.read_bytes()[CHUNK_BYTES:])
    with pytest.raises(DraftmeshError, match="damaged"):
        await store.fetch(manifest, tmp_path / "copy")
    assert not list(tmp_path.glob("copy*"))


async def test_a_newer_layout_is_refused(store, server, snapshot, tmp_path):
    manifest = await publish(store, snapshot)
    if server:
        server.client.incr("draftmesh:layout")
    else:
        (tmp_path / "data/store/layout").write_text("2\n")
    for operation in (store.workers(MODEL), store.corpora(MODEL), store.publish(manifest, snapshot, replaces=None)):
        with pytest.raises(DraftmeshError, match=r"has layout 2 .* upgrade draftmesh"):
            await operation


async def test_a_folder_sheds_replaced_and_abandoned_snapshots(snapshot, tmp_path):
    async with open_store(StoreSettings(data_dir=str(tmp_path))) as store:
        await publish(store, snapshot)
        folder = next(tmp_path.glob("store/*/snapshots"))
        for name in ("abandoned.staged", "active.staged"):
            (folder / name).touch()
        os.utime(folder / "abandoned.staged", (0, 0))
        manifest = await publish(store, snapshot)
    assert {path.name for path in folder.iterdir()} == {manifest.version, "active.staged"}


async def test_an_unusable_folder_is_named(snapshot):
    async with open_store(StoreSettings(data_dir=str(snapshot))) as store:
        with pytest.raises(DraftmeshError, match=r"Cannot use the store at .*: not a directory"):
            await store.heartbeat(worker_info())


async def test_all_models_corpora_are_listed_and_a_deletion_may_name_its_version(store, snapshot):
    first, second = [await publish(store, snapshot, model_name=name) for name in ("a", "b")]
    assert not await store.delete(first.key, only=second.version)
    assert await store.every_key() == [first.key, second.key]
    assert await store.delete(first.key, only=first.version)
    assert await store.every_key() == [second.key]
