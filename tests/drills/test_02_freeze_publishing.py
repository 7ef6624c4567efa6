"""A publisher or Redis freezes in the middle of an upload. The pointer never goes back, and one version results."""

import asyncio

import pytest

from tests.harness.store_drills import COMMIT, NEW, OLD, STAGE

pytestmark = pytest.mark.timeout(120)
REDIS_FREEZE_S = 7  # Past the client's timeout, so that the commit is sent twice, and past the heartbeats' expiry.


async def test_a_frozen_publisher_cannot_undo_a_later_one(drill):
    refused = await drill.uploads("refused")
    async with drill.tripwire.holding(STAGE, drill.upload(OLD, 409)) as upload:
        drill.ingest.freeze()
    later = await drill.publish(NEW)
    drill.ingest.thaw()
    assert (await upload)["error"]["code"] == "corpus_changed"
    assert await drill.uploads("refused") == refused + 1
    assert await drill.version() == later
    assert drill.ttls("staged") == []
    await drill.serves(later, NEW)


async def test_a_frozen_redis_yields_one_version(drill):
    published = await drill.uploads("published")
    async with drill.under_load():
        async with drill.tripwire.holding(COMMIT, drill.upload(NEW)) as upload:
            drill.redis.freeze()
        await asyncio.sleep(REDIS_FREEZE_S)
        drill.redis.thaw()
        version = (await upload)["version"]
    assert await drill.uploads("published") == published + 1
    assert await drill.version() == version
    assert drill.ttls("snapshot").count(-1) == 1
    assert drill.ttls("staged") == []
    await drill.serves(version, NEW)
