"""Any mix of real services, and a real Redis, on free ports.

Starting processes takes most of a test's time. Share a cluster with `start_module_cluster` where you can, and call
`heal` between tests that harm it. Name a slow file in speed.py, so that it starts early.
"""

from contextlib import ExitStack

import pytest

from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.tenants import key_header
from tests.harness.processes import Service, until_healthy
from tests.harness.redis import RedisServer

MODEL_NAME = "tiny"
# A draft of fixed size, so that what is accepted does not depend on how busy the machine is.
_WORKER_FLAGS = ["--threads", 1, "--fixed-draft", "--draft-tokens", 15]


class Cluster(ExitStack):
    """`start` it once; `add` more at any time. On exit all of it ends, whether running, frozen or dead."""

    def __init__(self, folder, model):
        super().__init__()
        self.folder = folder
        self.flags = ["--model", model, "--served-model-name", MODEL_NAME, "--data-dir", folder / "data"]
        """What a command needs to join the cluster."""
        self.services, self.workers = [], []
        self.redis = self.ingest = self.kv_index = self.gateway = None

    def __exit__(self, *failure):
        for service in self.services:  # Stopping them in turn would wait for each to drain, or for a frozen Redis.
            service.kill()
        return super().__exit__(*failure)

    async def start(
        self,
        *,
        workers=1,
        redis=False,
        ingest=False,
        kv_index=False,
        worker_flags=(),
        ingest_flags=(),
        gateway_flags=(),
    ):
        """Starts the given services and a gateway, and returns when the gateway routes to every worker."""
        if redis:
            self.redis = self.enter_context(RedisServer(self.folder / "redis"))
            self.flags += ["--redis-url", self.redis.url]
        defaults = [] if "--draft-tokens" in worker_flags else _WORKER_FLAGS
        self.workers = [self.add("worker", *defaults, *worker_flags) for _ in range(workers)]
        if ingest:
            self.ingest = self.add("ingest-server", *ingest_flags)
            gateway_flags = [*gateway_flags, "--ingest-url", self.ingest.url]
        if kv_index:
            self.kv_index = self.add("kv-index")
            gateway_flags = [*gateway_flags, "--kv-index-url", self.kv_index.url]
        self.gateway = self.add("gateway", *gateway_flags)
        await self.ready()
        return self

    def add(self, command, *flags):
        """Starts `draftmesh COMMAND`, and does not wait for it."""
        self.services.append(self.enter_context(Service(self.folder, command, *self.flags, *flags)))
        return self.services[-1]

    async def ready(self):
        await until_healthy(*self.services)
        await self.gateway.until_metric("draftmesh_workers_ready", len(self.workers))

    async def secret_header(self):
        """Returns the header that a direct call to a worker or the ingest server needs."""
        async with open_store(
            StoreSettings(data_dir=str(self.folder / "data"), redis_url=self.redis and self.redis.url)
        ) as store:
            return key_header(await store.secret("0" * 64))

    async def heal(self):
        """Thaws what is frozen and starts what is dead, so that the next test can share the cluster."""
        for part in filter(None, [self.redis, *self.services]):
            part.thaw()
            if part.process.poll() is not None:
                part.kill()
                part.start()
        await self.ready()


def _clusters(tmp_path_factory, model):
    with ExitStack() as stack:
        yield lambda **mix: stack.enter_context(Cluster(tmp_path_factory.mktemp("cluster"), model)).start(**mix)


@pytest.fixture
def start_cluster(tiny_chat_model, tmp_path_factory):
    """`await start_cluster(workers=2, redis=True)` gives a `Cluster` that ends with the test."""
    yield from _clusters(tmp_path_factory, tiny_chat_model)


@pytest.fixture(scope="module")
def start_module_cluster(tiny_chat_model, tmp_path_factory):
    """Like `start_cluster`, for a fixture that a module's tests share."""
    yield from _clusters(tmp_path_factory, tiny_chat_model)
