"""`Mesh` as a program embeds it, and the commands that run a private one."""

import asyncio
import json
import os
import re
import signal
from dataclasses import replace

import aiohttp
import pytest

from draftmesh.cli.server import ServerSettings, serving
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.embedding import private_data_dir
from draftmesh.mesh.mesh import Mesh
from draftmesh.mesh.settings import MeshSettings
from draftmesh.shared.model_files import identity, open_model
from tests.harness.calls import LETTERS, answer, call
from tests.harness.processes import DRAFTMESH, child_commands, environment, live_processes, until

SERVICES = {"gateway", "ingest-server", "kv-index"}


@pytest.fixture
def settings(tiny_chat_model, tmp_path):
    return MeshSettings(str(tiny_chat_model), served_model_name="tiny", data_dir=str(tmp_path), port=0, threads=1)


@pytest.fixture
def children():
    """Gives the services that this process has started since the test began, as ids by command."""
    before = set(live_processes())
    return lambda: {
        name: pid for name, pid in child_commands(os.getpid(), before).items() if name in {*SERVICES, "worker"}
    }


async def test_a_models_workers_stop_and_start_while_the_services_stay(settings, children, capsys):
    async with Mesh(settings) as mesh:
        text, first = await answer(mesh, 1), children()
        await mesh.start("tiny")
        assert children() == first
        for change in mesh.start, mesh.stop:
            with pytest.raises(DraftmeshError, match="serves only 'tiny', and not 'other'"):
                await change("other")

        await mesh.stop("tiny")
        assert children() == {name: first[name] for name in SERVICES}
        await call(mesh, "POST", "/v1/completions", 503, json={"prompt": "a"})
        await mesh.start("tiny")
        assert await answer(mesh, 1) == text
    assert not children()
    log = capsys.readouterr().err
    assert "Loading tiny." in log.splitlines()[0]
    assert not re.search("does not answer|KV events interrupted", log)


async def test_a_worker_that_cannot_load_raises_its_own_error_and_leaves_no_child(settings, children):
    with pytest.raises(DraftmeshError, match="--max-model-len"):
        async with Mesh(replace(settings, max_model_len=10**9)):
            pass
    assert not children()


async def test_cancelling_drains_and_cancelling_again_kills(settings, children, capsys):
    ready = asyncio.Event()
    mesh = Mesh(replace(settings, drain_s=1000))

    async def serve():
        async with mesh:
            ready.set()
            await asyncio.Event().wait()

    serving = asyncio.create_task(serve())
    await ready.wait()
    body = {"prompt": "a", "max_tokens": 1000, "n": 16, "ignore_eos": True, "stream": True}
    async with aiohttp.request("POST", f"{mesh.url}/v1/completions", json=body, raise_for_status=True):
        os.kill(children()["worker"], signal.SIGSTOP)  # The request stays open.
        serving.cancel()
        await until(lambda: "Waiting for open requests" in capsys.readouterr().err, "the gateway to drain")
        assert children().keys() == {*SERVICES, "worker"}
        serving.cancel()
        with pytest.raises(asyncio.CancelledError):
            await serving
    assert not children()


def test_private_meshes_hash_a_model_once(tiny_chat_model, tmp_path, monkeypatch):
    hashed, files = [], open_model(str(tiny_chat_model), weights=True)
    monkeypatch.setattr(identity, "file_checksum", lambda path: hashed.append(path) or "checksum")
    for _ in range(2):
        with private_data_dir(tmp_path) as data_dir:
            identity.weights_id(files, None, ServerSettings(data_dir=data_dir).data_path)
    identity.weights_id(files, None, tmp_path)
    assert hashed == list(files.weight_paths)


@pytest.mark.parametrize(("value", "named"), [("many", "DRAFTMESH_MAX_RUNNING"), ("0", "--max-running")])
def test_a_private_mesh_checks_the_variables_that_it_takes(value, named, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTMESH_MAX_RUNNING", value)
    monkeypatch.setattr("structlog.configure", lambda **_: None)
    with pytest.raises(DraftmeshError, match=named), serving(ServerSettings(model="m", data_dir=str(tmp_path))):
        pass


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
async def test_the_mesh_of_a_batch_ends_with_it(ending, tiny_chat_model, tmp_path):
    body = {"prompt": "a", "max_tokens": 200, "logit_bias": LETTERS}
    rows = ({"custom_id": str(n), "url": "/v1/completions", "body": body} for n in range(2000))
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    output = tmp_path / "out"
    flags = "--model", tiny_chat_model, "--data-dir", tmp_path, "--threads=1", "--concurrency=1"
    batch = await asyncio.create_subprocess_exec(
        *DRAFTMESH, "batch", tmp_path / "in", "-o", output, *flags, env=environment(), stderr=asyncio.subprocess.PIPE
    )
    try:
        await until(lambda: output.exists() and output.read_text(), "the first answer")
        started = child_commands(batch.pid)
    finally:
        batch.send_signal(ending)
    log = (await batch.communicate())[1].decode()
    assert started.keys() == {*SERVICES, "worker"}
    assert ("The same command goes on from there" in log) == (ending == signal.SIGINT)
    assert "Traceback" not in log
    await until(lambda: not live_processes().keys() & started.values(), "the children to end")
