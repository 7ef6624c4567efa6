"""Several models behind one `up`, in a budget that holds two of them."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import pytest
import pytest_asyncio

from draftmesh.cli.ps import ps
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.mesh import Mesh
from draftmesh.mesh.settings import MeshSettings
from draftmesh.shared.model_files import open_model
from tests.harness.calls import TOKENS, answer, call, complete
from tests.harness.hub import serve_hub
from tests.harness.processes import Service, live_processes, until

ADMIN_KEY, TENANT_KEY = "admin-0123456789abcdef", "tenant-0123456789abcdef"
ADMIN = {"key": ADMIN_KEY}
SMALL = {"threads": 1, "kv_cache_gb": 0.25, "max_model_len": 1000}

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="these tests find processes in /proc")
in_module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tiny_chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    (folder / "keys").write_text(f"tenant {TENANT_KEY}\n")
    (folder / "notes.txt").write_text("some notes")
    tables = {
        "a": {"model": str(tiny_chat_model), "corpus": (Path(f"notes={folder / 'notes.txt'}"),)},
        "b": {"model": str(tiny_chat_model), "max_model_len": 500},
        "c": {"model": str(shutil.copytree(tiny_chat_model, folder / "c"))},
    }
    keys = {"admin_key": ADMIN_KEY, "api_keys_file": str(folder / "keys")}
    async with Mesh(
        MeshSettings(data_dir=str(folder / "data"), port=0, memory_gb=1.2, **keys, **SMALL), tables
    ) as mesh:
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def team(running):
    """The mesh with nothing loaded."""
    for offer in running.offers:
        await running.stop(offer.name)
    await until(lambda: not states(running), "the models to unload")
    return running


def states(mesh):
    return {offer.name: offer.state for offer in mesh.offers if offer.state != "unloaded"}


def processes(mesh, command):
    """The ids of this mesh's children that run the command."""
    own = [
        pid for pid, (parent, line) in live_processes().items() if parent == os.getpid() and f"\0{command}\0" in line
    ]
    return [pid for pid in own if mesh.settings.data_dir.encode() in Path(f"/proc/{pid}/environ").read_bytes()]


async def keep(mesh, model, keep_alive, key=ADMIN_KEY):
    body = {"model": model, "prompt": "a", "stream": False, "keep_alive": keep_alive, "options": {"num_predict": 1}}
    await call(mesh, "POST", "/api/generate", key=key, json=body)


@in_module_loop
async def test_models_load_on_demand_and_the_least_recently_used_makes_room(team, capsys):
    await call(team, "GET", "/health")
    cards = (await call(team, "GET", "/v1/models", **ADMIN))["data"]
    assert {card["id"]: card["max_model_len"] for card in cards} == {"a": 1000, "b": 500, "c": 1000}
    assert not processes(team, "worker")

    texts = await asyncio.gather(*(answer(team, 1, model=name, **ADMIN) for name in "aaab"))
    assert len(set(texts)) == 1
    assert len(processes(team, "worker")) == 2
    await answer(team, model="a", **ADMIN)
    assert await answer(team, 1, model="c", **ADMIN) == texts[0]
    assert states(team) == {"a": "loaded", "c": "loaded"}
    assert len(processes(team, "worker")) == 2

    await asyncio.to_thread(ps, url=team.url, api_key=TENANT_KEY)
    printed = capsys.readouterr()
    assert "Unloading b to make room for c." in printed.err
    title, *rows = (line.split() for line in printed.out.splitlines())
    assert title == ["Model", "Task", "Memory", "Context", "Unloads"]
    assert [(row[0], *row[3:6]) for row in rows] == [(name, "GiB", "1,000", "in") for name in "ac"]


