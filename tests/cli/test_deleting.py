"""`draftmesh corpora delete`, directly in the store."""

import asyncio

from draftmesh.cli import corpora
from draftmesh.cli.store_settings import StoreOrServerSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.library import corpus_copies_folder
from tests.harness.corpora import MODEL, publish


async def test_the_copy_of_a_model_that_has_no_worker_goes_too(tmp_path):
    settings = StoreOrServerSettings(model=MODEL, data_dir=str(tmp_path))
    (snapshot := tmp_path / "snapshot").write_bytes(b"text")
    (copies := corpus_copies_folder(tmp_path, MODEL)).mkdir(parents=True)
    async with open_store(settings) as store:
        deleted, kept = [copies / (await publish(store, snapshot, name)).version for name in ("docs", "kept")]
    for copy in deleted, kept:
        copy.touch()
    await asyncio.to_thread(corpora.delete, "docs", settings=settings)
    assert (deleted.exists(), kept.exists()) == (False, True)
