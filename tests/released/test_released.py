"""What each release stored still opens, and what it offered is still there. record.py made the folders beside this."""

import json
import shutil
from pathlib import Path

import pytest

import draftmesh
from tests.harness.calls import call, complete, drafted, listed
from tests.harness.cluster import Cluster
from tests.harness.processes import run_command
from tests.harness.redis import RedisServer
from tests.released.record import ADMIN_KEY, SEEDS, TENANT_KEY, batch_answers, flags, key_flags, metric_names, run_batch


def releases_with(name):
    releases = [path.parent for path in Path(__file__).parent.glob(f"*/{name}")]
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


every_release = releases_with("recorded.json")


@pytest.fixture
def recorded(release):
    return json.loads((release / "recorded.json").read_bytes())


def offered(document):
    """Every route, with its statuses and media types, and every field of its schemas."""
    found = set()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            bodies = operation["responses"] | {"body": operation.get("requestBody", {})}
            found |= {(method, path, part, media) for part, body in bodies.items() for media in body.get("content", ())}
    schemas = document["components"]["schemas"]
    return found | {(name, field) for name, schema in schemas.items() for field in schema.get("properties", ())}


@every_release
def test_flags(recorded):
    today = flags()
    assert {command: set(own) - set(today[command]) for command, own in recorded["flags"].items()} == {
        command: set() for command in recorded["flags"]
    }


@every_release
def test_snapshots(release, recorded):
    for name, corpus in recorded["folder"]["corpora"].items():
        [path] = release.glob(f"store/*/snapshots/{corpus['version']}")
        ids = [ord(letter) - 30 for letter in recorded["folder"]["texts"][name]]
        snapshot = draftmesh.Corpus(path)
        assert len(snapshot) == len(ids)
        with draftmesh.Drafter().open(ids[:30], corpora=[snapshot]) as session:
            assert session.propose(1).tokens == ids[30:31]


@every_release
@pytest.mark.parametrize("store", ["folder", "redis"])
async def test_a_store_and_the_services(release, recorded, store, tiny_chat_model, tmp_path):
    with Cluster(tmp_path, tiny_chat_model) as cluster:
        if store == "redis":
            cluster.flags += [
                "--redis-url",
                cluster.enter_context(RedisServer(tmp_path / "redis", release / "dump.rdb")).url,
            ]
        else:
            shutil.copytree(release / "store", tmp_path / "data/store")
        await cluster.start(ingest=True, kv_index=True, gateway_flags=key_flags(tmp_path))
        gateway = cluster.gateway
        was_shared = recorded[store]["corpora"]["common"].get("shared", False)  # 278ac6a had no sharing.
        assert (await listed(gateway, key=TENANT_KEY)).keys() == {"own", "learned", *["common"] * was_shared}
        await call(gateway, "PATCH", "/v1/corpora/common", key=ADMIN_KEY, json={"shared": True})
        corpora = await listed(gateway, key=TENANT_KEY)
        for name, before in recorded[store]["corpora"].items():
            assert before.items() <= corpora[name].items()
            assert not corpora[name]["damaged"]
            reply = await complete(gateway, SEEDS[name], key=TENANT_KEY, corpora=[name])
            assert (reply["choices"][0]["text"], drafted(reply)) == (recorded[store]["texts"][name], True)

        await call(gateway, "POST", "/v1/corpora/own/append", key=TENANT_KEY, json={"documents": ["more"]})
        assert (await listed(gateway, key=TENANT_KEY))["own"]["documents"] == 2
        today = await metric_names(cluster)
        assert [
            name for service, names in recorded["metrics"].items() for name in names if name not in today[service]
        ] == []
        openapi = await call(gateway, "GET", "/openapi.json", key=ADMIN_KEY)
        assert offered(json.loads((release / "openapi.json").read_bytes())) - offered(openapi) == set()


@releases_with("batch-output.jsonl")
async def test_a_half_done_batch_resumes(release, recorded, tiny_chat_model, tmp_path):
    shutil.copy(release / "batch-output.jsonl", output := tmp_path / "batch-output.jsonl")
    finished = output.read_bytes().splitlines()[:2]
    assert (await run_batch(tmp_path, tiny_chat_model)).returncode == 0
    lines = output.read_bytes().splitlines()
    assert (lines[:2], len(lines), batch_answers(lines)) == (finished, 4, recorded["batch"])


@releases_with("requests.jsonl")
async def test_a_request_log_is_replayed_and_ingested(release, recorded, tiny_chat_model, tmp_path):
    log, options = release / "requests.jsonl", ("--model", tiny_chat_model, "--json")
    texts = recorded["folder"]["texts"].values()
    forecast = json.loads((await run_command("replay", log, *options)).stdout)
    corpus = json.loads((await run_command("ingest", log, "--name", "log", "--data-dir", tmp_path, *options)).stdout)
    assert (forecast["output_tokens"], corpus["documents"], corpus["tokens"]) == (
        sum(map(len, texts)),
        len(texts),
        sum(map(len, texts)),
    )
