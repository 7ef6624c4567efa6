"""`--train`, with real processes."""

import asyncio
import os
import secrets
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import msgspec
import pytest

from draftmesh.cli.greeting import greeting
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.training.examples import hash_of, is_held_out, read_examples
from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.wire import MSGPACK, GenerateRequest
from draftmesh.training.destinations import open_destination
from draftmesh.training.settings import TrainSettings
from tests.harness.calls import call
from tests.harness.processes import live_processes, until

ANN, BOB = "ann-key-0123456789", "bob-key-0123456789"
TOKENS = 100
_PROMPTS = [[3 + number, 7, 8] for number in range(200)]
HELD_OUT = [prompt for prompt in _PROMPTS if is_held_out(hash_of(prompt))][:3]
PROMPTS = HELD_OUT + [prompt for prompt in _PROMPTS if not is_held_out(hash_of(prompt))][:40]


def stored(data_dir):
    return [example for folder in data_dir.glob("training/*/*/traffic-*") for example in read_examples(folder)]


def trainers(workers):
    """The process id of each training, with the worker that it belongs to."""
    by_pid = {worker.process.pid: worker for worker in workers}
    return [(pid, by_pid[parent]) for pid, (parent, _) in live_processes().items() if parent in by_pid]


def is_stopped(pid):
    return ") T " in Path(f"/proc/{pid}/stat").read_text()


async def ask(gateway, prompt, key, **fields):
    body = {"prompt": prompt, "seed": 1, "temperature": 0.3, "max_tokens": TOKENS, "ignore_eos": True} | fields
    return await call(gateway, "POST", "/v1/completions", key=key, json=body)


async def ask_as_an_older_gateway(cluster, worker):
    """Such a gateway does not say whether a request was salted."""
    fields = msgspec.to_builtins(GenerateRequest(prompt_ids=[5], max_tokens=9, ignore_eos=True, tenant="bob"))
    del fields["may_learn"]
    headers = {"Content-Type": MSGPACK} | await cluster.secret_header()
    async with aiohttp.request(
        "POST", f"{worker.url}/generate", headers=headers, data=msgspec.msgpack.encode(fields)
    ) as reply:
        assert reply.status == 200
        await reply.read()


async def test_a_mesh_trains_in_idle_time_for_the_tenant_alone_and_forgets_on_deletion(start_cluster, tmp_path, capsys):
    (tmp_path / "keys").write_text(f"ann {ANN}\nbob {BOB}\n")
    cluster = await start_cluster(
        workers=2,
        ingest=True,
        worker_flags=["--train", "--train-after-tokens", len(PROMPTS) * (TOKENS - 1)],
        gateway_flags=["--api-keys-file", tmp_path / "keys", "--request-log", tmp_path / "log"],
    )
    gateway, data_dir = cluster.gateway, cluster.folder / "data"
    await ask(gateway, PROMPTS[0], BOB, cache_salt="private")
    await ask(gateway, [9, 9], ANN, cache_salt="private")
    await ask_as_an_older_gateway(cluster, cluster.workers[0])
    answers = await asyncio.gather(*(ask(gateway, prompt, ANN) for prompt in PROMPTS))

    for is_own_request in False, True:
        [(pid, owner)] = await until(lambda: trainers(cluster.workers), "a training to start")
        await until(lambda: os.getpriority(os.PRIO_PROCESS, pid), "it to lower its priority")  # noqa: B023
        await until(lambda: not is_stopped(pid), "the training to run")  # noqa: B023
        [worker] = (each for each in cluster.workers if (each is owner) == is_own_request)
        await ask_as_an_older_gateway(cluster, worker)
        await until(lambda: is_stopped(pid), "the training to stop", timeout_s=5)  # noqa: B023

    with suppress(PermissionError):  # Other tests keep the cores busy.
        os.setpriority(os.PRIO_PROCESS, pid, 0)

    examples = stored(data_dir)
    assert sorted(example.id for example in examples) == sorted(map(hash_of, PROMPTS))
    assert {(example.path_rows, len(example.prompt_ids)) for example in examples} == {(TOKENS - 1, 0)}
    assert {example.id for example in examples if example.held_out} == set(map(hash_of, HELD_OUT))
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in data_dir.glob("training/*/*/**/*"))
    assert (tmp_path / "log").read_text().count('"salted":true') == 2

    async def drafted_by_a_head(key):
        reply = await ask(gateway, HELD_OUT[0], key, cache_salt=secrets.token_hex())  # A new scope has no history.
        assert reply["choices"] == answers[0]["choices"]
        return reply["metrics"]["draft_sources"]["head"]["accepted"] > 0

    await until(lambda: '"head trained"' in owner.log(), "the training to end")
    [head] = (await call(gateway, "GET", "/v1/heads", key=ANN))["data"]
    assert (head["from_traffic"], head["training_tokens"]) == (True, 40 * (TOKENS - 1))
    await until(lambda: drafted_by_a_head(ANN), "a worker to load the head")
    assert not await drafted_by_a_head(BOB)
    assert sum(worker.log().count("head training started") for worker in cluster.workers) == 1

    # The server made this head, so `train --url` gets no copy to compare with.
    settings = TrainSettings(url=gateway.url, api_key=ANN, data_dir=str(tmp_path))
    destination = await asyncio.to_thread(open_destination, settings, "")
    await asyncio.to_thread(destination.copy_incumbent, tmp_path / "copy")
    assert (destination.tenant, destination.uncopied_hit_rate) == ("ann", head["hit_rate"])
    assert "its recorded hit rate counts" in capsys.readouterr().err
    # The key decides whose head it is, so it must not get another tenant's rows.
    with pytest.raises(DraftmeshError, match="does not know this key as bob's"):
        await asyncio.to_thread(open_destination, replace(settings, tenant="bob"), "")

    await call(gateway, "DELETE", "/v1/heads/own", key=ANN)
    await until(lambda: not list(data_dir.glob("training/*/*/*")), "the examples to be deleted")


def test_the_greeting_says_where_examples_are_kept(tmp_path):
    offers = [Offer(name="m", path="m")]
    options = {"has_keys": False, "learn": False, "could_use_kernels": False, "stored": []}
    assert f"(--train). Their hidden states are kept in {tmp_path}," in greeting(
        "", offers, examples_in=tmp_path, **options
    )
    assert "--train" not in greeting("", offers, examples_in=None, **options)
