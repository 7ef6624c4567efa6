"""Heads in both stores, and the worker's library that follows them."""

import asyncio
import shutil
import stat
import threading
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker import heads as worker_heads
from draftmesh.services.worker.heads import HeadLibrary
from draftmesh.shared.head_file import WRONG_MODEL
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import HEAD_CHANGED
from draftmesh.shared.store.heads import HEAD_DELETED, HEAD_SHARED, TenantHeads
from tests.harness.corpora import MODEL, publish, worker_info
from tests.harness.heads import SIGNATURE, head_path, publish_head, random_signature
from tests.harness.redis import RedisServer

HEAD_BYTES = 1 << 28


class Mesh:
    """One store, with a head's `training_tokens` as its label."""

    def __init__(self, store, server, folder):
        self.store, self.server, self.folder = store, server, folder
        self.loads = []

    def heads(self, tenant=""):
        return TenantHeads(self.store, MODEL, tenant)

    def file(self, label=0, signature=SIGNATURE):
        return head_path(self.folder, signature, f"head-{label}", training_tokens=label)

    async def publish(self, tenant, label, signature=SIGNATURE, **options):
        return await publish_head(self.heads(tenant), self.file(label, signature), **options)

    async def labels(self, tenant=""):
        return [head.training_tokens for head in (await self.heads(tenant).list()).data]

    async def worker(self, host="host", room=10):
        library = HeadLibrary(self.store, MODEL, SIGNATURE, self.folder / host, self._load, room * HEAD_BYTES)
        await library.refresh()
        return library

    def _load(self, file):
        assert threading.current_thread() is not threading.main_thread()
        self.loads.append(file.record.training_tokens)
        return SimpleNamespace(label=file.record.training_tokens, size_bytes=HEAD_BYTES)

    def stored_files(self):
        if self.server:
            return self.server.client.keys("*:heads:snapshot:*")
        return list(self.folder.glob("store/*/heads/snapshots/*"))

    def lose_everything(self):
        self.server.client.flushall() if self.server else shutil.rmtree(self.folder / "store")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        server.client.config_set("appendonly", "no")  # Each publication would wait a second for the disk.
        yield server


@pytest.fixture(params=["folder", "redis"])
async def mesh(request, tmp_path):
    if server := request.param == "redis" and request.getfixturevalue("server"):
        server.client.flushall()
    async with open_store(StoreSettings(data_dir=str(tmp_path), redis_url=server.url if server else None)) as store:
        yield Mesh(store, server, tmp_path)


async def drafts_from(library, *tenants):
    await library.refresh()
    return [(head := library.current.select(tenant)) and head.label for tenant in tenants]


async def refusal(call):
    with pytest.raises(DraftmeshError) as caught:
        await call
    return caught.value.code or caught.value.status


def keep_example(library, tenant):
    (path := library.folders.open(tenant, library.generation(tenant)) / "example").write_text("private")
    return path


async def test_of_publishers_that_race_one_wins(mesh):
    first = await mesh.publish("", 1)
    racing = [mesh.heads().publish(mesh.file(label), generation="", replaces=first.version) for label in (2, 3, 4)]
    results = await asyncio.gather(*racing, return_exceptions=True)
    [winner] = [result for result in results if not isinstance(result, Exception)]
    assert [result.code for result in results if result is not winner] == [HEAD_CHANGED] * 2
    assert await mesh.labels() == [winner.training_tokens]
    await mesh.heads().download(mesh.folder / "copy")
    assert (mesh.folder / "copy").read_bytes() == (mesh.folder / f"head-{winner.training_tokens}").read_bytes()


async def test_heads_and_corpora_do_not_see_each_other(mesh, snapshot):
    await mesh.publish("", 1)
    corpus = await publish(mesh.store, snapshot, "head")
    assert (await mesh.store.corpora(MODEL), await mesh.store.every_key()) == ([corpus], [corpus.key])
    await mesh.store.delete(corpus.key)
    assert [(head.training_tokens, head.damaged) for head in (await mesh.heads().list()).data] == [(1, False)]


