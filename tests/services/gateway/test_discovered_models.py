"""A gateway with its own --model, and the further models that a folder store has workers for."""

import shutil

import msgspec
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway import discovered_models, served_model, served_models
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.ingest import app as ingest_app
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import safe_id
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.processes import until
from tests.harness.scripted import MODEL, ScriptedWorker, complete, error_of

YES = [Step(tokens=[91, 71, 85], sources=[UNDRAFTED] * 3, finish_reason="length")]


@pytest.fixture
async def mesh(start, tiny_chat_model, tmp_path, aiohttp_server, monkeypatch):
    monkeypatch.setattr(discovered_models, "_POLL_S", 0.02)
    monkeypatch.setattr(served_models, "_RETRY_FILES_S", 0.02)
    monkeypatch.setattr(served_model, "release_free_memory", lambda: None)  # A full collection is slow under pytest.
    monkeypatch.setattr("draftmesh.shared.store.base.HEARTBEAT_TTL_S", 600)  # A scripted worker sends one heartbeat.
    settings = GatewaySettings(data_dir=str(tmp_path))

    class Mesh:
        async def start(self, **flags):
            self.client, self._own = await start(model=tiny_chat_model, **flags)
            self._own.script, self.models = YES, self.client.app[MODELS]

        async def add_worker(self, name, **fields):
            worker = ScriptedWorker(YES)
            (secret := MeshSecret(settings)).guard(worker.app, lambda: worker.info.url)
            await secret.refresh(store)
            worker.server = await aiohttp_server(worker.app)
            url = str(worker.server.make_url(""))
            worker.info = msgspec.structs.replace(self._own.info, url=url, model_name=name, **fields)
            await store.heartbeat(worker.info)
            return worker

        async def remove(self, worker):
            await worker.server.close()
            await store.leave(worker.info)

        async def until_states(self, states):
            async def reached():
                cards = (await (await self.client.get("/v1/models")).json())["data"]
                return {card["id"]: card["state"] for card in cards} == {MODEL: "loaded"} | states

            await until(reached, f"the models {states}", 10)

    async with open_store(settings) as store:
        yield Mesh()


async def test_a_released_workers_model_is_opened_by_its_name(mesh, tiny_chat_model, tmp_path):
    await mesh.start()
    worker = await mesh.add_worker(name := str(tiny_chat_model))
    released = "url", "model_name", "tokenizer_fingerprint", "fingerprint", "max_model_len", "vocab_size", "page_size"
    record = msgspec.json.encode({field: getattr(worker.info, field) for field in (*released, "total_pages")})
    (tmp_path / "store" / safe_id(name) / "workers" / f"{safe_id(worker.info.url)}.json").write_bytes(record)
    await mesh.until_states({name: "loaded"})
    assert (await (await complete(mesh.client, model=name)).json())["model"] == name
    assert (await (await complete(mesh.client)).json())["model"] == MODEL
    assert len(worker.requests) == 1


async def test_a_workers_chat_template_applies_to_its_model_alone(mesh, tiny_chat_model, tmp_path):
    (tmp_path / "short.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}!")
    await mesh.start()
    await mesh.add_worker("other", model_source=str(tiny_chat_model), chat_template=str(tmp_path / "short.jinja"))
    await mesh.until_states({"other": "loaded"})
    for model, count in ("other", len("Hi!")), (MODEL, len("<user\nHi><assistant\n")):
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
        assert (await (await mesh.client.post("/tokenize", json=body)).json())["count"] == count


async def test_missing_files_harm_only_their_model_and_are_tried_again(mesh, tiny_chat_model, tmp_path):
    await mesh.start()
    await mesh.add_worker("other", model_source=str(tmp_path / "later"))
    await mesh.until_states({"other": "unavailable"})
    status, error = await error_of(await complete(mesh.client, model="other"))
    assert (status, str(tmp_path / "later") in error["message"]) == (503, True)
    assert (await complete(mesh.client)).status == (await mesh.client.get("/health")).status == 200
    shutil.copytree(tiny_chat_model, tmp_path / "copy").rename(tmp_path / "later")
    await mesh.until_states({"other": "loaded"})


async def test_a_name_may_pass_to_another_model_and_is_forgotten_at_last(mesh, tiny_chat_model, smollm, monkeypatch):
    await mesh.start()
    first = await mesh.add_worker("other", model_source=str(tiny_chat_model))
    await mesh.until_states({"other": "loaded"})
    await mesh.remove(first)
    await mesh.until_states({})
    await until(lambda: mesh.models.find("other").is_closed, "the tokenizer to be dropped")
    assert (await complete(mesh.client, model="other")).status == 503

    files = open_model(str(smollm))
    fields = {"tokenizer_fingerprint": files.tokenizer_fingerprint, "vocab_size": files.config["vocab_size"]}
    second = await mesh.add_worker("other", model_source=str(smollm), **fields)
    await mesh.until_states({"other": "loaded"})
    assert (await complete(mesh.client, model="other")).status == 200
    assert len(second.requests[0].prompt_ids) == 1

    monkeypatch.setattr(discovered_models, "FORGET_WORKER_S", 0)
    await mesh.remove(second)
    await until(lambda: not mesh.models.get("other"), "the model to be forgotten")
    assert 'model_name="other"' not in await (await mesh.client.get("/metrics")).text()


async def test_only_model_keeps_a_gateway_to_its_own(mesh, start, tiny_chat_model, tmp_path, aiohttp_server):
    await mesh.start()
    await mesh.add_worker("other", model_source=str(tiny_chat_model))
    await mesh.until_states({"other": "loaded"})
    ingest = await aiohttp_server(ingest_app.create_app(IngestSettings(data_dir=str(tmp_path))))
    flags = {"only_model": True, "ingest_url": str(ingest.make_url(""))}
    [client] = await start(workers=0, model=tiny_chat_model, fingerprint="not waited for", **flags)
    await until(client.app[MODELS].default.pool.ready, "the second gateway to have read the store")
    assert (await complete(client, model="other")).status == 404
    for path in "/v1/corpora", "/v1/heads":
        for model, status in ("other", 404), (MODEL, 200), (str(tiny_chat_model), 200):
            assert (await client.get(path, params={"model": model})).status == status


def test_the_flags_of_a_model_need_one():
    with pytest.raises(DraftmeshError, match="--worker-url applies to the gateway's own model, so give --model too"):
        GatewaySettings(worker_url=("http://127.0.0.1:1",))
