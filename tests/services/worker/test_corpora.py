import asyncio
from array import array

import pytest
from structlog.testing import capture_logs

from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.corpora import CorpusLibrary
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from tests.harness.corpora import FINGERPRINT, MODEL, publish

OTHER_FINGERPRINT = "cd" * 32


@pytest.fixture
async def store(tmp_path):
    """A folder store that records its downloads."""
    async with open_store(StoreSettings(data_dir=str(tmp_path))) as store:
        fetch, store.fetched = store.fetch, []
        store.fetch = lambda manifest, path: store.fetched.append(manifest.version) or fetch(manifest, path)
        yield store


@pytest.fixture
def library(store, tmp_path):
    return CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path)


def snapshot(folder, tokens, fingerprint=FINGERPRINT):
    builder = CorpusBuilder(fingerprint, 100)
    builder.extend(array("i", range(tokens)))
    builder.end_document()
    builder.write(folder / "snapshot")
    return folder / "snapshot"


def sizes(library, tenant="", names=None):
    return [corpus.tokens for corpus in library.current.select(tenant, names).values()]


def copies(folder):
    return {path.name: path for path in folder.glob("corpora/*/*") if path.name != "lock"}


async def test_it_follows_replacements_and_deletions(store, library, tmp_path):
    await publish(store, snapshot(tmp_path, 5), "a")
    other = await publish(store, snapshot(tmp_path, 6), "b")
    await library.refresh()
    first = library.current
    await library.refresh()
    assert library.current is first
    assert sizes(library) == [5, 6]

    newer = await publish(store, snapshot(tmp_path, 8), "a")
    await store.delete(other.key)
    await library.refresh()
    assert sizes(library) == [8]
    assert library.versions == list(copies(tmp_path)) == [newer.version]
    assert list(next(first.select("", ["a"])["a"].iter_documents())) == [
        0,
        1,
        2,
        3,
        4,
    ]  # A step in progress may still hold the old one.


async def test_a_tenant_drafts_from_its_own_and_shared_ones_but_from_nobody_elses_outputs(store, library, tmp_path):
    for tokens, (tenant, name) in enumerate([("", "a"), ("", "b"), ("", "learned"), ("acme", "b"), ("acme", "c")], 1):
        await publish(store, snapshot(tmp_path, tokens), name, tenant=tenant, shared=True)
    await library.refresh()
    assert [sizes(library, tenant) for tenant in ("", "acme", "other")] == [[1, 2, 3], [1, 4, 5], [1, 2]]
    assert [sizes(library, "acme", names) for names in ([], ["c", "a", "c"], ["deleted since"])] == [[], [1, 5], []]
    library.current.check("acme", ["a", "c"])
    for tenant, name in [("", "c"), ("other", "c"), ("acme", "learned"), ("other", "learned")]:
        with pytest.raises(DraftmeshError, match=f"no corpus '{name}'") as refusal:
            library.current.check(tenant, ["a", name])
        assert (refusal.value.status, refusal.value.code) == (404, "corpus_not_found")


async def test_a_deleted_corpus_leaves_the_disk_even_if_it_never_loaded(store, library, tmp_path):
    manifest = await publish(store, snapshot(tmp_path, 5, OTHER_FINGERPRINT))
    await library.refresh()
    assert (sizes(library), list(copies(tmp_path))) == ([], [manifest.version])
    await store.delete(manifest.key)
    await library.refresh()
    assert not copies(tmp_path)


async def test_a_host_downloads_a_version_once(store, tmp_path):
    manifest = await publish(store, snapshot(tmp_path, 5))
    libraries = [CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path) for _ in range(3)]
    await asyncio.gather(*(library.refresh() for library in libraries))
    assert [sizes(library) for library in libraries] == [[5]] * 3
    assert store.fetched == [manifest.version]


async def test_a_damaged_local_copy_is_downloaded_again(store, library, tmp_path):
    manifest = await publish(store, snapshot(tmp_path, 5))
    await CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path).refresh()
    copies(tmp_path)[manifest.version].write_bytes(b"")
    await library.refresh()
    assert sizes(library) == [5]


@pytest.mark.parametrize("fault", ["tokenizer", "mislabelled tokenizer", "not a snapshot", "damaged", "missing"])
async def test_a_bad_version_is_reported_once_and_the_old_one_serves(store, library, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("draftmesh.shared.store.library._FIRST_RETRY_S", 600)
    await publish(store, snapshot(tmp_path, 5))
    await library.refresh()
    old = library.current
    path = snapshot(tmp_path, 6, OTHER_FINGERPRINT if "tokenizer" in fault else FINGERPRINT)
    if fault == "not a snapshot":
        path.write_bytes(bytes(4096))
    bad = await publish(store, path, fingerprint=OTHER_FINGERPRINT if fault == "tokenizer" else FINGERPRINT)
    stored = next(tmp_path.glob("store/*/snapshots/*"))
    if fault == "damaged":
        stored.write_bytes(stored.read_bytes()[:-1])
    elif fault == "missing":
        stored.unlink()

    with capture_logs() as logs:
        for _ in range(3):
            await library.refresh()
    assert library.current is old
    assert [fault.removeprefix("mislabelled ").split()[-1] in entry["cause"] for entry in logs] == [True]
    assert store.fetched.count(bad.version) <= 1
    await publish(store, snapshot(tmp_path, 7))
    await library.refresh()
    assert sizes(library) == [7]


async def test_a_version_that_failed_is_tried_again(store, library, tmp_path, monkeypatch):
    monkeypatch.setattr("draftmesh.shared.store.library._FIRST_RETRY_S", 0)
    await publish(store, snapshot(tmp_path, 5))
    stored = next(tmp_path.glob("store/*/snapshots/*"))
    hidden = stored.rename(tmp_path / "hidden")
    await library.refresh()
    assert sizes(library) == []
    hidden.rename(stored)
    await library.refresh()
    assert sizes(library) == [5]


async def test_corpora_outlast_a_redis_that_dies_and_comes_back_empty(redis_server, tmp_path):
    async with open_store(StoreSettings(redis_url=redis_server.url)) as store:
        library = CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path)
        await publish(store, snapshot(tmp_path, 5), "a")
        await library.refresh()
        redis_server.kill()
        with capture_logs() as logs:
            await library.refresh()
            await library.refresh()
        assert len(logs) == 1
        redis_server.start(empty=True)
        await publish(store, snapshot(tmp_path, 6), "b")
        await library.refresh()
        assert sizes(library) == [5, 6]
