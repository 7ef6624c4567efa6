"""A gateway under a scripted launcher, whose models load only when the test lets them."""

import asyncio
import gc
import json
import weakref
from types import SimpleNamespace

import anthropic
import msgspec
import openai
import pytest
from aiohttp import web
from msgspec.structs import replace

from draftmesh.services.gateway import request_log, served_model
from draftmesh.services.gateway.api import sse
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.app import create_app
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.launcher_api import LAUNCHER, SOCKET_PATH, Acquire, Call, Offer, Release, Reply, Update
from draftmesh.shared.model_files import open_model
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.wire import UNDRAFTED, Step, WorkerInfo
from tests.harness.processes import metric_value, until
from tests.harness.scripted import SECRET, ScriptedWorker, complete, error_of

HELLO = [{"role": "user", "content": "Hello"}]
YES = [Step(tokens=[91, 71, 85], sources=[UNDRAFTED] * 3, finish_reason="length")]
TENANT_KEY, ADMIN_KEY = "tenant-key-0123456789", "admin-key-0123456789"


class ScriptedLauncher:
    def __init__(self, offers, start_worker):
        self.offers = {offer.name: offer for offer in offers}
        self.workers, self.calls, self.leases = {}, [], set()
        self.may_load, self.refusal = asyncio.Event(), None
        self.may_load.set()
        self.app = web.Application()
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get(SOCKET_PATH, self._serve)
        self._start_worker = start_worker

    async def change(self, name, **fields):
        self.offers[name] = replace(self.offers[name], **fields)
        await self._send(Update(list(self.offers), [self.offers[name]]))

    async def _send(self, event):
        await self._socket.send_bytes(msgspec.json.encode(event))

    async def _health(self, request):
        return web.Response()

    async def _serve(self, request):
        self._socket = web.WebSocketResponse()
        await self._socket.prepare(request)
        await self._send(Update(list(self.offers), list(self.offers.values())))
        async with asyncio.TaskGroup() as tasks:
            async for message in self._socket:
                self.calls.append(call := msgspec.json.decode(message.data, type=Call))
                tasks.create_task(self._answer(call))
        return self._socket

    async def _answer(self, call):
        if isinstance(call, Release):
            self.leases.discard(call.id)
            return
        if isinstance(call, Acquire):
            if call.model == "too large":
                await self._send(Reply(call.id, "It needs 9 GiB.", 400, "model_too_large"))
                return
            self.leases.add(call.id)
            if self.offers[call.model].state == "unloaded":
                await self.change(call.model, state="loading")
                await self.may_load.wait()
                if self.refusal:
                    await self.change(call.model, state="unloaded")
                    await self._send(Reply(call.id, self.refusal, 503))
                    return
                worker = self.workers[call.model] = await self._start_worker(call.model)
                await self.change(call.model, state="loaded", worker_urls=(worker.info.url,))
        await self._send(Reply(call.id))


@pytest.fixture
def start(tiny_chat_model, tmp_path, aiohttp_server, aiohttp_client, monkeypatch):
    monkeypatch.setattr(served_model, "release_free_memory", lambda: None)  # A full collection is slow under pytest.
    common = {"data_dir": str(tmp_path), "mesh_secret": SECRET}
    secret, path = MeshSecret(GatewaySettings(**common)), str(tiny_chat_model)
    fingerprint = open_model(path).tokenizer_fingerprint

    async def start_worker(name):
        worker = ScriptedWorker(YES)
        secret.guard(worker.app, lambda: worker.info.url)
        url = str((await aiohttp_server(worker.app)).make_url(""))
        sizes = {"max_model_len": 200, "vocab_size": 259, "page_size": 16, "total_pages": 8}
        worker.info = WorkerInfo(url=url, model_name=name, tokenizer_fingerprint=fingerprint, fingerprint="", **sizes)
        return worker

    async def start(*others, **flags):
        offers = [Offer(name=name, path=path, context=200, memory_bytes=1000) for name in ("a", "b")]
        launcher = ScriptedLauncher([*offers, *others], start_worker)
        secret.guard(launcher.app, lambda: LAUNCHER)
        launcher_url = str((await aiohttp_server(launcher.app)).make_url(""))
        client = await aiohttp_client(create_app(GatewaySettings(launcher_url=launcher_url, **common, **flags)))
        return SimpleNamespace(client=client, launcher=launcher, models=client.app[MODELS], url=client.make_url(""))

    return start


async def states(client):
    return {card["id"]: card["state"] for card in (await (await client.get("/v1/models")).json())["data"]}


