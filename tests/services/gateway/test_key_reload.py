"""The key file changes under a running gateway."""

import asyncio
import errno
import json
import os
import threading
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway import keys as keys_module
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.keys import KeyFile, Keys
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.dialects import CHAT, MESSAGES, RESPONSES, body_of, user
from tests.harness.processes import metric_value, until
from tests.harness.scripted import MODEL, SECRET, ingest_app

ANN, BOB, EVE, ADMIN = (f"hush-{who}-0123456789" for who in ("ann", "bob", "eve", "admin"))
BOTH, OTHERS = f"ann {ANN}\nbob {BOB}\n", f"eve {EVE}\nbob {BOB}\n"
OLLAMA = "/api/chat"


class Followed:
    """A key file that is polled by a clock of the test's."""

    def __init__(self, path):
        self.file, self._polls = KeyFile(path, ADMIN), count()

    def after(self, seconds):
        for _ in range(round(seconds / keys_module._POLL_S)):
            self.file.poll(next(self._polls) * keys_module._POLL_S)
        return sorted(self.file.tenants.values())


@pytest.fixture
def path(tmp_path):
    """A file that is laid out as Kubernetes mounts a Secret."""
    (tmp_path / "first").mkdir()
    (tmp_path / "first/keys").write_text(BOTH)
    (tmp_path / "..data").symlink_to("first")
    (tmp_path / "keys").symlink_to("..data/keys")
    return tmp_path / "keys"


def in_place_with_the_same_size_and_time(path):
    before = path.stat()
    path.write_text(OTHERS)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)


def by_rename(path):
    path.with_name("new").write_text(OTHERS)
    path.with_name("new").replace(path)


def by_swapping_a_link(path):
    path.with_name("second").mkdir()
    (path.parent / "second/keys").write_text(OTHERS)
    path.with_name("..new").symlink_to("second")
    path.with_name("..new").replace(path.with_name("..data"))


@pytest.mark.parametrize("change", [in_place_with_the_same_size_and_time, by_rename, by_swapping_a_link])
def test_any_kind_of_change_is_seen(path, change):
    followed = Followed(path)
    assert followed.after(10) == ["ann", "bob"]
    change(path)
    assert followed.after(1) == ["bob", "eve"]


@pytest.mark.parametrize(
    "empty", [Path.unlink, lambda path: path.write_text(""), lambda path: path.write_text("# a\n")]
)
def test_a_file_without_keys_revokes_all_unless_it_is_only_being_saved(path, empty):
    followed = Followed(path)
    for _ in range(3):
        empty(path)
        assert followed.after(2) == ["ann", "bob"]
        path.write_text(BOTH)
        assert followed.after(0.5) == ["ann", "bob"]
    empty(path)
    assert followed.after(4) == []
    path.write_text(OTHERS)
    assert followed.after(1) == ["bob", "eve"]


def test_half_a_file_never_counts_but_one_that_keeps_changing_does(path):
    followed = Followed(path)
    followed.after(10)
    for text in BOTH[:-3], BOTH:  # The cut key is long enough to be valid.
        path.write_text(text)
        followed.after(0.5)
        assert followed.file.tenants == {ANN: "ann", BOB: "bob"}
    for number in range(8):
        path.write_text(f"eve {EVE}{number}")
        tenants = followed.after(0.5)
    assert tenants == ["eve"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(f"bob {BOB}\n{EVE}\n", "Line 2 "), (f"bob {ADMIN}\n", "has the admin key"), (None, "no longer a regular file")],
)
def test_a_bad_file_keeps_the_keys_and_is_reported_once(path, text, cause):
    followed = Followed(path)
    path.unlink()
    path.write_text(text) if text else os.mkfifo(path)
    with capture_logs() as lines:
        assert followed.after(20) == ["ann", "bob"]
        by_rename(path)
        assert followed.after(20) == ["bob", "eve"]
    assert [line["log_level"] for line in lines] == ["warning", "info"]
    assert (cause in lines[0]["cause"], lines[1]["added"], lines[1]["revoked"]) == (True, 1, 1)
    assert "hush" not in str(lines)


def test_running_out_of_descriptors_locks_nobody_out(path, monkeypatch):
    def fail(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    followed = Followed(path)
    monkeypatch.setattr(Path, "read_bytes", fail)
    assert followed.after(20) == ["ann", "bob"]


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, BOTH.encode())
    os.close(writer)
    file = KeyFile(Path(f"/dev/fd/{reader}"), None)
    os.close(reader)
    assert (len(file.tenants), file.can_change) == (2, False)


async def test_a_key_is_revoked_while_requests_occupy_every_shared_thread(path, monkeypatch):
    monkeypatch.setattr(keys_module, "_POLL_S", 0.01)
    keys, changed, done = Keys(None, KeyFile(path, None)), asyncio.Event(), threading.Event()
    encodings = [asyncio.get_running_loop().run_in_executor(None, done.wait) for _ in range(32)]  # The largest pool.
    try:
        async with keys.following(changed.set):
            path.write_text(OTHERS)
            await asyncio.wait_for(changed.wait(), 20)
    finally:
        done.set()
        await asyncio.gather(*encodings)
    assert (keys.tenant(ANN), keys.tenant(BOB)) == (None, "bob")


