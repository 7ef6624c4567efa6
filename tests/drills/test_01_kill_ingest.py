"""Ingest is killed at each step of an upload. Workers hold the old version or the new, and the uploader is told."""

import asyncio

import pytest

from draftmesh.shared.store.base import STAGING_TTL_S
from tests.harness.calls import call, put
from tests.harness.processes import until
from tests.harness.store_drills import CLEAN_UP, COMMIT, MAX_CORPUS_TOKENS, NAME, NEW, OLD, STAGE, letters
from tests.harness.usage import children, resident_mib

pytestmark = pytest.mark.timeout(120)


async def recover(drill, upload):
    assert "ingest server does not answer" in (await upload)["error"]["message"]
    await drill.ingest.restart()
    return await drill.version()


async def test_while_the_body_arrives(drill):
    async def body():
        yield b"The first half"
        await drill.ingest.until_metric("draftmesh_ingest_uploads_running", 1)
        drill.ingest.kill()
        yield b" and the second."

    upload = call(drill.gateway, "PUT", f"/v1/corpora/{NAME}", 503, data=body(), headers={"Content-Type": "text/plain"})
    assert await recover(drill, upload) == drill.old_version
    await drill.serves(drill.old_version, OLD)


async def test_while_it_builds_and_the_build_ends_with_it(drill):
    scratch = drill.folder / "data" / "scratch"
    earlier = set(scratch.glob("*/snapshot"))
    upload = asyncio.create_task(put(drill.gateway, NAME, letters(MAX_CORPUS_TOKENS), status=503))
    (builder,) = await until(lambda: children(drill.ingest.process.pid), "the build to begin")
    await drill.ingest.until_metric("draftmesh_ingest_uploads_running", 1)
    drill.ingest.kill()
    await until(lambda: not resident_mib(builder), "the build to end")
    assert set(scratch.glob("*/snapshot")) == earlier
    assert await recover(drill, upload) == drill.old_version
    await drill.serves(drill.old_version, OLD)


@pytest.mark.parametrize(("marker", "skip"), [(STAGE, 1), (COMMIT, 0)], ids=["after one chunk", "after all"])
async def test_before_the_commit(drill, marker, skip):
    async with drill.tripwire.holding(marker, drill.upload(NEW, 503), skip=skip, deliver=False) as upload:
        drill.ingest.kill()
    assert await recover(drill, upload) == drill.old_version
    (ttl,) = drill.ttls("staged")
    assert 0 < ttl <= STAGING_TTL_S
    await drill.serves(drill.old_version, OLD)


async def test_after_the_commit(drill):
    async with drill.tripwire.holding(CLEAN_UP, drill.upload(NEW, 503), deliver=False) as upload:
        drill.ingest.kill()
    await drill.serves(await recover(drill, upload), NEW)
    assert drill.ttls("staged") == []
