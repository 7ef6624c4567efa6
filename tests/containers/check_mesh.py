"""`docker compose up --scale worker=3`: what it serves, and the failures of monitoring.md under eight clients."""

import asyncio
import json
import math
import re
import shutil
import time
from contextlib import suppress

import aiohttp
import pytest
import pytest_asyncio
import yaml
from playwright.async_api import async_playwright, expect

from draftmesh.services.worker.models.signature import model_signature
from draftmesh.shared.model_files import open_model
from tests.conftest import SMOLLM
from tests.containers.engine import docker
from tests.containers.project import Project
from tests.containers.streams import CLIENTS, Streams, streamed_text, texts_of
from tests.deploy.files import ROOT
from tests.harness.calls import answer, call, complete, listed, put
from tests.harness.heads import head_path
from tests.harness.processes import NoSeriesError, live_processes, run_command, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

WORKERS = 3
SCALE = f"--scale=worker={WORKERS}"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def mesh(tmp_path_factory):
    async with Project(tmp_path_factory.mktemp("clone"), DRAFTMESH_MODEL=SMOLLM, DRAFTMESH_THREADS=1) as project:
        await project.up(SCALE)
        await until_whole(project)
        project.expected = await texts_of(project.gateway)
        yield project


@pytest_asyncio.fixture(loop_scope="module")
async def streams(mesh):
    await until_whole(mesh)
    return Streams(mesh.gateway, mesh.expected)


async def until_true(condition, what, timeout_s=90):
    """A service that does not answer yet, or lacks the series, counts as false."""

    async def holds():
        with suppress(aiohttp.ClientError, TimeoutError, NoSeriesError):
            if await condition():
                return True
        await asyncio.sleep(0.3)
        return False

    await until(holds, what, timeout_s)


async def until_metric(endpoint, name, value, **labels):
    async def is_reached():
        return await endpoint.metric(name, **labels) == value

    await until_true(is_reached, f"{name} to be {value}")


async def until_whole(mesh):
    await until_metric(mesh.gateway, "draftmesh_workers_ready", WORKERS)
    await until_metric(await (await mesh.container("kv-index")).endpoint(), "draftmesh_kv_sources", WORKERS)


async def until_rises(endpoint, name, **labels):
    await until_true(lambda: endpoint.answers("/metrics"), "the service to answer")
    before = await endpoint.metric(name, **labels)

    async def has_risen():
        return await endpoint.metric(name, **labels) > before

    await until_true(has_risen, f"{name} to rise")


async def until_serving(mesh, *workers):
    for worker in workers:
        await until_rises(await worker.endpoint(), "draftmesh_worker_output_tokens_total")
    await until_whole(mesh)


async def busy_workers(mesh):
    """Returns the workers, the busiest first, once two of them are in the middle of answers."""
    workers = await mesh.containers("worker")
    endpoints = {worker: await worker.endpoint() for worker in workers}
    loads = {}

    async def are_busy():
        for worker, endpoint in endpoints.items():
            loads[worker] = await endpoint.metric("draftmesh_worker_requests_running")
        return sum(loads.values()) == CLIENTS and sorted(loads.values())[-2] >= 2

    await until_true(are_busy, "the workers to be busy")
    return sorted(workers, key=loads.get, reverse=True)


def resumed(mesh):
    return mesh.gateway.metric("draftmesh_failovers_total", outcome="resumed")


async def is_drafted(gateway, seed):
    """Whether a corpus holds this seed's answer. The workers first forget their recent outputs."""
    await call(gateway, "POST", "/flush_cache")
    return (await complete(gateway, seed))["metrics"]["draft_sources"]["corpus"]["accepted"] >= 10


async def until_drafted(mesh, seed):
    """Each worker must have the corpus, whichever gets the request."""
    for worker in await mesh.containers("worker"):
        for corpus in (await listed(mesh.gateway)).values():
            endpoint, labels = await worker.endpoint(), {"version": corpus["version"]}
            await until_metric(endpoint, "draftmesh_worker_corpus_tokens", corpus["tokens"], **labels)
    await until_true(lambda: is_drafted(mesh.gateway, seed), "the corpus to be drafted from")


async def query(mesh, path, **parameters):
    return (await call(mesh.prometheus, "POST", f"/api/v1/{path}", data=parameters))["data"]


@pytest.mark.short
async def test_an_upload_is_drafted_from(mesh):
    assert (await listed(mesh.gateway))["examples"]["documents"] > 0
    assert not await is_drafted(mesh.gateway, 1)
    text = await answer(mesh.gateway, 1)
    await put(mesh.gateway, "upload", f"say{text}")
    await until_drafted(mesh, 1)
    assert await answer(mesh.gateway, 1) == text


