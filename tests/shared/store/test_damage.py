"""A store that loses or damages data, and the worker that has an intact copy."""

import errno
import stat

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.corpora import CorpusLibrary
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import folder, open_store
from draftmesh.shared.store.base import Pointer
from tests.harness.corpora import FINGERPRINT, MODEL, publish, worker_info
from tests.harness.redis import RedisServer
from tests.harness.tripwire import Tripwire
from tests.services.worker.test_corpora import snapshot as real_snapshot


class Place:
    """Where either backend keeps a manifest's `pointer` and `snapshot`."""

    def __init__(self, server, root):
        self.server, self.root = server, root

    def change(self, manifest, part, edit):
        """An `edit` that gives None removes it."""
        if self.server:
            client = self.server.client
            [key] = client.keys("*:pointers" if part == "pointer" else f"*:snapshot:{manifest.version}")
            field = manifest.key.id if part == "pointer" else 0
            data = edit(client.hget(key, field))
            client.hset(key, field, data) if data else client.hdel(key, field)
        else:
            [path] = self.root.glob(f"*/*/{manifest.key.id}.json" if part == "pointer" else f"*/*/{manifest.version}")
            path.write_bytes(data) if (data := edit(path.read_bytes())) else path.unlink()

    def snapshots(self):
        return len(self.server.client.keys("*:snapshot:*") if self.server else list(self.root.glob("*/snapshots/*")))


@pytest.fixture(params=["folder", "redis"])
def place(request, tmp_path):
    return Place(request.getfixturevalue("redis_server") if request.param == "redis" else None, tmp_path / "store")


@pytest.fixture
async def store(place, tmp_path):
    async with open_store(StoreSettings(data_dir=str(tmp_path), redis_url=place.server and place.server.url)) as store:
        yield store


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    "edit", [flipped, lambda data: data.replace(b'"bad"', b'"bae"', 1), lambda data: data.replace(b'"bad"', b'"b/d"')]
)
async def test_a_damaged_pointer_harms_only_its_own_corpus(store, place, snapshot, edit):
    bad, good = await publish(store, snapshot, "bad"), await publish(store, snapshot, "good")
    place.change(bad, "pointer", edit)
    assert await store.corpora(MODEL) == [good]
    assert await store.delete(good.key)
    assert place.snapshots() == 1
    again = await publish(store, snapshot, "bad")
    assert await store.corpora(MODEL) == [again]
    place.change(again, "pointer", edit)
    assert await store.delete(bad.key)
    assert (Pointer(bad.key, None) in await store.pointers(MODEL), place.snapshots()) == (True, 0)


@pytest.mark.parametrize("part", ["snapshot", "pointer"])
@pytest.mark.parametrize("edit", [flipped, lambda data: None], ids=["flipped", "gone"])
async def test_a_worker_restores_what_is_damaged_or_gone(store, place, tmp_path, part, edit):
    manifest = await store.update_flags(await publish(store, real_snapshot(tmp_path, 9)), shared=True)
    library = CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path)
    await library.refresh()
    await store.heartbeat(worker_info(corpus_ids=[manifest.key.id]))
    place.change(manifest, part, edit)
    assert [(await store.checked(each)).damaged for each in await store.corpora(MODEL)] == [True] * (part == "snapshot")
    assert await store.is_being_restored(manifest.key)
    await library.refresh()
    assert not await store.is_being_restored(manifest.key)
    assert [await store.checked(each) for each in await store.corpora(MODEL)] == [manifest]
    await store.fetch(manifest, tmp_path / "copy")


async def test_a_late_restoration_does_not_undo_a_deletion(store, snapshot):
    manifest = await publish(store, snapshot)
    await store.delete(manifest.key)
    with pytest.raises(DraftmeshError, match="changed"):
        await store.publish(manifest, snapshot, replaces=manifest.version)
    assert await store.update_flags(manifest, shared=True) is None


async def test_the_first_secret_stays_and_a_worker_that_left_is_remembered(store):
    assert [await store.secret(digit * 64) for digit in "12"] == ["1" * 64] * 2
    await store.replace_secret("3" * 64)
    assert await store.secret("1" * 64) == "3" * 64
    await store.heartbeat(info := worker_info())
    await store.leave(info)
    assert (await store.workers(MODEL), await store.last_worker_urls(MODEL)) == ([], [info.url])


async def test_only_the_owner_can_read_the_files(tmp_path):
    (tmp_path / "data/store").mkdir(parents=True, mode=0o755)
    async with open_store(StoreSettings(data_dir=str(tmp_path / "data"))) as store:
        await publish(store, real_snapshot(tmp_path, 9))
        await store.secret("1" * 64)
        await store.heartbeat(worker_info())
        await CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path / "data").refresh()
    files = [path for path in tmp_path.glob("data/**/*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE((tmp_path / "data/store").stat().st_mode) == 0o700


async def test_a_full_disk_can_be_emptied(tmp_path, snapshot, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with open_store(StoreSettings(data_dir=str(tmp_path))) as store:
        manifest = await publish(store, snapshot)
        monkeypatch.setattr(folder, "replace_file", full)
        assert await store.delete(manifest.key)
        assert await store.pointers(MODEL) == [Pointer(manifest.key, None)]
    assert not list(tmp_path.glob("store/*/snapshots/*"))


async def test_writes_follow_a_failover(redis_server, tmp_path):
    with RedisServer(tmp_path / "new") as new, Tripwire(redis_server.port) as address:
        async with open_store(StoreSettings(redis_url=f"{new.url.rpartition(':')[0]}:{address.port}")) as store:
            await store.heartbeat(worker_info())
            redis_server.client.replicaof("127.0.0.1", new.port)
            address.target_port = new.port
            with pytest.raises(DraftmeshError, match="read-only replica"):
                await store.heartbeat(worker_info())
            await store.heartbeat(worker_info(running=1))
            assert new.client.keys("*:worker:*")


@pytest.mark.parametrize("field", ["version", "snapshot_checksum"])
async def test_a_changed_digit_makes_a_pointer_damaged(store, place, snapshot, field):
    manifest = await publish(store, snapshot)
    value = getattr(manifest, field).encode()
    place.change(manifest, "pointer", lambda data: data.replace(value, b"0" * len(value)))
    assert await store.current(manifest.key) is None
    assert await store.has_damaged_pointer(manifest.key)


async def test_learning_anew_keeps_the_snapshot_of_a_damaged_pointer(store, place, snapshot):
    lost = await publish(store, snapshot, "learned")
    place.change(lost, "pointer", lambda data: data[:-1])
    await publish(store, snapshot, "learned")
    assert place.server.client.keys(f"*{lost.version}") if place.server else list(place.root.rglob(lost.version))
