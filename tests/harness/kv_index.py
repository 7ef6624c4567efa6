"""kv-index in the test's own process, on real sockets."""

import pytest

from draftmesh.services.kv_index import stream, subscriber
from draftmesh.services.kv_index.app import create_app
from draftmesh.services.kv_index.settings import KvIndexSettings
from tests.harness.processes import metric_value, until


class Index:
    def __init__(self, client):
        self.client = client

    async def scores(self, tokens, model="m", **fields):
        response = await self.client.post("/v1/score", json={"model": model, "token_ids": list(tokens), **fields})
        assert response.status == 200
        return (await response.json())["scores"]

    async def comes_to(self, tokens, expected, **fields):
        async def reached():
            return await self.scores(tokens, **fields) == expected

        await until(reached, f"the scores {expected}", timeout_s=20)

    async def metric(self, name, **labels):
        return metric_value(await (await self.client.get("/metrics")).text(), f"draftmesh_kv_{name}", **labels)


@pytest.fixture
def kv_index(aiohttp_client, monkeypatch, tmp_path):
    """Starts the service in this process, with blocks of 4 tokens and less patience."""
    monkeypatch.setattr(subscriber, "GRACE_S", 1.0)
    monkeypatch.setattr(stream, "_REPLY_TIMEOUT_MS", 1000)

    async def start(*connect, **settings):
        settings = KvIndexSettings(connect=connect, **{"block_size": 4, "data_dir": str(tmp_path)} | settings)
        return Index(await aiohttp_client(create_app(settings)))

    return start