@pytest.mark.short
async def test_the_playground_answers(mesh):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("response", lambda response: response.ok or faults.append(response.url))
        await page.goto(f"{mesh.gateway.url}/playground")
        await expect(page.locator("#model")).to_have_text(SMOLLM)
        await page.locator("#prompt").fill("What is the capital of France?")
        await page.locator("#run").click()
        await expect(page.locator("#turns")).to_contain_text("Paris", timeout=60_000)
        assert faults == []


@pytest.mark.short
async def test_prometheus_has_every_target_up(mesh):
    async def are_up():
        targets = json.loads(await mesh.prometheus.text("/api/v1/targets"))["data"]["activeTargets"]
        jobs = sorted(each["labels"]["job"] for each in targets if each["health"] == "up")
        return len(jobs) == len(targets) and jobs == ["gateway", "ingest", "kv-index", *["worker"] * WORKERS]

    await until_true(are_up, "every target to be up")
    autoscaler = yaml.safe_load((ROOT / "deploy/kubernetes/base/autoscaler.yaml").read_text())
    for each in autoscaler["spec"]["metrics"]:
        assert len((await query(mesh, "query", query=each["pods"]["metric"]["name"]))["result"]) == WORKERS


@pytest.mark.short
async def test_the_host_cannot_guess_or_see_a_password(mesh):
    passwords = [await mesh.password_of(service) for service in ("redis", "grafana")]
    for guess in None, "draftmesh-local":
        assert not await mesh.redis_accepts(guess)
    assert not await mesh.grafana_accepts("admin")
    assert await mesh.redis_accepts(passwords[0])
    assert await mesh.grafana_accepts(passwords[1])
    visible = [line for _, line in live_processes().values()] + [(await mesh.compose("logs")).stdout]
    assert not [text for text in visible for password in passwords if password in text]


@pytest.mark.parametrize(
    ("fault", "repair"), [pytest.param("kill", "start", marks=pytest.mark.short), ("pause", "unpause")]
)
async def test_a_worker_is_killed_or_paused(mesh, streams, fault, repair):
    async with streams.running():
        worker, *_ = await busy_workers(mesh)
        before = await resumed(mesh)
        await worker.docker(fault)
        await streams.next_answers()
        assert await resumed(mesh) > before
        await worker.docker(repair)
        await until_serving(mesh, worker)


async def test_a_worker_is_cut_off_and_returns(mesh, streams):
    async with streams.running(), mesh.free_addresses_taken():
        worker, *_ = await busy_workers(mesh)
        before, address = await resumed(mesh), await worker.address()
        await worker.cut_off()
        await streams.next_answers()
        assert await resumed(mesh) > before
        await worker.reconnect()
        assert await worker.address() == address
        await until_serving(mesh, worker)


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
async def test_a_worker_returns_with_another_address(mesh, streams, restarts):
    async with streams.running():
        workers = await busy_workers(mesh)
        address, worker = min([(await each.address(), each) for each in workers])  # The lowest one leaves a gap.
        await (worker.docker("kill") if restarts else worker.cut_off())
        async with mesh.free_addresses_taken():
            await (worker.docker("start") if restarts else worker.reconnect())
        assert await worker.address() != address
        await streams.next_answers()
        await until_serving(mesh, worker)


@pytest.mark.short
async def test_two_workers_swap_addresses_before_a_probe_fails(mesh, streams):
    """Each address answers probes again at once, but nobody knows of the streams that were open to it."""
    async with streams.running(), mesh.free_addresses_taken():
        pair = (await busy_workers(mesh))[:2]
        before, addresses = await resumed(mesh), [await each.address() for each in pair]
        for worker in pair:
            await worker.cut_off()
        for worker in pair if addresses[0] > addresses[1] else pair[::-1]:
            await worker.reconnect()
        assert [await each.address() for each in pair] == addresses[::-1]
        await streams.next_answers()
        assert await resumed(mesh) > before
        await until_serving(mesh, *pair)


async def test_redis_is_cut_off_and_returns(mesh, streams):
    redis, text = await mesh.container("redis"), await answer(mesh.gateway, 2)
    async with streams.running():
        await redis.cut_off()
        refusal = await put(mesh.gateway, "later", f"say{text}", status=503)
        assert "Redis" in refusal["error"]["message"]
        await streams.next_answers()
        assert await mesh.gateway.metric("draftmesh_workers_ready") == WORKERS
        async with mesh.free_addresses_taken():
            await redis.reconnect()
        await until_true(lambda: mesh.gateway.answers("/v1/corpora"), "the store to answer")
        await put(mesh.gateway, "later", f"say{text}")
        await streams.next_answers()
    await until_drafted(mesh, 2)
    assert "gaierror" not in (await mesh.compose("logs", "gateway", "worker")).stdout


async def test_kv_index_is_cut_off_and_returns(mesh, streams):
    index = await mesh.container("kv-index")
    async with streams.running():
        await index.cut_off()
        await until_rises(mesh.gateway, "draftmesh_routing_decisions_total", reason="index_down")
        await streams.next_answers()
        async with mesh.free_addresses_taken():
            await index.reconnect()
        await until_rises(await index.endpoint(), "kvcache_index_lookup_requests_total")
        await until_whole(mesh)