async def metric(client, name, **labels):
    return metric_value(await (await client.get("/metrics")).text(), f"draftmesh_{name}", **labels)


async def test_a_model_takes_memory_only_while_it_is_loaded(start):
    mesh = await start()
    client, launcher, model = mesh.client, mesh.launcher, mesh.models.find("a")
    assert (await client.get("/health")).status == (await client.post("/flush_cache")).status == 200
    card = await (await client.get("/v1/models/a")).json()
    assert (card["task"], card["state"], card["max_model_len"]) == ("generate", "unloaded", 200)
    assert all(each.is_closed for each in mesh.models)

    for loads in 1, 2:
        assert (await (await complete(client, model="a")).json())["choices"][0]["text"] == "yes"
        await until(lambda: not launcher.leases, "the lease to end")
        assert await states(client) == {"a": "loaded", "b": "unloaded"}
        assert (await client.post("/flush_cache")).status == 200
        assert (len(launcher.workers["a"].requests), launcher.workers["a"].flushes) == (1, 1)
        assert await metric(client, "model_memory_bytes") == 1000
        encoder = weakref.ref(model.encoder)
        await launcher.change("a", state="unloaded", worker_urls=())
        await until(lambda: model.is_closed, "the model to close")
        for name in "loads_total", "unloads_total", "load_seconds_count":
            assert await metric(client, f"model_{name}", model_name="a") == loads
    gc.collect()
    assert encoder() is None
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith(("probing", "finding"))]
    assert await metric(client, "model_state", state="unloaded") == 2
    assert await metric(client, "generation_tokens_total", model_name="a") == 6
    assert await metric(client, "generation_tokens_total", model_name="b") == 0


async def test_which_model_a_request_means(start):
    client = (await start(Offer(name="ollama:Vectors", path="/absent", task="embed"))).client
    for fields, status, message in [
        ({}, 400, "Several models are served here; set `model` to 'a' or 'b'."),
        ({"model": "c"}, 404, "The model 'c' is not served here; use 'a' or 'b'."),
        ({"model": "vectors:latest"}, 400, "The model 'ollama:Vectors' is for embeddings, at /v1/embeddings, and not"),
    ]:
        found, error = await error_of(await complete(client, **fields))
        assert (found, error["param"], error["message"][: len(message)]) == (status, "model", message)
    assert set((await states(client)).values()) == {"unloaded"}
    assert await metric(client, "http_responses_total", model_name="", status="404") == 1


async def test_a_model_with_broken_files_harms_no_other(start, tmp_path):
    mesh = await start(Offer(name="broken", path=str(tmp_path / "absent")))
    for _ in range(2):
        status, error = await error_of(await complete(mesh.client, model="broken"))
        assert (status, error["code"]) == (503, "model_unreadable")
        assert "absent" in error["message"]
    assert len([call for call in mesh.launcher.calls if isinstance(call, Acquire)]) == 1
    assert (await complete(mesh.client, model="b")).status == (await mesh.client.get("/health")).status == 200


async def test_a_refused_request_reads_no_tokenizer(start, tiny_chat_model, monkeypatch):
    mesh, opened = await start(Offer(name="too large", path=str(tiny_chat_model))), []
    monkeypatch.setattr(served_model.ServedModel, "open", lambda model, *_: opened.append(model.name))
    status, error = await error_of(await complete(mesh.client, model="too large"))
    assert (status, error["code"], opened) == (400, "model_too_large", [])


async def test_a_log_that_cannot_be_written_is_no_fault_of_the_model(start, tmp_path, monkeypatch):
    monkeypatch.setattr(request_log, "_WRITE_INTERVAL_S", 1000)
    mesh = await start(request_log=str(tmp_path / "log"))
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    assert (await complete(mesh.client, model="a")).status == 200
    await mesh.launcher.change("a", state="unloaded", worker_urls=())
    await until(lambda: mesh.models.find("a").is_closed, "the model to close")
    assert mesh.models.find("a").failure is None


async def test_a_client_that_leaves_during_the_load_holds_nothing(start):
    mesh = await start()
    mesh.launcher.may_load.clear()
    waiting = asyncio.ensure_future(complete(mesh.client, model="a"))
    await until(lambda: mesh.launcher.leases, "the lease")
    assert (await states(mesh.client))["a"] == "loading"
    waiting.cancel()
    await until(lambda: not (mesh.launcher.leases or mesh.models.find("a").users), "the lease to end")
    mesh.launcher.may_load.set()
    assert (await complete(mesh.client, model="b")).status == 200


