"""`draftmesh heads` and `/v1/heads`, against real services whose gateway has keys."""

import json
import stat
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
import pytest_asyncio

from draftmesh.client.heads import ServerHeads
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.shared.head_api import HEAD_TYPE
from draftmesh.shared.head_file import write_head
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store.base import HEAD_CHANGED
from draftmesh.shared.store.heads import HEAD_DELETED
from draftmesh.shared.training_folders import TrainingFolders
from tests.harness.calls import LETTERS, call, complete
from tests.harness.cluster import MODEL_NAME
from tests.harness.heads import head_path, publish_head, random_head, random_signature, with_every_scale
from tests.harness.processes import run_command

ANN, BOB, ADMIN = (f"{who}-0123456789abcdef" for who in ("a", "b", "admin"))
MAX_UPLOAD_BYTES = 4 << 20


@pytest.fixture(scope="module")
def signature(tiny_chat_model):
    return model_signature(open_model(str(tiny_chat_model)))


@pytest.fixture
def foreign(signature, tmp_path):
    """A head for a model of the same shapes and tokenizer."""
    shapes = {name: getattr(signature, name) for name in signature.__struct_fields__}
    return head_path(tmp_path, random_signature(**shapes | {"matrices": signature.matrices[2:] + b"\0\0"}), "foreign")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(start_module_cluster, tmp_path_factory):
    keys = tmp_path_factory.mktemp("tenants") / "keys"
    keys.write_text(f"annabel {ANN}\nbob {BOB}\n")
    return await start_module_cluster(
        ingest=True,
        ingest_flags=["--max-upload-bytes", MAX_UPLOAD_BYTES],
        gateway_flags=["--api-keys-file", keys, "--admin-key", ADMIN],
    )


def heads_of(cluster, key):
    return ServerHeads(cluster.gateway.url, key, "")


async def upload(cluster, key, status, data, query="", **headers):
    headers = {"Content-Type": HEAD_TYPE} | {name.replace("_", "-"): value for name, value in headers.items()}
    return await call(cluster.gateway, "PUT", f"/v1/heads/own{query}", status, key=key, data=data, headers=headers)


async def test_a_tenant_imports_exports_and_deletes_its_head(cluster, signature, tmp_path):
    [worker], ann = cluster.workers, heads_of(cluster, ANN)
    file, server = head_path(tmp_path, signature), ["--url", cluster.gateway.url, "--api-key", ANN]
    imported = await run_command("heads", "import", file, *server)
    assert (imported.stdout, imported.stderr) == (
        "Imported a head trained on 1,000 tokens, with a hit rate of 50.0%.\n",
        "",
    )
    assert await worker.metric("draftmesh_worker_heads", kind="tenant") == 1
    async with aiohttp.request("GET", f"{worker.url}/metrics") as response:
        exposition = await response.text()
    state = await ann.list()
    assert "annabel" not in exposition
    assert state.own.version not in exposition
    assert [(await heads_of(cluster, key).list()).data for key in (BOB, ADMIN)] == [[], []]

    await ann.download(copy := tmp_path / "copy")
    assert (copy.read_bytes(), stat.S_IMODE(copy.stat().st_mode)) == (file.read_bytes(), 0o600)
    with pytest.raises(DraftmeshError, match="There is no head"):
        await heads_of(cluster, BOB).download(copy)
    assert copy.read_bytes() == file.read_bytes()

    examples = TrainingFolders(cluster.folder / "data", MODEL_NAME).open("annabel", state.generation)
    local = TrainingFolders.for_server(tmp_path, cluster.gateway.url, ANN, MODEL_NAME).open("", state.generation)
    deleted = await run_command("heads", "delete", *server, "--data-dir", tmp_path)
    assert (deleted.stdout, deleted.stderr) == ("Deleted the head, and what was kept to train it.\n", "")
    assert (examples.exists(), local.exists()) == (False, False)
    assert await worker.metric("draftmesh_worker_heads", kind="tenant") == 0
    with pytest.raises(DraftmeshError) as caught:
        await ann.publish(file, generation=state.generation, replaces=None)
    assert caught.value.code == HEAD_DELETED


async def test_a_tenant_cannot_get_the_models_weights_from_a_head_that_was_trained_for_it(cluster, signature, tmp_path):
    file, store = head_path(tmp_path, signature), ["--model", MODEL_NAME, "--data-dir", cluster.folder / "data"]
    for tenant, key in (["--tenant", "annabel"], ANN), ([], ADMIN):
        await run_command("heads", "import", file, *tenant, *store)
        assert not (await heads_of(cluster, key).list()).own.uploaded
    refusal = await call(cluster.gateway, "GET", "/v1/heads/own/content", 403, key=ANN)
    assert "a part of the model's weights" in refusal["error"]["message"]
    await heads_of(cluster, ADMIN).download(tmp_path / "copy")
    for key in ANN, ADMIN:
        await heads_of(cluster, key).delete()


