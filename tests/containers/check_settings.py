"""The ways of starting Compose that deploying.md describes."""

import asyncio
import json
import random
import re

import pytest
import yaml

from benchmarks.tiny_model import write_tiny_model
from draftmesh.shared.model_files import open_model
from tests.conftest import SMOLLM
from tests.containers.engine import NAME, docker
from tests.containers.project import NETWORK, Project
from tests.containers.streams import Streams, texts_of
from tests.deploy.files import ROOT, documented_yaml
from tests.harness.calls import answer, call, complete, listed
from tests.harness.gguf import convert
from tests.harness.processes import until

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
KEY, ADMIN = "acme-0123456789abcdef", "admin-0123456789abcdef"
_HUB = """
import pathlib, aiohttp.web, hub
(repository := hub.Hub()).upload(pathlib.Path("/repository"))
aiohttp.web.run_app(repository.app(), port=80)
"""


async def reply_of(project, **options):
    reply = await call(project.gateway, "POST", "/v1/chat/completions", json=QUESTION, **options)
    return reply["choices"][0]["message"]["content"]


@pytest.fixture
async def project(tmp_path):
    async with Project(tmp_path) as project:
        yield project


@pytest.fixture
def tiny(project):
    """The project, with a tiny model in a mounted folder."""
    (folder := project.folder / "mine/tiny").mkdir(parents=True)
    write_tiny_model(folder)
    for path in folder.iterdir():
        path.chmod(0o644)
    project.variables |= {"MODEL_FOLDER": "./mine", "DRAFTMESH_MODEL": "/local/tiny"}
    return project


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    folder.chmod(0o755)
    convert(open_model(SMOLLM, weights=True).path, folder / "smol-Q8_0.gguf", "Q8_0")
    return folder


async def test_the_defaults_and_the_profile_rag(project):
    await project.up("--wait")
    assert "Paris" in await reply_of(project)

    await project.compose("--profile=rag", "up", "--detach", "--wait")
    embedding = {"model": "sentence-transformers/all-MiniLM-L6-v2", "input": "Paris"}
    ranking = {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "query": "France", "documents": ["A cat", "Paris"]}

    async def are_offered():
        return len((await call(project.gateway, "GET", "/v1/models"))["data"]) == 3

    await until(are_offered, "the further models")
    [vector] = (await call(project.gateway, "POST", "/v1/embeddings", json=embedding))["data"]
    assert len(vector["embedding"]) == 384
    assert (await call(project.gateway, "POST", "/v1/rerank", json=ranking))["results"][0]["index"] == 1


async def test_the_documented_override_with_keys(tiny):
    (tiny.folder / "compose.override.yaml").write_text(documented_yaml("services:"))
    (keys := tiny.folder / "keys").mkdir()
    (keys / "keys.txt").write_text(f"acme {KEY}\n")
    tiny.variables["DRAFTMESH_ADMIN_KEY"] = ADMIN
    await tiny.up()
    await complete(tiny.gateway, status=401)
    assert await answer(tiny.gateway, key=KEY)
    await call(tiny.gateway, "PUT", "/v1/corpora/own", key=KEY, json={"documents": ["A tenant's text."]})
    assert (await listed(tiny.gateway, key=ADMIN)).keys() == {"examples"}

    (keys / "new").write_text(f"other {KEY[::-1]}\n")
    (keys / "new").replace(keys / "keys.txt")  # Editors save in this way.
    await until(lambda: tiny.gateway.answers("/v1/models", headers={"Authorization": f"Bearer {KEY[::-1]}"}), "a key")
    await complete(tiny.gateway, status=401, key=KEY)


async def test_a_gguf_from_a_mounted_folder(project, ggufs):
    project.variables |= {"MODEL_FOLDER": ggufs, "DRAFTMESH_MODEL": "/local/smol-Q8_0.gguf"}
    await project.up()
    assert "Paris" in await reply_of(project)


async def test_a_gguf_by_its_hub_id(project, ggufs):
    """The hub is a mock, in a container of the project."""
    hub = {"image": f"{NAME}:service", "pull_policy": "never", "entrypoint": ["python", "-c", _HUB], "user": "root"}
    hub |= {"working_dir": "/harness", "volumes": ["./tests/harness/hub.py:/harness/hub.py", f"{ggufs}:/repository"]}
    hub["healthcheck"] = {
        "test": ["CMD", "bash", "-c", "echo > /dev/tcp/127.0.0.1/80"],
        "interval": "1s",
        "retries": 60,
    }
    services = {"hub": hub, "redis": {"depends_on": {"hub": {"condition": "service_healthy"}}}}
    (project.folder / "compose.override.yaml").write_text(yaml.safe_dump({"services": services}))
    project.hub_settings["HF_ENDPOINT"] = "http://hub"
    project.variables["DRAFTMESH_MODEL"] = "owner/repo:Q8_0"
    await project.up()
    assert "Paris" in await reply_of(project)


