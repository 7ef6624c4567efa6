"""The life of a corpus in a mesh of real processes."""

import asyncio
import json

import pytest
import pytest_asyncio

from draftmesh.shared.tenants import tenant_header
from tests.harness.calls import TOKENS, answer, call, complete, is_drafted, listed, put
from tests.harness.processes import run_command, until, until_healthy

LEARN_SOON = ["--learn-interval-s", 0.1]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tiny(start_module_cluster):
    return await start_module_cluster(ingest=True, ingest_flags=LEARN_SOON)


async def until_learned(cluster, outputs):
    async def has_learned():
        return (await listed(cluster.gateway)).get("learned", {}).get("tokens") == outputs * TOKENS

    await until(has_learned, f"{outputs} outputs to be learned")


def files_of(tiny, corpus):
    return list(tiny.folder.rglob(corpus["version"]))


async def test_a_corpus_is_created_chosen_replaced_appended_to_and_deleted(tiny):
    gateway = tiny.gateway
    texts = [await answer(gateway, seed) for seed in range(3)]
    assert not await is_drafted(gateway, 0)
    await put(tiny.gateway, "a", texts[0])
    await put(tiny.gateway, "{b} é", texts[1])
    choices = (None, [], ["a"], ["{b} é"])
    drafted = [[await is_drafted(gateway, seed, corpora=names) for seed in (0, 1)] for names in choices]
    assert drafted == [[True, True], [False, False], [True, False], [False, True]]

    await put(tiny.gateway, "a", texts[2])
    assert [await is_drafted(gateway, seed) for seed in (0, 2)] == [False, True]
    appends = [call(gateway, "POST", "/v1/corpora/a/append", data=text) for text in texts[:2]]
    assert sorted(corpus["documents"] for corpus in await asyncio.gather(*appends)) == [2, 3]
    assert [await is_drafted(gateway, seed, corpora=["a"]) for seed in range(3)] == [True] * 3
    await call(gateway, "POST", "/v1/corpora/a/append", 403, data="w1", headers={"Origin": "null"})

    # A client cannot say who it is: as the tenant "acme" it could not delete the operator's corpora.
    for name, corpus in (await listed(tiny.gateway)).items():
        assert await call(gateway, "GET", f"/v1/corpora/{name}") == corpus
        assert len(files_of(tiny, corpus)) == 2
        deletion = await call(gateway, "DELETE", f"/v1/corpora/{name}", headers=tenant_header("acme"))
        assert deletion == {"id": name, "object": "corpus", "deleted": True, "pending_workers": 0}
        assert not files_of(tiny, corpus)
    refusals = [await call(gateway, method, "/v1/corpora/a", 404) for method in ("GET", "DELETE")]
    refusals.append(await complete(gateway, 0, 404, corpora=["a"], stream=True))
    assert {refusal["error"]["code"] for refusal in refusals} == {"corpus_not_found"}
    assert not await is_drafted(gateway, 0)
    assert await listed(tiny.gateway) == {}


async def test_sglangs_routes(tiny):
    async def post(route, status=200, **body):
        reply = await call(tiny.gateway, "POST", f"/{route}_external_corpus", status, json=body)
        assert reply.pop("success") == (status == 200)
        return reply

    added = await post("add", corpus_id="docs", documents=["ab", "c"])
    assert (added["corpus_id"], added["loaded_token_count"]) == ("docs", 3)
    unnamed = (await post("add", documents=["d"]))["corpus_id"]
    assert "already exists" in (await post("add", 400, corpus_id="docs", documents=["w1"]))["message"]
    assert "file_path" in (await post("add", 400, file_path="corpus.jsonl"))["message"]
    assert "corpus_id" in (await post("remove", 400))["message"]
    counts = {"success": True, "message": "", "corpus_token_counts": {"docs": 3, unnamed: 1}}
    assert await call(tiny.gateway, "GET", "/list_external_corpora") == counts
    for name in ("docs", unnamed, "unknown"):
        await post("remove", corpus_id=name)
    assert await listed(tiny.gateway) == {}


async def test_a_restart_keeps_corpora_and_learning_and_honours_deletions(tiny):
    learners = [tiny.add("gateway", "--ingest-url", tiny.ingest.url, "--learn") for _ in range(2)]
    (worker,) = tiny.workers
    await tiny.ready()
    await put(tiny.gateway, "kept", await answer(tiny.gateway, 0))
    doomed = await put(tiny.gateway, "doomed", await answer(tiny.gateway, 1))
    await asyncio.gather(answer(learners[0], 2), answer(learners[1], 3))
    await until_learned(tiny, 2)

    tiny.ingest.kill()
    await answer(learners[0], 4)
    worker.kill()
    [copy] = tiny.folder.glob(f"data/corpora/*/{doomed['version']}")
    snapshot = copy.read_bytes()
    assert (await run_command("corpora", "delete", "doomed", *tiny.flags)).returncode == 0
    # Once the worker's heartbeat has expired, the command removes its copy too. It could not on another machine.
    copy.write_bytes(snapshot)
    assert files_of(tiny, doomed) == [copy]
    tiny.ingest.start()
    await until_healthy(tiny.ingest)
    await until_learned(tiny, 3)
    worker.start()
    await until_healthy(worker, tiny.gateway)

    assert not files_of(tiny, doomed)
    assert [await is_drafted(tiny.gateway, seed) for seed in range(6)] == [True, False, True, True, True, False]
    direct = await run_command("corpora", "list", "--json", *tiny.flags)
    assert json.loads(direct.stdout)["data"] == list((await listed(tiny.gateway)).values())
    table = (await run_command("corpora", "list", "--url", tiny.gateway.url)).stdout
    assert [row.split()[:2] for row in table.splitlines()] == [["Name", "Documents"], ["kept", "1"], ["learned", "3"]]

    await call(tiny.gateway, "DELETE", "/v1/corpora/learned")
    assert not await is_drafted(tiny.gateway, 2)
    assert (await run_command("corpora", "delete", "kept", "--url", tiny.gateway.url)).stdout == "Deleted 'kept'.\n"
    assert not list(tiny.folder.glob("data/corpora/*/????????*"))


async def test_on_redis_each_worker_drafts_what_the_other_wrote(start_cluster):
    mesh = await start_cluster(
        workers=2,
        redis=True,
        ingest=True,
        ingest_flags=LEARN_SOON,
        gateway_flags=["--learn", "--routing", "round-robin"],
    )

    async def outputs():
        return [await worker.metric("draftmesh_worker_output_tokens_total") / TOKENS for worker in mesh.workers]

    assert [await is_drafted(mesh.gateway, seed) for seed in (0, 1)] == [False, False]
    assert await outputs() == [1, 1]
    await until_learned(mesh, 2)
    for worker in mesh.workers:
        await worker.until_metric("draftmesh_worker_corpus_tokens", 2 * TOKENS, kind="learned")
    assert [await is_drafted(mesh.gateway, seed) for seed in (1, 0)] == [True, True]
    assert await outputs() == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "words"), [(["delete", "x"], "--model"), (["delete", "x", "--model", "m"], "no corpus")]
)
async def test_the_command_names_its_faults(tmp_path, arguments, words):
    result = await run_command("corpora", *arguments, "--data-dir", tmp_path)
    assert result.returncode == 1
    assert words in result.stderr
    assert "Traceback" not in result.stderr
