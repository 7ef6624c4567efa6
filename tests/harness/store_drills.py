"""The cluster that the drills of ingestion and the store share: Redis, two workers, ingest and a gateway."""

import asyncio
import dataclasses
import random
import string
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import pytest
import pytest_asyncio

from draftmesh.services.ingest.publishing import publish_directly
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.services.ingest.sources import Source
from draftmesh.shared.store.base import CorpusKey
from draftmesh.shared.wire import WorkerInfo
from tests.harness.calls import answer, call, is_drafted, listed
from tests.harness.cluster import MODEL_NAME, Cluster
from tests.harness.processes import until
from tests.harness.redis import RedisServer
from tests.harness.tripwire import Tripwire

NAME = "docs"
OLD, NEW = 0, 1
"""Seeds. A drill begins with OLD's answer in the corpus."""
MAX_CORPUS_TOKENS = 2_000_000
MAX_UPLOAD_BYTES = 60_000_000
# What a publisher sends to Redis for each chunk, to commit, and once it has committed.
STAGE, COMMIT, CLEAN_UP = b"PEXPIRE", b"RENAME", b"UNLINK"


def letters(count):
    return "".join(random.Random(0).choices(string.ascii_lowercase, k=count))


_PADDING = letters(100_000)  # It makes a snapshot of several chunks.


class StoreDrill(Cluster):
    """Ingest reaches Redis through `tripwire`."""

    async def start(self, model):
        self.redis = self.enter_context(RedisServer(self.folder / "redis"))
        self.tripwire = self.enter_context(Tripwire(self.redis.port))
        direct = ["--redis-url", self.redis.url]
        relayed = ["--redis-url", f"{self.redis.url.rpartition(':')[0]}:{self.tripwire.port}"]
        limits = ["--max-corpus-tokens", MAX_CORPUS_TOKENS, "--max-upload-bytes", MAX_UPLOAD_BYTES]
        await super().start(
            workers=2, ingest=True, worker_flags=direct, gateway_flags=direct, ingest_flags=relayed + limits
        )
        self.texts = [await answer(self.gateway, seed) for seed in (OLD, NEW)]
        self._settings = BuildSettings(
            model=str(model), served_model_name=MODEL_NAME, data_dir=str(self.folder), redis_url=self.redis.url
        )

    async def upload(self, seed, status=200):
        """Replaces the corpus, through the gateway, by one that holds this seed's answer."""
        body = {"documents": [self.texts[seed], _PADDING]}
        return await call(self.gateway, "PUT", f"/v1/corpora/{NAME}", status, json=body)

    async def publish(self, seed, **settings):
        """The same straight to Redis, as `draftmesh ingest` does it. Gives the version, and waits for no worker."""
        path = self.folder / "corpus.txt"
        size = path.write_text(self.texts[seed] + _PADDING)
        sources, key = [Source(str(path), "text", path.name, size)], CorpusKey(model_name=MODEL_NAME, name=NAME)
        settings = dataclasses.replace(self._settings, **settings)
        return (await asyncio.to_thread(publish_directly, sources, key, settings, lambda _: None)).version

    async def version(self):
        return (await listed(self.gateway))[NAME]["version"]

    async def serves(self, version, seed):
        """Every worker comes to hold this version alone, and it drafts this seed's answer and not the other's."""
        await self.converged(version)
        assert [await is_drafted(self.gateway, each) for each in (OLD, NEW)] == [seed == OLD, seed == NEW]

    async def converged(self, version):
        async def holds(worker):
            async with aiohttp.request("GET", f"{worker.url}/info", headers=await self.secret_header()) as response:
                return msgspec.msgpack.decode(await response.read(), type=WorkerInfo).corpus_versions == [version]

        for worker in self.workers:
            await until(lambda worker=worker: holds(worker), f"a worker to hold {version}", timeout_s=20)

    async def uploads(self, outcome):
        return await self.ingest.metric("draftmesh_ingest_uploads_total", outcome=outcome)

    def ttls(self, kind):
        """Of Redis's `staged` or `snapshot` keys, in seconds; -1 is for ever."""
        return sorted(map(self.redis.client.ttl, self.redis.client.keys(f"*:{kind}:*")))

    @asynccontextmanager
    async def under_load(self):
        """Requests run throughout the block. Each must succeed, with the text that it has without any corpus."""

        async def client(seed):
            while True:
                last = over.is_set()
                assert await answer(self.gateway, seed) == self.texts[seed]
                if last:
                    return
                await asyncio.sleep(0.02)

        over = asyncio.Event()
        clients = asyncio.gather(client(OLD), client(NEW))
        try:
            yield
        finally:
            over.set()
            await clients


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def shared_store_drill(tiny_chat_model, tmp_path_factory):
    with StoreDrill(tmp_path_factory.mktemp("drill"), tiny_chat_model) as drill:
        await drill.start(tiny_chat_model)
        drill.old_version = None
        yield drill


@pytest.fixture
async def drill(shared_store_drill):
    """Whole again, whatever the last test did to it, and serving `old_version`."""
    drill = shared_store_drill
    await drill.heal()
    drill.redis.client.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")
    for key in drill.redis.client.keys("*:staged:*"):
        drill.redis.client.delete(key)
    if (await listed(drill.gateway)).get(NAME, {}).get("version", "") != drill.old_version:
        drill.old_version = await drill.publish(OLD)
    await drill.converged(drill.old_version)
    return drill