async def test_a_head_is_private_until_shared_and_a_tenants_own_wins(mesh):
    await mesh.publish("", 1)
    await mesh.publish("ann", 2)
    library = await mesh.worker()
    assert await drafts_from(library, "", "ann", "bob") == [1, 2, None]
    assert [await mesh.labels(tenant) for tenant in ("", "ann", "bob")] == [[1], [2], []]

    await mesh.heads().share(True)
    assert await drafts_from(library, "", "ann", "bob") == [1, 2, 1]
    assert [await mesh.labels(tenant) for tenant in ("", "ann", "bob")] == [[1], [2, 1], [1]]
    assert await refusal(mesh.heads("bob").download(mesh.folder / "copy")) == "head_not_found"
    assert await refusal(mesh.heads("ann").share(True)) == await refusal(mesh.publish("ann", 3, shared=True)) == 403
    assert not (await mesh.heads("bob").delete()).deleted

    before = library.current
    assert (await drafts_from(library, "bob"), library.current) == ([1], before)
    await mesh.heads().share(False)
    assert await drafts_from(library, "", "ann", "bob") == [1, 2, None]
    assert sorted(mesh.loads) == [1, 2]


async def test_sharing_is_never_inherited_and_traffic_displaces_no_shared_head(mesh):
    await mesh.publish("", 1, shared=True)
    library = await mesh.worker()
    assert await refusal(mesh.publish("", 2, from_traffic=True)) == HEAD_SHARED
    await mesh.publish("", 3)
    assert await drafts_from(library, "", "bob") == [3, None]
    assert await refusal(mesh.publish("", 4, from_traffic=True, shared=True)) == 400
    assert (await mesh.publish("", 5, from_traffic=True)).from_traffic
    assert await drafts_from(library, "", "bob") == [5, None]


@pytest.mark.parametrize("had_head", [False, True])
async def test_a_run_that_began_before_a_deletion_cannot_publish(mesh, had_head):
    heads = mesh.heads("ann")
    if had_head:
        await mesh.publish("ann", 1)
    for _ in range(2):
        began = (await heads.list()).generation
        assert (await heads.delete()).deleted == had_head
        assert await refusal(heads.publish(mesh.file(2), generation=began, replaces=None)) == HEAD_DELETED
        assert (await mesh.labels("ann"), mesh.stored_files()) == ([], [])
        had_head = False
    later = await mesh.publish("ann", 3)
    assert await refusal(heads.publish(mesh.file(2), generation=began, replaces=later.version)) == HEAD_DELETED
    assert await mesh.labels("ann") == [3]


@pytest.mark.parametrize("had_head", [False, True])
async def test_a_deletion_reaches_the_examples_of_every_worker(mesh, had_head):
    if had_head:
        await mesh.publish("", 1)
    live, down = await mesh.worker("live"), await mesh.worker("down")
    examples = [keep_example(library, tenant) for tenant in ("", "bob") for library in (live, down)]
    assert stat.S_IMODE(examples[0].parent.stat().st_mode) == 0o700

    deletion = await mesh.heads().delete()
    assert await drafts_from(live, "") == [None]
    assert (live.generation(""), live.recent_deletions) == (deletion.generation, [deletion.generation])
    assert [path.exists() for path in examples] == [False, True, True, True]

    newer, head = keep_example(live, ""), await mesh.publish("", 2)
    await mesh.heads().share(True)
    assert await drafts_from(live, "") == await drafts_from(await mesh.worker("down"), "") == [2]
    assert [path.exists() for path in (*examples, newer)] == [False, False, True, True, True]
    assert {path.name for path in mesh.folder.glob("*/heads/*/*")} == {"lock", head.version}


