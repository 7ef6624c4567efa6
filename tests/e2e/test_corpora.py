"""The life of a corpus in a mesh of real processes, on a tiny model whose words are `w0` to `w100`."""

import asyncio
import json
from contextlib import ExitStack
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio
from tokenizers import Tokenizer, models, pre_tokenizers

from draftmesh.shared.tenants import tenant_header
from tests.harness.models import VOCABULARY
from tests.harness.processes import Service, run_command, until, until_healthy

TOKENS = 64


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tiny(tiny_model, tmp_path_factory):
    """Of the three gateways, only `learners` have --learn."""
    model, folder = tiny_model(), tmp_path_factory.mktemp("corpora")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(model / "tokenizer.json"))
    flags = ["--model", model, "--data-dir", folder]
    with ExitStack() as stack:
        worker, ingest = (
            stack.enter_context(Service(folder, *command, *flags))
            for command in (
                ["worker", "--fixed-draft", "--draft-tokens", 15, "--threads", 1],
                ["ingest-server", "--learn-interval-s", 0.1],
            )
        )
        gateway, *learners = (
            stack.enter_context(Service(folder, "gateway", *flags, "--ingest-url", ingest.url, *learn))
            for learn in ([], ["--learn"], ["--learn"])
        )
        await until_healthy(worker, ingest, gateway, *learners)
        yield SimpleNamespace(
            worker=worker, ingest=ingest, gateway=gateway, learners=learners, folder=folder, flags=flags
        )


async def call(service, method, path, status=200, **options):
    async with aiohttp.request(method, service.url + path, **options) as response:
        assert response.status == status, await response.text()
        return await response.json()


async def complete(gateway, seed, status=200, **fields):
    """Sampled, so that only a corpus that holds this very answer can draft it."""
    body = {"prompt": "w5 w6", "seed": seed, "temperature": 2, "max_tokens": TOKENS, "ignore_eos": True} | fields
    return await call(gateway, "POST", "/v1/completions", status, json=body)


async def answer(gateway, seed):
    return (await complete(gateway, seed, speculation=False))["choices"][0]["text"]


async def is_drafted(gateway, seed, **fields):
    await call(gateway, "POST", "/flush_cache")
    return (await complete(gateway, seed, **fields))["metrics"]["num_steps"] < TOKENS / 2


async def put(tiny, name, *documents):
    return await call(tiny.gateway, "PUT", f"/v1/corpora/{name}", json={"documents": documents})


async def listed(tiny):
    return {corpus["id"]: corpus for corpus in (await call(tiny.gateway, "GET", "/v1/corpora"))["data"]}


def files_of(tiny, corpus):
    return list(tiny.folder.rglob(corpus["version"]))


async def test_a_corpus_is_created_chosen_replaced_appended_to_and_deleted(tiny):
    gateway = tiny.gateway
    texts = [await answer(gateway, seed) for seed in range(3)]
    assert not await is_drafted(gateway, 0)
    await put(tiny, "a", texts[0])
    await put(tiny, "{b} é", texts[1])
    choices = (None, [], ["a"], ["{b} é"])
    drafted = [[await is_drafted(gateway, seed, corpora=names) for seed in (0, 1)] for names in choices]
    assert drafted == [[True, True], [False, False], [True, False], [False, True]]

    await put(tiny, "a", texts[2])
    assert [await is_drafted(gateway, seed) for seed in (0, 2)] == [False, True]
    appends = [call(gateway, "POST", "/v1/corpora/a/append", data=text) for text in texts[:2]]
    assert sorted(corpus["documents"] for corpus in await asyncio.gather(*appends)) == [2, 3]
    assert [await is_drafted(gateway, seed, corpora=["a"]) for seed in range(3)] == [True] * 3
    await call(gateway, "POST", "/v1/corpora/a/append", 415, data="w1", headers={"Origin": "null"})

    # A client cannot say who it is: as the tenant "acme" it could not delete the operator's corpora.
    for name, corpus in (await listed(tiny)).items():
        assert await call(gateway, "GET", f"/v1/corpora/{name}") == corpus
        assert len(files_of(tiny, corpus)) == 2
        deletion = await call(gateway, "DELETE", f"/v1/corpora/{name}", headers=tenant_header("acme"))
        assert deletion == {"id": name, "object": "corpus", "deleted": True, "pending_workers": 0}
        assert not files_of(tiny, corpus)
    refusals = [await call(gateway, method, "/v1/corpora/a", 404) for method in ("GET", "DELETE")]
    refusals.append(await complete(gateway, 0, 404, corpora=["a"], stream=True))
    assert {refusal["error"]["code"] for refusal in refusals} == {"corpus_not_found"}
    assert not await is_drafted(gateway, 0)
    assert await listed(tiny) == {}