async def test_the_generic_path_names_its_image_and_runs_in_it(tiny):
    override = {"services": {"worker": {"environment": {"DRAFTMESH_IMPLEMENTATION": "generic"}}}}
    (tiny.folder / "compose.override.yaml").write_text(yaml.safe_dump(override))
    assert (await tiny.compose("up", "--detach", check=False)).returncode != 0
    [(name, value), *_] = re.findall(r"with Compose, set (\w+)=(\w+)", (await tiny.compose("logs", "worker")).stdout)
    tiny.variables[name] = value
    await tiny.up()
    assert await answer(tiny.gateway)


async def test_old_volumes_lose_the_public_passwords_and_the_variables_win(tiny):
    async def accepted(redis, grafana):
        return [await tiny.redis_accepts(redis), await tiny.grafana_accepts(grafana)]

    async def restart_with(**variables):
        tiny.variables |= variables
        await tiny.up()
        await until(lambda: tiny.gateway.answers("/v1/corpora"), "the store to answer")
        assert (await listed(tiny.gateway))["kept"]["documents"] == 1

    # The released file's Redis and Grafana run, without the option that older engines refuse.
    released = (ROOT / "tests/released/a241883/compose.yaml").read_text().replace("start_interval: 2s", "")
    (tiny.folder / "released.yaml").write_text(released.replace("interval: 10s", "interval: 1s"))
    await tiny.compose("build")
    await tiny.compose("up", "--detach", "--wait", "redis", "grafana", released=True)
    assert await accepted("draftmesh-local", "admin") == [True, True]
    command = "run", "--rm", f"--network={NETWORK}", f"--volume={tiny.folder}/mine:/local", f"{NAME}:service"
    store = "--redis-url=redis://:draftmesh-local@redis:6379"
    docker(
        *command,
        "ingest",
        "/local/tiny/config.json",
        "--input-format=text",
        "--name=kept",
        "--model=/local/tiny",
        store,
    )
    old_secret = docker(*command, "secret", store)

    await restart_with()
    made = [await tiny.password_of(service) for service in ("redis", "grafana")]
    assert await accepted("draftmesh-local", "admin") == [False, False]
    assert await accepted(*made) == [True, True]

    await restart_with(REDIS_PASSWORD='a "b" @/#ü', GRAFANA_PASSWORD="chosen")  # The other services keep running.
    assert await accepted(*made) == [False, False]
    assert await accepted('a "b" @/#ü', "chosen") == [True, True]

    async def worker_accepts(secret):
        worker = await (await tiny.container("worker")).endpoint()
        await until(worker.answers, "the worker to start")
        return await worker.answers("/info", headers={"Authorization": f"Bearer {secret}"})

    assert await worker_accepts(old_secret)
    new_secret = (await tiny.compose("exec", "gateway", "draftmesh", "secret", "--renew")).stdout.strip()
    await tiny.compose("down")
    await restart_with()
    assert [await worker_accepts(each) for each in (old_secret, new_secret)] == [False, True]


async def test_a_worker_plans_within_its_limits_and_fills_its_cache(project):
    override = {"services": {"worker": {"cpus": 1, "mem_limit": "768m", "memswap_limit": "768m"}}}
    (project.folder / "compose.override.yaml").write_text(yaml.safe_dump(override))
    project.variables["DRAFTMESH_MODEL"] = SMOLLM
    await project.up()
    worker, rng = await project.container("worker"), random.Random(0)
    script = "from draftmesh.shared.cores import usable_cores; print(usable_cores())"
    assert await worker.output_of("python", "-c", script) == "1"
    pages = await (await worker.endpoint()).metric("draftmesh_worker_kv_pages")
    prompts = [rng.choices(range(100, 40_000), k=32 * 16) for _ in range(int(pages) // 32 + 1)]
    async with Streams(project.gateway, await texts_of(project.gateway)).running() as streams:
        await asyncio.gather(*(complete(project.gateway, prompt=prompt, max_tokens=1) for prompt in prompts))
        await streams.next_answers()
    state = await worker.state()
    assert (state["RestartCount"], state["State"]["Health"]["Status"]) == (0, "healthy"), json.dumps(state["State"])