STREAMS = {
    "/v1/chat/completions": ({"messages": HELLO}, b": keep-alive", b'data: {"error":{'),
    "/v1/completions": ({"prompt": "Hello"}, b": keep-alive", b'data: {"error":{'),
    "/infill": ({"input_prefix": "a", "input_suffix": "b"}, b": keep-alive", b'data: {"error":{'),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 9}, b"event: ping", b'data: {"type":"error"'),
    "/v1/responses": ({"input": "Hello"}, b"event: response.in_progress", b'data: {"type":"response.failed"'),
    "/api/chat": ({"messages": HELLO}, b'{"model":', b'{"error":"'),
}


async def test_every_stream_is_kept_alive_and_told_of_a_failed_load(start, monkeypatch):
    mesh = await start()
    mesh.launcher.refusal = "It does not fit."
    for path, (fields, _, _) in STREAMS.items():  # Before the first keep-alive, an error keeps its status.
        assert (await mesh.client.post(path, json=fields | {"model": "a", "stream": True})).status == 503
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    for path, (fields, ping, failure) in STREAMS.items():
        mesh.launcher.may_load.clear()
        lines = []
        async for line in (await mesh.client.post(path, json=fields | {"model": "a", "stream": True})).content:
            lines.append(line)
            if sum(each.startswith(ping) for each in lines) == 2:
                mesh.launcher.may_load.set()
        assert [line.startswith(failure) for line in lines if b"It does not fit." in line] == [True], path


async def test_the_sdks_read_an_answer_that_follows_keep_alives(start, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    mesh = await start()

    async def after_keep_alives(opening):
        """A stream opens with its first keep-alive, since the model cannot load before that."""
        await mesh.launcher.change("a", state="unloaded", worker_urls=())
        await until(lambda: mesh.models.find("a").is_closed, "the model to close")
        mesh.launcher.may_load.clear()
        async with opening as stream:
            mesh.launcher.may_load.set()
            return [event async for event in stream]

    async with openai.AsyncOpenAI(base_url=f"{mesh.url}/v1", api_key="none") as sdk:
        events = await after_keep_alives(sdk.chat.completions.stream(model="a", messages=HELLO, max_tokens=9))
        assert "".join(event.delta for event in events if event.type == "content.delta") == "yes"
        events = await after_keep_alives(sdk.responses.stream(model="a", input="Hello"))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.response.id for event in events if event.type == "response.created"] == [events[-1].response.id]
        # As at OpenAI, another model may continue a conversation.
        await sdk.responses.create(model="b", input="More", previous_response_id=events[-1].response.id)
        assert "yes" in mesh.models.find("b").tokenizer.decode(mesh.launcher.workers["b"].requests[0].prompt_ids)
    async with anthropic.AsyncAnthropic(base_url=str(mesh.url), api_key="none") as sdk:
        events = await after_keep_alives(sdk.messages.stream(model="a", messages=HELLO, max_tokens=9))
        assert events[-1].message.content[0].text == "yes"


async def test_only_the_operator_pins_and_each_model_has_its_own_counts(start, tmp_path):
    (tmp_path / "keys").write_text(f"acme {TENANT_KEY}\n")
    mesh = await start(api_keys_file=str(tmp_path / "keys"), admin_key=ADMIN_KEY, request_log=str(tmp_path / "log"))
    for key, model in (TENANT_KEY, "a"), (ADMIN_KEY, "b"):
        body = {"model": model, "messages": HELLO, "stream": False, "keep_alive": -1}
        assert (await mesh.client.post("/api/chat", json=body, headers={"x-api-key": key})).status == 200
    assert [call.keep_alive_s for call in mesh.launcher.calls if isinstance(call, Acquire)] == [None, -1]

    async def stats(key, **query):
        found = await (await mesh.client.get("/v1/stats", params=query, headers={"x-api-key": key})).json()
        return found["requests"], list(found["by_model"])

    assert await stats(TENANT_KEY) == (1, ["a"])
    assert await stats(ADMIN_KEY) == (2, ["a", "b"])
    assert await stats(ADMIN_KEY, model="b") == (1, ["b"])
    for name in "ab":  # Unloading writes what is left of a model's log.
        await mesh.launcher.change(name, state="unloaded", worker_urls=())
    await until(lambda: all(model.is_closed for model in mesh.models), "the models to close")
    rows = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert {row["model"]: row["tenant"] for row in rows} == {"a": "acme", "b": None}