@pytest.mark.parametrize("fault", ["pause", "cut off"])
async def test_the_ingest_server_falls_silent_and_returns(mesh, streams, fault):
    ingest = await mesh.container("ingest")
    async with streams.running():
        corpora = await listed(mesh.gateway)  # The gateway now has an idle connection, which the fault does not close.
        await (ingest.docker("pause") if fault == "pause" else ingest.cut_off())
        try:
            await call(mesh.gateway, "GET", "/v1/corpora", 503, timeout=aiohttp.ClientTimeout(total=60))
        finally:
            await (ingest.docker("unpause") if fault == "pause" else ingest.reconnect())
        await until_true(lambda: mesh.gateway.answers("/v1/corpora"), "the ingest server to answer")
        assert (await listed(mesh.gateway)).keys() == corpora.keys()


async def test_a_rolling_restart(mesh, streams):
    async with streams.running():
        for worker in await busy_workers(mesh):
            await worker.docker("restart")
            await until_serving(mesh, worker)
        for service in "kv-index", "ingest", "redis":
            await (await mesh.container(service)).docker("restart")
        await streams.next_answers()
        await until_whole(mesh)
        await until_true(lambda: mesh.gateway.answers("/v1/corpora"), "the corpora to be listed")


async def test_a_worker_is_killed_for_memory(mesh, streams):
    """The worker has planned its cache without a limit, and the limit comes later."""
    async with streams.running():
        worker, *_ = await busy_workers(mesh)
        before, started = await resumed(mesh), time.time()
        sizes_kb = await worker.output_of("sh", "-c", "grep -hs RssAnon /proc/[0-9]*/status || true")
        limit = f"{sum(map(int, re.findall(r'[0-9]+', sizes_kb))) // 1024 + 48}m"
        await worker.docker("update", f"--memory={limit}", f"--memory-swap={limit}")

        async def has_restarted():
            return (await worker.state())["RestartCount"]

        await until_true(has_restarted, "Docker to restart the worker", 180)
        await worker.docker("update", "--memory=2g", "--memory-swap=2g")
        assert docker("events", f"--since={started}", "--until=0s", "--filter=event=oom", f"-f=container={worker.id}")
        await streams.next_answers()
        assert await resumed(mesh) > before
        await until_serving(mesh, worker)


@pytest.mark.short
async def test_every_query_of_every_dashboard_has_data(mesh, streams, tmp_path):
    head = head_path(tmp_path, model_signature(open_model(SMOLLM)), hidden_layers=(25, -1))
    imported = await run_command("heads", "import", head, "--url", mesh.gateway.url)
    assert imported.returncode == 0, imported.stderr
    await mesh.compose(
        "run", "--rm", "--no-deps", "corpus", "ingest", "/examples/corpus.jsonl", "--name=own", "--tenant=acme"
    )
    await put(mesh.gateway, "counted", "An upload for the ingest server's panels.")
    async with streams.running():
        await streams.next_answers()
    dashboards = [json.loads(path.read_text()) for path in (ROOT / "dashboards/grafana/dashboards").iterdir()]
    empty = {target["expr"] for each in dashboards for panel in each["panels"] for target in panel["targets"]}

    async def all_have_data():
        for expression in list(empty):
            filled = expression.replace("$model", SMOLLM).replace("$__rate_interval", "20s")
            now = time.time()
            found = await query(mesh, "query_range", query=filled, start=now - 900, end=now, step=5)
            if any(math.isfinite(float(value)) for series in found["result"] for _, value in series["values"]):
                empty.remove(expression)
        return not empty

    with suppress(pytest.fail.Exception):
        await until_true(all_have_data, "the next scrapes", 30)
    assert empty == set()
    for variable in (variable for each in dashboards for variable in each["templating"]["list"]):
        if match := re.fullmatch(r"label_values\((.*), *(\w+)\)", str(variable["query"])):
            assert SMOLLM in {each[match[2]] for each in await query(mesh, "series", **{"match[]": match[1]})}


async def test_down_lets_answers_end_and_up_finds_the_volumes(mesh):
    await put(mesh.gateway, "kept", f"say{await answer(mesh.gateway, 3)}")
    corpora = await listed(mesh.gateway)
    answers = asyncio.gather(*(streamed_text(mesh.gateway, client) for client in range(CLIENTS)))
    await busy_workers(mesh)
    await mesh.compose("down")
    assert await answers == mesh.expected

    mesh.hub_settings["HF_HUB_OFFLINE"] = "1"
    await mesh.up(SCALE)
    await until_whole(mesh)
    found = await listed(mesh.gateway)
    assert (found.keys(), found["kept"]) == (corpora.keys(), corpora["kept"])
    await until_drafted(mesh, 3)
    assert await texts_of(mesh.gateway) == mesh.expected
