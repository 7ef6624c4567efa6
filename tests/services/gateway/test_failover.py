"""Where a lost answer goes, and when it goes nowhere. tests/drills has real workers die."""

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.backends.failover import MAX_LOSSES
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.processes import metric_value, until
from tests.harness.scripted import complete, error_of, events


def breaking_once(script):
    return lambda job: script[1:] if job.output_ids else script[:1]


async def failovers(client, outcome):
    return metric_value(await (await client.get("/metrics")).text(), "draftmesh_failovers_total", outcome=outcome)


async def test_an_equal_fingerprint_is_preferred(start, script):
    client, *workers = await start(workers=4)
    for worker, fingerprint in zip(workers, "aabb", strict=True):
        worker.info = msgspec.structs.replace(worker.info, fingerprint=fingerprint)
        worker.script = breaking_once(script)
    await until(
        lambda: all(backend.fingerprint in "ab" for backend in client.app[MODELS].default.pool.ready()), "probes"
    )
    for seed in range(8):
        body = await (await complete(client, prompt=[5, 6], seed=seed)).json()
        assert (body["choices"][0]["text"], body["usage"]["prompt_tokens"]) == ("one two three four five", 2)
        taken = [(job, worker) for worker in workers for job in worker.requests if job.seed == seed]
        (begun, lost), (resumed, heir) = sorted(taken, key=lambda pair: pair[0].output_ids)
        assert resumed == msgspec.structs.replace(begun, output_ids=script[0].tokens)
        assert heir is not lost
        assert heir.info.fingerprint == lost.info.fingerprint


async def test_a_request_that_breaks_workers_is_not_shown_to_them_all(start):
    client, *workers = await start(workers=5)
    for frames, tries in [([], 2), ([Step(tokens=[500], sources=[UNDRAFTED])], 1 + MAX_LOSSES)]:
        for worker in workers:
            worker.script, worker.requests = frames, []
        response = await complete(client)
        assert (await error_of(response))[1]["code"] == "retries_exhausted"
        assert response.headers["x-should-retry"] == "false"
        assert sum(len(worker.requests) for worker in workers) == tries


async def test_the_gateway_runs_out_of_retries_and_earns_them_back(start, script):
    client, worker = await start(max_requests=2)
    worker.script = breaking_once(script)
    statuses = [(await complete(client)).status for _ in range(12)]
    assert statuses[:3] == [200, 200, 500]
    assert statuses[3:].count(200) == 2
    assert (await failovers(client, "resumed"), await failovers(client, "over_budget")) == (4, 8)


async def test_a_begun_answer_waits_for_room(start, script):
    client, worker = await start()
    worker.script = breaking_once(script)
    worker.refusal, worker.refuse_after = DraftmeshError("The queue is full.", status=429), 1
    response = await complete(client, stream=True)
    await until(lambda: len(worker.requests) > 1, "a refusal")
    worker.refusal = None
    assert "".join(event["choices"][0]["text"] for event in await events(response)) == "one two three four five"


async def test_a_request_is_not_blamed_for_a_lone_worker_that_is_still_dying(start, script):
    client, worker = await start()

    def dying(job):
        if job.output_ids:
            for connection in worker.server.runner.server.connections:
                connection.transport.abort()
        return script[:1]

    worker.script = dying
    status, error = await error_of(await complete(client))
    assert (status, error["message"].endswith("no other could take over.")) == (503, True)


async def test_a_worker_whose_engine_has_stopped_loses_its_requests(start):
    client, worker = await start()
    worker.proceed.clear()
    response = await complete(client, stream=True)
    worker.healthy = False
    assert "no other could take over" in (await events(response))[-1]["error"]["message"]
    assert await failovers(client, "no_backend") == 1


async def test_the_gateway_bounds_its_requests_and_their_time(start):
    client, worker = await start(max_requests=1, request_timeout_s=2)
    worker.proceed.clear()
    stream = await complete(client, stream=True)
    assert ((await complete(client)).status, (await client.get("/health")).status) == (429, 200)
    assert (await events(stream))[-1]["error"]["code"] == "deadline"
    assert (await complete(client)).status == 504
    await until(lambda: not worker.open, "the work to end")
