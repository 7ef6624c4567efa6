"""What each release stored still opens, and what it offered is still there. record.py made the folders beside this."""

import json
import shutil
from pathlib import Path

import pytest

import draftmesh
from tests.harness.calls import call, complete, drafted, listed
from tests.harness.cluster import Cluster
from tests.harness.redis import RedisServer
from tests.released.record import ADMIN_KEY, SEEDS, TENANT_KEY, flags, key_flags, metric_names

pytestmark = pytest.mark.parametrize(
    "release", [p.parent for p in Path(__file__).parent.glob("*/recorded.json")], ids=lambda p: p.name
)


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


def test_flags(recorded):
    today = flags()
    assert {command: set(own) - set(today[command]) for command, own in recorded["flags"].items()} == {
        command: set() for command in recorded["flags"]
    }


def test_snapshots(release, recorded):
    for name, corpus in recorded["folder"]["corpora"].items():
        [path] = release.glob(f"store/*/snapshots/{corpus['version']}")
        ids = [ord(letter) - 30 for letter in recorded["folder"]["texts"][name]]
        snapshot = draftmesh.Corpus(path)
        assert len(snapshot) == len(ids)
        with draftmesh.Drafter().open(ids[:30], corpora=[snapshot]) as session:
            assert session.propose(1).tokens == ids[30:31]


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
        assert (await listed(gateway, key=TENANT_KEY)).keys() == {"own", "learned"}  # Stored corpora start unshared.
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