async def test_a_deleted_head_goes_even_if_its_successor_is_refused(mesh):
    await mesh.publish("", 1)
    library = await mesh.worker()
    await mesh.publish("", 2, random_signature(1))
    with capture_logs() as logs:
        assert await drafts_from(library, "") == [1]
    assert [("another model" in log["cause"]) for log in logs if log["event"] == "head refused"] == [True]
    await mesh.heads().delete()
    await mesh.publish("", 3, random_signature(1))
    assert await drafts_from(library, "") == [None]


async def test_a_head_that_the_live_workers_would_refuse_replaces_nothing(mesh):
    await mesh.store.heartbeat(worker_info(signature=SIGNATURE))
    await mesh.publish("", 1)
    assert await refusal(mesh.publish("", 2, random_signature(1))) == WRONG_MODEL
    assert await mesh.labels() == [1]


async def test_a_worker_restores_heads_and_deletions_that_the_store_has_lost(mesh):
    down = await mesh.worker("down")
    stale = keep_example(down, "ann")
    generations = [(await mesh.heads(tenant).delete()).generation for tenant in ("", "ann")]
    await mesh.publish("", 1, shared=True)
    await mesh.publish("bob", 2)
    library = await mesh.worker(room=1)
    kept = keep_example(library, "ann")

    mesh.lose_everything()
    await library.refresh()
    assert [await mesh.labels(tenant) for tenant in ("ann", "bob")] == [[1], [2, 1]]
    assert [(await mesh.heads(tenant).list()).generation for tenant in ("", "ann")] == generations
    await mesh.worker("down")
    assert (stale.exists(), kept.exists()) == (False, True)


async def test_a_worker_repairs_a_damaged_file_in_the_store(mesh):
    await mesh.publish("", 1)
    library, [place] = await mesh.worker(), mesh.stored_files()
    mesh.server.client.hset(place, 0, b"junk") if mesh.server else place.write_bytes(b"junk")
    with pytest.raises(DraftmeshError, match="of the head is damaged in the store; train or import it again"):
        await mesh.heads().download(mesh.folder / "copy")
    await library.refresh()
    assert await drafts_from(await mesh.worker("new"), "") == [1]


async def test_no_example_is_deleted_while_the_store_cannot_be_read(mesh):
    await mesh.heads().delete()
    example = keep_example(await mesh.worker(), "")
    mesh.server.client.set("draftmesh:layout", 9) if mesh.server else (mesh.folder / "store/layout").write_text("9")
    library = HeadLibrary(mesh.store, MODEL, SIGNATURE, mesh.folder / "host", None, 0)
    assert await refusal(library.refresh()) == 503
    assert (example.exists(), library.generation("")) == (True, None)


async def test_memory_goes_to_the_heads_that_are_in_use(mesh, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now_s, now_s=0)
    monkeypatch.setattr(worker_heads, "time", clock)
    library, tenants = await mesh.worker(room=2), ["ann", "bob", "cy"]
    for label, tenant in enumerate(tenants, 1):
        await mesh.publish(tenant, label)
        await library.refresh()
    assert await drafts_from(library, *tenants) == [1, 2, None]

    for tenant in "ann", "cy":
        clock.now_s += 1
        library.note_request(tenant)
    assert await drafts_from(library, *tenants) == [1, None, 3]
    library.note_request("bob")
    loads = len(mesh.loads)
    assert (await drafts_from(library, *tenants), len(mesh.loads)) == ([1, None, 3], loads)

    clock.now_s += 2 * worker_heads.IN_USE_S
    library.note_request("bob")
    assert await drafts_from(library, *tenants) == [None, 2, 3]
    await mesh.publish("bob", 4)
    assert await drafts_from(library, *tenants) == [None, 4, 3]
    await mesh.heads("cy").delete()
    assert await drafts_from(library, *tenants) == [1, 4, None]
    assert sum(library.memory_bytes.values()) == 2 * HEAD_BYTES