async def test_a_head_drafts_for_its_tenant_alone_and_no_weights_change_an_answer(cluster, signature, tmp_path):
    async def head_nodes(key, seed, **fields):
        """The nodes that the head drafted for an answer, which must be the one that no speculation gives."""
        plain = await complete(cluster.gateway, seed, key=key, speculation=False)
        reply = await complete(cluster.gateway, seed, key=key, cache_salt=str(seed), **fields)
        assert reply["choices"] == plain["choices"]
        assert plain["metrics"]["draft_sources"]["head"] == {"accepted": 0, "rejected": 0}
        return reply["metrics"]["draft_sources"]["head"]

    ann, head = heads_of(cluster, ANN), random_head(signature)
    letters = np.resize(np.int32([*LETTERS, *range(100, 200)]), len(head.arrays["token_ids"]))
    head = replace(head, arrays=head.arrays | {"token_ids": letters})
    for seed, extreme in enumerate([np.finfo(np.float16).max, 0]):
        write_head(tmp_path / "head", replace(head, arrays=with_every_scale(head.arrays, extreme)))
        assert (await publish_head(ann, tmp_path / "head")).pending_workers == 0
        await head_nodes(ANN, seed)

    write_head(tmp_path / "head", head)
    await publish_head(ann, tmp_path / "head")
    before = (await call(cluster.gateway, "GET", "/v1/stats", key=ANN))["by_source"].get("head", 0)
    accepted = (await head_nodes(ANN, 2, corpora=[]))["accepted"]
    assert (await call(cluster.gateway, "GET", "/v1/stats", key=ANN))["by_source"]["head"] - before == accepted > 0
    assert await cluster.workers[0].metric("draftmesh_worker_heads", kind="tenant", place="memory") == 1
    assert sum((await head_nodes(BOB, 3)).values()) == 0
    await ann.delete()
    assert sum((await head_nodes(ANN, 4)).values()) == 0


async def test_only_the_admin_shares_and_a_bad_upload_changes_nothing(cluster, signature, foreign, tmp_path):
    admin, bob, file = heads_of(cluster, ADMIN), heads_of(cluster, BOB), head_path(tmp_path, signature)
    head = await publish_head(admin, file, shared=True)
    assert (head.pending_workers, [each.id for each in (await bob.list()).data]) == (0, ["operator"])
    assert await cluster.workers[0].metric("draftmesh_worker_head_hit_rate", version=head.version) == 0.5
    await call(cluster.gateway, "PATCH", "/v1/heads/own", 403, key=BOB, json={"shared": False})
    await call(cluster.gateway, "GET", "/v1/heads/own/content", 404, key=BOB)
    await upload(cluster, BOB, 403, file.read_bytes(), "?shared=true")

    async def in_chunks():
        for _ in range(5):
            yield bytes(MAX_UPLOAD_BYTES // 4)

    content = file.read_bytes()
    for status, cause, data, headers in (
        (400, "The upload is not a usable head: it is damaged", content[:-1], {}),
        (400, "The upload is not a usable head", b"", {}),
        (400, "The upload was trained for another model", foreign.read_bytes(), {}),
        (412, "The head has changed", content, {"If_Match": '"0"'}),
        (413, "--max-upload-bytes", in_chunks(), {}),
        (415, HEAD_TYPE, content, {"Content_Type": "text/plain"}),
    ):
        assert cause in (await upload(cluster, ADMIN, status, data, **headers))["error"]["message"]
    await call(cluster.gateway, "DELETE", "/v1/heads/own", 412, key=ADMIN, headers={"If-Match": '"0"'})
    with pytest.raises(DraftmeshError) as caught:
        await admin.publish(file, generation=(await admin.list()).generation, replaces=None)
    assert (caught.value.code, (await admin.list()).own.version) == (HEAD_CHANGED, head.version)

    assert ((await admin.share(False)).pending_workers, (await bob.list()).data) == (0, [])


async def test_the_commands_need_no_server(tiny_chat_model, signature, foreign, tmp_path):
    async def heads(*arguments):
        return await run_command("heads", *arguments, "--model", tiny_chat_model, "--data-dir", tmp_path / "data")

    file = head_path(tmp_path, signature, created=86400)
    assert (await heads("import", file, "--shared")).returncode == 0
    assert f"{foreign} was trained for another model" in (await heads("import", foreign)).stderr
    row = (await heads("list", "--tenant", "ann")).stdout.splitlines()[1].split()
    assert row == ["operator", "1,000", "50.0%", f"{file.stat().st_size:,}", "1970-01-02", "00:00", "shared"]
    await heads("export", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == file.read_bytes()

    folders = TrainingFolders(tmp_path / "data", str(tiny_chat_model))
    own, anns = folders.open("", ""), folders.open("ann", "")
    assert (await heads("delete")).stdout == "Deleted the head, and what was kept to train it.\n"
    assert (own.exists(), anns.exists(), json.loads((await heads("list", "--json")).stdout)["data"]) == (
        False,
        True,
        [],
    )
