"""The embedding worker's queue and its HTTP front, on a tiny BERT."""

import asyncio
import threading
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
from aiohttp.test_utils import TestClient, TestServer

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.app import create_app
from draftmesh.services.worker.core_share import CoreShare
from draftmesh.services.worker.embedding import app as embedding_app
from draftmesh.services.worker.embedding.encoder_runner import EncoderRunner
from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.scheduler import Scheduler
from draftmesh.services.worker.embedding.thread import EmbeddingThread
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import OWN_URL
from draftmesh.shared.store import open_store
from draftmesh.shared.wire import MSGPACK, PROTOCOL, EmbedRequest, EmbedResponse, WorkerInfo
from tests.harness.encoders import LENGTH, VOCABULARY, load_runner, results_of, save_tiny
from tests.harness.processes import metric_value, until

BERT = Path(__file__).with_name("converted") / "bert.gguf"


def texts(count, length, tenant="", priority=0):
    return EmbedRequest(inputs=[[7] * length] * count, tenant=tenant, priority=priority)


class Queue:
    def __init__(self):
        self.ended = {}
        self.runner = load_runner(BERT)
        self.scheduler = Scheduler(self.runner, self.ended.__setitem__)

    def add(self, *arguments):
        self.scheduler.add(job := Job(texts(*arguments), self.runner.width))
        return job

    def step(self, passes=1):
        for _ in range(passes):
            self.scheduler.step()


def test_requests_share_a_pass():
    queue = Queue()
    jobs = [queue.add(2, 10, tenant) for tenant in "aabc"]
    queue.step()
    assert queue.ended == dict.fromkeys(jobs)
    assert queue.scheduler.idle


@pytest.mark.parametrize("tenant", ["bulk", "other"])
def test_a_query_overtakes_a_bulk_job(tenant):
    queue = Queue()
    queue.add(1000, 200, "bulk")
    queue.step(3)
    query = queue.add(1, 12, tenant)
    queue.step()
    assert list(queue.ended) == [query]


def test_tenants_get_equal_tokens_whatever_their_requests_and_lengths():
    queue, tokens = Queue(), Counter()
    lengths = {queue.add(500, 250, "many"): 250 for _ in range(8)} | {queue.add(5000, 10, "one"): 10}
    queue.step(40)
    for job, length in lengths.items():
        tokens[job.tenant] += job.taken * length
    assert abs(tokens["many"] - tokens["one"]) < 400 < tokens["one"] / 10
    assert np.ptp([job.taken for job in lengths if job.tenant == "many"]) <= 1


def test_a_flood_of_queries_does_not_starve_a_bulk_job():
    queue = Queue()
    bulk = queue.add(100, 100, "bulk")
    for _ in range(20):
        for _ in range(20):
            queue.add(1, 50, "queries")
        queue.step()
    assert bulk.taken * 100 > 0.4 * queue.scheduler.counts.rows


@pytest.mark.parametrize("tenant", ["bulk", "other"])
def test_background_work_stays_out_of_most_passes_of_others_and_never_starves(tenant):
    queue = Queue()
    bulk = queue.add(1000, 100, "bulk", 1)
    queue.step()
    taken, query = bulk.taken, queue.add(1, 12, tenant)
    queue.step()
    assert (bulk.taken, list(queue.ended)) == (taken, [query])
    other = queue.add(1000, 100, tenant)
    queue.step(60)
    assert 6 < other.taken / (bulk.taken - taken) < 12


def test_priority_orders_a_tenants_requests_and_starves_none():
    queue = Queue()
    jobs = {priority: queue.add(1, 250, "", priority) for priority in (7, 2, 5)}
    queue.step(3)
    assert list(queue.ended) == [jobs[2], jobs[5], jobs[7]]
    low, _ = queue.add(1, 250, "", 7), queue.add(1000, 250, "", 2)
    queue.step(40)
    assert low in queue.ended


def test_a_failed_pass_fails_its_own_requests_and_no_later_one(monkeypatch):
    queue = Queue()
    failed, waiting = queue.add(9, LENGTH), queue.add(1, LENGTH)
    with monkeypatch.context() as patch:
        patch.setattr("draftmesh.services.worker.embedding.encoder.Encoder.run", lambda *_: 1 / 0)
        queue.step()
    queue.step()
    assert (queue.ended[failed].status, queue.ended[waiting]) == (500, None)
    assert queue.scheduler.idle


class Gate:
    """Holds up every pass while it is closed."""

    def __init__(self, monkeypatch):
        self.reached, self.opened, run = threading.Event(), threading.Event(), EncoderRunner.run

        def held_run(runner):
            self.reached.set()
            assert self.opened.wait(60)
            return run(runner)

        monkeypatch.setattr(EncoderRunner, "run", held_run)


