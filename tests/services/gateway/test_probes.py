"""Which workers that miss their probes are given up. tests/drills has real ones that are busy or frozen."""

import asyncio
import socket
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.backends import worker as backend
from tests.harness.processes import free_port, until
from tests.harness.scripted import ScriptedWorker, complete, events


@pytest.fixture
def silenced(start, monkeypatch):
    """Starts a stream on a worker with this KV events port, which then answers no more probes."""
    is_silent, health = asyncio.Event(), ScriptedWorker._health

    async def hang_once_silent(self, request):
        await asyncio.sleep(3600 * is_silent.is_set())
        return await health(self, request)

    monkeypatch.setattr(ScriptedWorker, "_health", hang_once_silent)

    async def silenced(port):
        client, worker = await start()
        worker.info = msgspec.structs.replace(worker.info, kv_events=f"tcp://127.0.0.1:{port}")
        await until(lambda: client.app[MODELS].default.pool.worker_infos()[0].kv_events, "a probe")
        worker.proceed.clear()
        response = await complete(client, stream=True)
        monkeypatch.setattr(backend, "_PROBE_TIMEOUTS_S", (0.4, 0.2))
        monkeypatch.setattr(backend, "_PULSE_AFTER_S", 0)
        is_silent.set()
        return client.app[MODELS].default.pool.ready()[0], response

    return silenced


@pytest.mark.parametrize("accepts", [True, False])
async def test_a_port_that_does_not_greet_is_no_sign_of_life(silenced, accepts):
    with ExitStack() as stack:
        port = free_port()
        if accepts:
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        worker, response = await silenced(port)
        assert "The worker stopped" in (await events(response))[-1]["error"]["message"]
    assert not worker.is_slow


async def test_a_worker_that_only_greets_is_given_up_in_the_end(silenced, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_SILENT_PROBES", 4)
    with zmq.Context() as context, context.socket(zmq.PUB) as publisher:
        publisher.bind(f"tcp://127.0.0.1:{(port := free_port())}")
        worker, response = await silenced(port)
        assert "The worker stopped" in (await events(response))[-1]["error"]["message"]
    assert worker.is_slow