@pytest.fixture
def serve(start, path, tiny_chat_model, monkeypatch):
    monkeypatch.setattr(keys_module, "_POLL_S", 0.01)
    monkeypatch.setattr(keys_module, "_SAVING_S", 0.1)
    flags = {"model": tiny_chat_model, "max_model_len": 500, "api_keys_file": str(path), "admin_key": ADMIN}
    return lambda **more: start(**flags, **more)


async def until_status(client, key, status):
    async def has_it():
        return (await client.get("/v1/models", headers={"x-api-key": key})).status == status

    await until(has_it, f"status {status}")


def ask(client, route, key, **fields):
    return client.post(route, json=body_of(route, user("Hi"), model=MODEL, **fields), headers={"x-api-key": key})


@pytest.mark.parametrize("left", [f"bob {BOB}", f"eve {ANN}\nbob {BOB}"], ids=["revoked", "reassigned"])
async def test_a_lost_key_ends_its_requests_in_every_dialect_and_no_others(serve, path, left):
    client, worker = await serve()
    worker.script = [Step(tokens=[91], sources=[UNDRAFTED])]
    worker.hang_up.clear()
    routes = CHAT, RESPONSES, MESSAGES, OLLAMA
    streams = [await ask(client, route, ANN, stream=True) for route in routes]
    wholes = [asyncio.ensure_future(ask(client, route, ANN, stream=False)) for route in routes]
    await until(lambda: worker.open == 8, "the requests to run")
    worker.proceed.clear()  # Further requests wait, as in a worker's queue.
    queued = await ask(client, CHAT, ANN, stream=True)
    await ask(client, CHAT, BOB, stream=True), await ask(client, CHAT, ADMIN, stream=True)
    path.write_text(left)

    message = "The API key has been revoked."
    responses = await asyncio.gather(*wholes)
    assert {response.status for response in responses} == {401}
    chat, of_responses, messages, ollama = [await response.json() for response in responses]
    assert chat == of_responses
    assert (chat["error"]["message"], chat["error"]["code"]) == (message, "invalid_api_key")
    assert (messages["error"]["type"], ollama) == ("authentication_error", {"error": message})
    ends = [[line for line in (await each.text()).splitlines() if "{" in line][-1] for each in (*streams, queued)]
    events = [json.loads(line.removeprefix("data: ")) for line in ends]
    assert [events[0], *events[2:]] == [chat, messages, ollama, chat]
    assert message in ends[1]
    await until(lambda: worker.open == 2, "the worker to be freed")
    metrics = await (await client.get("/metrics")).text()
    assert metric_value(metrics, "draftmesh_http_requests_cut_total", reason="revoked") == 9
    assert metric_value(metrics, "draftmesh_http_requests_open") == 2


async def test_a_revoked_key_ends_its_upload(serve, path, tmp_path, aiohttp_server):
    stages, never = [], asyncio.Event()

    async def take(request):
        stages.append("started")
        try:
            await request.read()
            stages.append("complete")
        finally:
            stages.append("ended")
        return web.Response()

    async def body():
        yield b"the first part"
        await never.wait()

    app, _ = ingest_app(tmp_path)
    app.router.add_put("/v1/corpora/notes", take)
    client, _ = await serve(ingest_url=str((await aiohttp_server(app)).make_url("")), mesh_secret=SECRET)
    upload = asyncio.ensure_future(client.put("/v1/corpora/notes", data=body(), headers={"x-api-key": ANN}))
    await until(lambda: stages, "the upload to start")
    path.write_text(OTHERS)
    assert (await upload).status == 401
    await until(lambda: stages == ["started", "ended"], "the ingest server to drop it")


async def test_a_gateway_that_starts_without_keys_is_closed_until_it_has_some(serve, path):
    path.write_text("")
    client, _ = await serve()
    assert [(await client.get("/v1/models", headers=each)).status for each in ({}, {"x-api-key": ANN})] == [401, 401]
    path.write_text(BOTH)
    await until_status(client, ANN, 200)
    path.unlink()
    await until_status(client, ANN, 401)
    await until_status(client, ADMIN, 200)
    assert (await client.get("/v1/models")).status == 401


@pytest.mark.parametrize("code", ["model_load_failed", "model_unreadable"])
async def test_only_the_admin_sees_the_paths_in_a_load_error(serve, monkeypatch, code):
    def fail(*_):
        raise DraftmeshError("/srv/private/model.gguf is cut short.", status=503, code=code)

    client, _ = await serve()
    monkeypatch.setattr(client.app[MODELS], "_loaded", fail)
    tenant, admin = [(await (await ask(client, CHAT, key)).json())["error"] for key in (ANN, ADMIN)]
    assert (tenant["message"], tenant["code"]) == (
        f"{MODEL} could not be loaded; the server's log has the cause.",
        code,
    )
    assert "/srv/private" in admin["message"]
