"""Retrieval, reranking and an answer from three real models behind one `draftmesh up`, through Ollama's clients."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import aiohttp
import numpy as np
import ollama
import pytest
import pytest_asyncio
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings

from draftmesh.cli.batch import batch
from draftmesh.cli.server import ServerSettings
from draftmesh.shared.model_files import open_model
from tests.conftest import SMOLLM
from tests.harness.processes import Service, until_healthy

pytestmark = pytest.mark.asyncio(loop_scope="module")

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the name of the cat that lives in the lighthouse?"
FACT = "The cat that lives in the lighthouse is named Biscuit."
NEAR_MISSES = ["The dog that guards the lighthouse is named Pepper.", "No cat has ever lived in the windmill."]
OTHERS = ["Invoices are due within thirty days.", "The backup runs every night.", "Rye bread needs a sourdough."]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def up(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("rag"), [SMOLLM, EMBEDDER, RERANKER]
    for name in models:
        open_model(name, weights=True)
    flags = "--data-dir", folder / "data", "--kv-cache-gb", 0.1, "--threads", 1
    with Service(folder, "up", *models, *flags) as service:
        await until_healthy(service)
        yield service


@pytest_asyncio.fixture(loop_scope="module")
async def client(up):
    async with ollama.AsyncClient(up.url) as client:
        yield client


async def loaded(client):
    return {model.model.removesuffix(":latest"): model for model in (await client.ps()).models}


async def test_a_question_is_answered_from_the_passage_that_was_retrieved_and_reranked(up, client):
    for name in SMOLLM, EMBEDDER, RERANKER:
        await client.generate(name, keep_alive=0)
    shown = [await client.show(model.model) for model in (await client.list()).models]
    assert [each.capabilities for each in shown] == [["completion", "tools"], ["embedding"], ["rerank"]]
    assert (shown[1].modelinfo["bert.embedding_length"], shown[1].modelinfo["bert.context_length"]) == (384, 256)
    assert not await loaded(client)

    store = InMemoryVectorStore(OllamaEmbeddings(model=EMBEDDER, base_url=up.url))
    await store.aadd_texts([*OTHERS, *NEAR_MISSES, FACT])
    found = sorted(document.page_content for document in await store.asimilarity_search(QUESTION, k=3))
    assert found == sorted([FACT, *NEAR_MISSES])

    body = {"model": RERANKER, "query": QUESTION, "documents": found, "top_n": 1}  # As Open WebUI posts it.
    async with aiohttp.request("POST", f"{up.url}/v1/rerank", json=body, raise_for_status=True) as response:
        [best] = (await response.json())["results"]
    assert found[best["index"]] == FACT

    model = ChatOllama(model=SMOLLM, base_url=up.url, temperature=0, num_predict=24, keep_alive="1h")
    answer = await model.ainvoke(f"{found[best['index']]}\n\nQuestion: {QUESTION}")
    assert "Biscuit" in answer.content

    running = await loaded(client)
    assert running.keys() == {SMOLLM, EMBEDDER, RERANKER}
    assert timedelta(minutes=50) < running[SMOLLM].expires_at - datetime.now(UTC) < timedelta(minutes=70)
    assert (await client.generate(SMOLLM, keep_alive=0)).done_reason == "unload"
    assert (await loaded(client)).keys() == {EMBEDDER, RERANKER}


async def test_a_batch_sends_each_row_to_the_model_for_its_route(up, tmp_path):
    bodies = {"/v1/rerank": {"query": QUESTION, "documents": [*OTHERS, FACT]}, "/v1/embeddings": {"input": FACT}}
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    await asyncio.to_thread(batch, str(source), output=tmp_path / "out.jsonl", settings=ServerSettings(url=up.url))
    rows = {row["custom_id"]: row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    assert [rows[url]["draftmesh"]["model"] for url in bodies] == [RERANKER, EMBEDDER]
    assert all(row["draftmesh"]["weights_id"] for row in rows.values())
    assert rows["/v1/rerank"]["response"]["body"]["results"][0]["document"]["text"] == FACT


async def test_ollamas_two_routes_give_the_vectors_of_openais(up, client):
    async def post(path, **body):
        async with aiohttp.request("POST", up.url + path, json={"model": EMBEDDER} | body) as response:
            return await response.json()

    vector = (await post("/v1/embeddings", input=FACT))["data"][0]["embedding"]
    assert (await client.embed(EMBEDDER, [FACT, ""])).embeddings[0] == vector
    assert (await client.embeddings(EMBEDDER, FACT)).embedding == vector
    [short] = (await client.embed(EMBEDDER, FACT, dimensions=8)).embeddings
    assert short == pytest.approx(np.array(vector[:8]) / np.linalg.norm(vector[:8]), abs=1e-6)
    assert ((await client.embed(EMBEDDER, "")).embeddings, (await client.embeddings(EMBEDDER)).embedding) == ([], [])

    long = "word " * 300
    assert "truncated" not in await post("/api/embed", input=FACT)
    for num_ctx, tokens in (None, 256), (8192, 256), (16, 16):
        cut = await post("/api/embed", input=long, truncate=True, options={"num_ctx": num_ctx, "mirostat": 2})
        assert (cut["truncated"], cut["prompt_eval_count"]) == (True, tokens)
    assert "is 256 tokens" in (await post("/api/embed", input=long))["error"]
    assert "is 256 tokens" in (await post("/api/embeddings", prompt=long))["error"]
