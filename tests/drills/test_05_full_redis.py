"""Redis is full, or may evict. The upload fails with the reason, the live version is whole, and nothing is left."""

import pytest

from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from tests.harness.cluster import MODEL_NAME
from tests.harness.store_drills import NEW, OLD, STAGE

pytestmark = pytest.mark.timeout(120)


async def nothing_is_lost(drill):
    assert drill.ttls("staged") == []
    async with open_store(StoreSettings(redis_url=drill.redis.url)) as store:
        (live,) = await store.corpora(MODEL_NAME)
        await store.fetch(live, drill.folder / "copy")
        assert len(await store.workers(MODEL_NAME)) == 2
    assert live.version == drill.old_version
    await drill.serves(drill.old_version, OLD)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [(("maxmemory", 1), "raise its maxmemory"), (("maxmemory-policy", "allkeys-lru"), "set it to noeviction")],
    ids=["full", "evicting"],
)
async def test_before_the_upload(drill, setting, advice):
    failed = await drill.uploads("failed")
    drill.redis.client.config_set(*setting)
    assert advice in (await drill.upload(NEW, 503))["error"]["message"]
    assert await drill.uploads("failed") == failed + 1
    await nothing_is_lost(drill)


async def test_between_two_chunks(drill):
    async with drill.tripwire.holding(STAGE, drill.upload(NEW, 503), skip=1) as upload:
        assert len(drill.ttls("staged")) == 1
        drill.redis.client.config_set("maxmemory", 1)
    assert "is full" in (await upload)["error"]["message"]
    await nothing_is_lost(drill)