@in_module_loop
async def test_pins_are_the_operators_and_no_answer_is_cut_to_make_room(team):
    await keep(team, "a", -1, TENANT_KEY)
    assert not any(offer.pinned for offer in team.offers)
    [worker] = processes(team, "worker")
    await keep(team, "b", -1)

    await until(lambda: not team.offers[0].in_use, "the lease to end")
    os.kill(worker, signal.SIGSTOP)  # The next answer stays open.
    try:
        answering = asyncio.create_task(answer(team, model="a", **ADMIN))
        await until(lambda: team.offers[0].in_use, "the answer to begin")
        waiting = asyncio.create_task(keep(team, "c", -1))
        await answer(team, model="b", max_tokens=1, **ADMIN)
        assert states(team) == {"a": "loaded", "b": "loaded"}
    finally:
        os.kill(worker, signal.SIGCONT)
    assert len(await answering) == TOKENS
    await waiting

    message = (await complete(team, status=503, model="a", **ADMIN))["error"]["message"]
    assert "does not fit into 1.20 GiB beside what is pinned: b (0." in message
    await keep(team, "b", 0)
    await keep(team, "c", 0.2)
    await until(lambda: not states(team), "both to unload")
    assert not processes(team, "worker")


@in_module_loop
async def test_a_failed_load_a_crash_and_a_new_gateway_are_survived(team):
    text = await answer(team, 1, model="a", **ADMIN)
    weights = Path(team.offers[2].path) / "model.safetensors"
    original = weights.read_bytes()
    weights.write_bytes(original[:100])
    error = (await complete(team, status=503, model="c", **ADMIN))["error"]
    assert error["message"].startswith("c could not be loaded.")
    assert "model.safetensors" in error["message"]
    assert states(team) == {"a": "loaded"}
    weights.write_bytes(original)

    await keep(team, "a", -1)
    [worker], [gateway] = processes(team, "worker"), processes(team, "gateway")
    os.kill(worker, signal.SIGKILL)
    await until(lambda: states(team) == {"a": "loading"}, "the crash to be seen")
    assert await answer(team, 1, model="a", **ADMIN) == text

    waiting = asyncio.create_task(answer(team, model="c", **ADMIN))
    await until(lambda: "c" in states(team), "the second try")
    os.kill(gateway, signal.SIGKILL)
    await asyncio.gather(waiting, return_exceptions=True)

    async def is_back():
        outcome, *_ = await asyncio.gather(call(team, "GET", "/health"), return_exceptions=True)
        return not isinstance(outcome, Exception)

    await until(is_back, "the new gateway")
    assert [await answer(team, 1, model=name, **ADMIN) for name in "ac"] == [text, text]
    await until(lambda: not any(offer.in_use for offer in team.offers), "every lease to end")
    assert team.offers[0].pinned


@in_module_loop
async def test_each_model_has_its_own_corpora(team):
    for name, corpora in ("a", ["notes"]), ("b", []):
        listed = await call(team, "GET", "/v1/corpora", params={"model": name}, **ADMIN)
        assert [corpus["id"] for corpus in listed["data"]] == corpora


def test_a_named_model_that_can_never_fit_is_refused_with_the_figures(tiny_chat_model, tmp_path):
    tables = {name: {"model": str(tiny_chat_model)} for name in "ab"}
    with pytest.raises(DraftmeshError, match=r"^a: It needs 0\.\d+ GiB .* --memory-gb leaves it 0\.05 GiB"):
        Mesh(MeshSettings(data_dir=str(tmp_path), port=0, memory_gb=0.05), tables).prepare()


async def test_plain_up_serves_what_is_pulled_while_it_runs(tiny_chat_model, tmp_path, aiohttp_server, monkeypatch):
    hub = await serve_hub(aiohttp_server, monkeypatch, tiny_chat_model, tmp_path / "cache")
    with Service(tmp_path, "up", "--data-dir", tmp_path / "data", "--threads", 1, "--idle-unload-s", 0) as up:
        await until(lambda: "draftmesh pull" in up.log(), "the greeting")
        await complete(up, status=404, model="owner/repo")
        assert not hub.fetched

        await asyncio.to_thread(open_model, "owner/repo", weights=True)
        assert await answer(up, model="owner/repo")
        await until(lambda: "Unloading owner/repo." in up.log(), "the idle model to unload")

        shutil.rmtree(tmp_path / "cache")

        async def is_withdrawn():
            return not (await call(up, "GET", "/v1/models"))["data"]

        await until(is_withdrawn, "the removed model to be withdrawn")
    assert "Traceback" not in up.log()
