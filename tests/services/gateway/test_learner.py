import msgspec
import pytest
from aiohttp import ClientSession, web

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway import learning
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.learning import LEARN_PATH, MAX_BATCH_TOKENS, Outputs
from tests.harness.processes import until
from tests.harness.scripted import ingest_app


async def test_the_newest_outputs_wait_for_an_ingest_server_that_fails(aiohttp_server, monkeypatch, tmp_path):
    monkeypatch.setattr(learning, "_SEND_INTERVAL_S", 0.01)
    batches = []

    async def learn(request):
        batches.append(msgspec.msgpack.decode(await request.read(), type=Outputs).outputs)
        return web.Response(status=503 if len(batches) < 3 else 202)

    ingest, secret = ingest_app(tmp_path)
    ingest.router.add_post(LEARN_PATH, learn)
    learner = learning.Learner(
        IngestClient(str((await aiohttp_server(ingest)).make_url("")), secret), "fingerprint", 100
    )
    outputs = [("acme", [token] * (MAX_BATCH_TOKENS // 3)) for token in range(10)]
    for output in outputs:
        learner.add(*output)
    async with ClientSession() as client, learner.sending(client):
        await until(lambda: not list(learner._unsent), "the batch to be accepted")
        learner.add("", [1, 2])
    assert batches == [outputs[-2:]] * 3 + [[("", [1, 2])]]


def test_learning_needs_an_ingest_server():
    with pytest.raises(DraftmeshError, match="--learn needs --ingest-url"):
        GatewaySettings(model="model", learn=True)