async def test_swaps_under_load_fail_no_request_and_change_no_answer(tiny):
    texts = [await answer(tiny.gateway, seed) for seed in range(3)]
    await put(tiny, "busy", *texts)

    async def swap():
        for text in texts:
            assert (await put(tiny, "busy", text))["pending_workers"] == 0

    async def load(seed):
        replies = []
        while not swapping.done():
            replies.append(await complete(tiny.gateway, seed, corpora=["busy"]))
        return {reply["choices"][0]["text"] for reply in replies}

    swapping = asyncio.create_task(swap())
    assert await asyncio.gather(*map(load, range(3))) == [{text} for text in texts]
    await swapping
    assert (await run_command("corpora", "delete", "busy", "--url", tiny.gateway.url)).stdout == "Deleted 'busy'.\n"
    assert not list(tiny.folder.glob("corpora/*/????????*"))


async def test_sglangs_routes(tiny):
    async def post(route, status=200, **body):
        reply = await call(tiny.gateway, "POST", f"/{route}_external_corpus", status, json=body)
        assert reply.pop("success") == (status == 200)
        return reply

    added = await post("add", corpus_id="docs", documents=["w1 w2", "w3"])
    assert (added["corpus_id"], added["loaded_token_count"]) == ("docs", 3)
    unnamed = (await post("add", documents=["w4"]))["corpus_id"]
    assert "already exists" in (await post("add", 400, corpus_id="docs", documents=["w1"]))["message"]
    assert "file_path" in (await post("add", 400, file_path="corpus.jsonl"))["message"]
    assert "corpus_id" in (await post("remove", 400))["message"]
    counts = {"success": True, "message": "", "corpus_token_counts": {"docs": 3, unnamed: 1}}
    assert await call(tiny.gateway, "GET", "/list_external_corpora") == counts
    for name in ("docs", unnamed, "unknown"):
        await post("remove", corpus_id=name)
    assert await listed(tiny) == {}


async def test_a_restart_keeps_corpora_and_learning_and_honours_deletions(tiny):
    async def has_learned(outputs):
        return (await listed(tiny)).get("learned", {}).get("tokens") == outputs * TOKENS

    await put(tiny, "kept", await answer(tiny.gateway, 0))
    doomed = await put(tiny, "doomed", await answer(tiny.gateway, 1))
    await asyncio.gather(answer(tiny.learners[0], 2), answer(tiny.learners[1], 3))
    await until(lambda: has_learned(2), "both gateways' outputs")

    tiny.ingest.kill()
    await answer(tiny.learners[0], 4)
    tiny.worker.kill()
    assert (await run_command("corpora", "delete", "doomed", *tiny.flags)).returncode == 0
    assert len(files_of(tiny, doomed)) == 1
    tiny.ingest.start()
    await until_healthy(tiny.ingest)
    await until(lambda: has_learned(3), "the output from while ingest was down")
    tiny.worker.start()
    await until_healthy(tiny.worker, tiny.gateway)

    assert not files_of(tiny, doomed)
    assert [await is_drafted(tiny.gateway, seed) for seed in range(6)] == [True, False, True, True, True, False]
    direct = await run_command("corpora", "list", "--json", *tiny.flags)
    assert json.loads(direct.stdout)["data"] == list((await listed(tiny)).values())
    table = (await run_command("corpora", "list", "--url", tiny.gateway.url)).stdout
    assert [row.split()[:2] for row in table.splitlines()] == [["Name", "Documents"], ["kept", "1"], ["learned", "3"]]

    for name in ("learned", "kept"):
        await call(tiny.gateway, "DELETE", f"/v1/corpora/{name}")
    assert not await is_drafted(tiny.gateway, 2)


@pytest.mark.parametrize(
    ("arguments", "words"), [(["list"], "--model"), (["delete", "x", "--model", "m"], "no corpus")]
)
async def test_the_command_names_its_faults(tmp_path, arguments, words):
    result = await run_command("corpora", *arguments, "--data-dir", tmp_path)
    assert result.returncode == 1
    assert words in result.stderr
    assert "Traceback" not in result.stderr
