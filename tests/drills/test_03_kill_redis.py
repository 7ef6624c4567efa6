"""Redis is killed just after an upload, and comes back with its data, then without. Nothing is lost."""

import pytest

from tests.harness.calls import call, listed
from tests.harness.processes import until, until_healthy
from tests.harness.store_drills import NAME, NEW, OLD

pytestmark = pytest.mark.timeout(120)


async def test_the_version_survives_and_uploads_recover_unaided(drill):
    async def ingest_is_unready():
        return not await drill.ingest.healthy()

    drill.redis.client.config_set("appendfsync", "always")  # Before 7.2, a publisher cannot wait for the disk.
    failed = await drill.uploads("failed")
    async with drill.under_load():
        version = await drill.publish(NEW)
        drill.redis.kill()
        await until(ingest_is_unready, "ingest to miss Redis")
        assert "Redis at" in (await drill.upload(OLD, 503))["error"]["message"]
        assert await drill.uploads("failed") == failed + 1

        drill.redis.start()
        await until_healthy(drill.ingest)
        assert await drill.version() == version
        await drill.converged(version)

        drill.redis.kill()
        drill.redis.start(empty=True)
        appended = await call(drill.gateway, "POST", f"/v1/corpora/{NAME}/append", json={"documents": ["more"]})
        assert (appended["documents"], list(await listed(drill.gateway))) == (2, [NAME])
    await drill.serves(appended["version"], NEW)
    await drill.serves((await drill.upload(OLD))["version"], OLD)