@pytest.mark.parametrize("limits", [{"max_requests": 1}, {"max_requests": 9, "max_bytes": 30_000}])
async def test_a_full_queue_refuses_until_there_is_room(tmp_path, monkeypatch, limits):
    gate, thread = Gate(monkeypatch), EmbeddingThread(load_runner(BERT), **limits)
    async with thread.running(CoreShare(tmp_path, 1)):
        first = asyncio.create_task(thread.embed(texts(10, 200)))
        await until(gate.reached.is_set, "the first pass")
        with pytest.raises(DraftmeshError) as refusal:
            await thread.embed(texts(10, 200))
        gate.opened.set()
        assert refusal.value.status == 429
        assert (await first).values == (await thread.embed(texts(10, 200))).values


async def test_a_request_whose_results_could_never_be_held_is_refused():
    with pytest.raises(DraftmeshError) as refusal:
        await EmbeddingThread(load_runner(BERT), 9, max_bytes=1 << 20).embed(texts(5000, 1))
    assert refusal.value.status == 413


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("embedding")
    save_tiny("bert", parent)
    return parent / "bert"


@pytest.fixture
def settings(folder, tmp_path):
    return WorkerSettings(model=str(folder), data_dir=tmp_path, threads=1, max_model_len=250, step_timeout_s=2)


@asynccontextmanager
async def serving(settings):
    app = create_app(settings)
    app[OWN_URL] = "http://127.0.0.1:1"
    async with TestClient(TestServer(app)) as client:
        client.session.headers.update(MeshSecret(settings).header)
        yield client


@pytest.fixture
async def client(settings):
    async with serving(settings) as client:
        yield client


def post(client, request):
    body = request if isinstance(request, bytes) else msgspec.msgpack.encode(request)
    return client.post("/embed", data=body, headers={"Content-Type": MSGPACK})


async def metric(client, name):
    return metric_value(await (await client.get("/metrics")).text(), f"draftmesh_worker_{name}")


async def test_the_worker_embeds_reports_and_heartbeats(client, settings, folder):
    request = EmbedRequest(inputs=[[8, 9, 10], [11] * 250], second_segments=[1, 250])
    response = msgspec.msgpack.decode(await (await post(client, request)).read(), type=EmbedResponse)
    assert response.values == results_of(load_runner(folder), request)[0].tobytes()
    assert (await metric(client, "embedded_inputs_total"), await metric(client, "rows_total")) == (2, 253)
    info = msgspec.msgpack.decode(await (await client.get("/info")).read(), type=WorkerInfo)
    assert (info.task, info.max_model_len, info.vocab_size, info.waiting) == ("embed", 250, VOCABULARY, 0)
    async with open_store(settings) as store:
        [heartbeat] = await until(lambda: store.workers(settings.model_name), "a heartbeat")
    assert heartbeat.fingerprint == info.fingerprint


async def test_bad_requests_are_refused_by_their_cause(client):
    for request, status, cause in [
        (b"\xc1", 400, "Malformed"),
        ({"inputs": [[]]}, 400, "Malformed"),
        (texts(1, 251), 400, "maximum context length is 250"),
        *((EmbedRequest(inputs=[[1], [1, id]]), 400, "Token ids") for id in (-1, VOCABULARY, 2**32 + 1)),
        (EmbedRequest(inputs=[[1], [1]], second_segments=[1]), 400, "second_segments"),
        (EmbedRequest(inputs=[[1]], second_segments=[2**62]), 400, "second_segments"),
        (EmbedRequest(inputs=[[1]], min_protocol=PROTOCOL + 1), 503, "too old"),
    ]:
        response = await post(client, request)
        assert (response.status, cause in await response.text()) == (status, True), request
    assert await metric(client, "steps_total") == 0


async def test_a_second_segment_needs_a_second_token_type():
    thread = EmbeddingThread(load_runner(BERT.with_name("xlm-roberta.gguf")), 9)
    with pytest.raises(DraftmeshError, match="only one token type"):
        await thread.embed(EmbedRequest(inputs=[[4, 5]], second_segments=[1]))


async def test_work_stops_when_the_client_leaves(client, monkeypatch):
    gate = Gate(monkeypatch)
    bulk = asyncio.ensure_future(post(client, texts(500, 250)))
    await until(gate.reached.is_set, "the first pass")
    assert await metric(client, "requests_running") == 1
    bulk.cancel()

    async def has_left():
        return await metric(client, "requests_running") == 0

    await until(has_left, "the cancellation")
    gate.opened.set()
    assert (await post(client, texts(1, 5))).status == 200
    assert await metric(client, "embedded_inputs_total") == 3


async def test_the_worker_exits_if_a_pass_hangs(settings, monkeypatch):
    exits, gate = [], Gate(monkeypatch)
    monkeypatch.setattr(embedding_app, "TICK_S", 0.001)
    monkeypatch.setattr(embedding_app, "_EXIT_DELAY_S", 0)
    monkeypatch.setattr(embedding_app.os, "_exit", exits.append)
    async with serving(settings) as client:
        await asyncio.sleep(0.2)
        assert not exits  # An idle worker makes no progress either.
        hung = asyncio.ensure_future(post(client, texts(1, 5)))
        await until(lambda: exits, "the exit")
        assert "--step-timeout-s" in await (await client.get("/health")).text()
        gate.opened.set()
        await hung
