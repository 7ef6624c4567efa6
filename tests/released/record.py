"""Records what a release stores and offers: python -m tests.released.record FOLDER, with that release installed."""

import asyncio
import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.tiny_model import write_tiny_model
from draftmesh.cli.main import app
from tests.harness.calls import call, complete, listed
from tests.harness.cluster import Cluster
from tests.harness.processes import run_command, until
from tests.test_docs import flags_of

TENANT_KEY, ADMIN_KEY = "key-of-acme-0123456789", "key-of-admin-0123456789"
SEEDS = {"common": 1, "own": 2, "learned": 3}
"""Each corpus holds the answer with this seed."""


BATCH = [
    {"custom_id": name, "url": "/v1/completions", "body": {"seed": seed, "prompt": name, "max_tokens": 8}}
    for seed, name in enumerate(["first", "second", "third", "fourth"])
]


async def run_batch(folder, model):
    """Answers `BATCH` into batch-output.jsonl. The model is named by a path that is the same in any `folder`."""
    (folder / "batch.jsonl").write_text("".join(json.dumps(row) + "\n" for row in BATCH))
    (folder / "tiny").symlink_to(model)
    with contextlib.chdir(folder):
        return await run_command("batch", "batch.jsonl", "-o", "batch-output.jsonl", "--model", "./tiny")


async def half_done_batch(out):
    """Leaves the output as a killed run would: two rows and a part of the third. Returns all the answers."""
    with tempfile.TemporaryDirectory() as scratch:
        await run_batch(folder := Path(scratch), write_tiny_model(Path(tempfile.mkdtemp(dir=scratch))))
        lines = (folder / "batch-output.jsonl").read_text().splitlines(keepends=True)
    (out / "batch-output.jsonl").write_text("".join(lines[:2]) + lines[2][:60])
    return batch_answers(lines)


def batch_answers(lines):
    return {row["custom_id"]: row["response"]["body"]["choices"][0]["text"] for row in map(json.loads, lines)}


def key_flags(folder):
    (folder / "keys").write_text(f"acme {TENANT_KEY}\n")
    return ["--api-keys-file", folder / "keys", "--admin-key", ADMIN_KEY]


def flags():
    return {name: sorted(flags_of(app[name])) for name in app if not name.startswith("-")}


async def metric_names(cluster):
    """With their labels."""
    found = {}
    for name in "gateway", "ingest", "kv_index", "worker":
        service = cluster.workers[0] if name == "worker" else getattr(cluster, name)
        async with aiohttp.request("GET", f"{service.url}/metrics") as response:
            samples = [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]
        found[name] = sorted({f"{sample.name}{{{','.join(sorted(sample.labels))}}}" for sample in samples})
    return found


async def fill(cluster):
    gateway, texts = cluster.gateway, {}
    for name, seed in SEEDS.items():
        salt = {} if name == "learned" else {"cache_salt": "is not learned"}
        texts[name] = (await complete(gateway, seed, key=TENANT_KEY, **salt))["choices"][0]["text"]
    for name, key in ("common", ADMIN_KEY), ("own", TENANT_KEY), ("deleted", TENANT_KEY):
        await call(gateway, "PUT", f"/v1/corpora/{name}", key=key, json={"documents": [texts.get(name, "gone")]})
    await call(gateway, "PATCH", "/v1/corpora/common", key=ADMIN_KEY, json={"shared": True})
    await call(gateway, "DELETE", "/v1/corpora/deleted", key=TENANT_KEY)

    async def all_three():
        corpora = await listed(gateway, key=TENANT_KEY)
        return len(corpora) == 3 and corpora

    return {"texts": texts, "corpora": await until(all_three, "the learned corpus")}


async def main(out):
    out.mkdir(parents=True)
    recorded = {"flags": flags(), "batch": await half_done_batch(out)}
    for store in "folder", "redis":
        with (
            tempfile.TemporaryDirectory() as scratch,
            Cluster(Path(scratch), write_tiny_model(Path(scratch))) as cluster,
        ):
            gateway_flags = ["--learn", "--request-log", cluster.folder / "requests.jsonl", *key_flags(cluster.folder)]
            await cluster.start(redis=store == "redis", ingest=True, kv_index=True, gateway_flags=gateway_flags)
            recorded[store] = await fill(cluster)
            recorded["metrics"] = await metric_names(cluster)
            openapi = await call(cluster.gateway, "GET", "/openapi.json", key=ADMIN_KEY)
            cluster.workers[0].stop()
            if store == "redis":
                cluster.redis.client.save()
                shutil.copy(cluster.redis.folder / "dump.rdb", out)
            else:
                shutil.copytree(cluster.folder / "data/store", out / "store")
                shutil.copy(cluster.folder / "requests.jsonl", out)
    (out / "openapi.json").write_text(json.dumps(openapi) + "\n")
    (out / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
