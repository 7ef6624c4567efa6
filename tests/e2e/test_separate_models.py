"""Separate services and a real Redis serve two models with different tokenizers. Only the workers name a model."""

import asyncio
import json
import shutil
from contextlib import ExitStack

import aiohttp

from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.tenants import key_header
from tests.harness.calls import TOKENS, answer, call, complete, completion, events, is_drafted, listed
from tests.harness.processes import Service, until, until_healthy
from tests.harness.redis import RedisServer


def with_other_tokenizer(model, folder):
    """The same weights, whose tokens for a to z have become A to Z."""
    shutil.copytree(model, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {
        piece.swapcase() if piece.isascii() and len(piece) == 1 else piece: token for piece, token in vocabulary.items()
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


async def test_a_model_comes_and_goes_while_another_streams(tiny_chat_model, tmp_path):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path / "redis"))
        flags = ["--data-dir", tmp_path / "data", "--redis-url", redis.url]

        def start(command, *own):
            return stack.enter_context(Service(tmp_path, command, *flags, *own))

        def start_worker(name, model):
            drafting = "--threads", 1, "--fixed-draft", "--draft-tokens", 15, "--kv-cache-gb", 0.05
            return start("worker", "--model", model, "--served-model-name", name, *drafting)

        async def offers(*names):
            cards = (await call(gateway, "GET", "/v1/models"))["data"]
            return [(card["id"], card["state"]) for card in cards] == [(name, "loaded") for name in names]

        ingest, index = start("ingest-server", "--learn-interval-s", 0.1), start("kv-index")
        gateway = start("gateway", "--ingest-url", ingest.url, "--kv-index-url", index.url, "--learn")
        await until_healthy(gateway, ingest, index)
        assert await offers()
        start_worker("lower", tiny_chat_model)
        await until(lambda: offers("lower"), "the first model")
        text = await answer(gateway)
        assert text.islower()

        async def stream_until(stop):
            """Streams one long answer after another, each of which must be the same."""
            texts, body = set(), completion(model="lower", stream=True, max_tokens=4 * TOKENS, cache_salt="unlearned")
            while not stop.is_set():
                async with aiohttp.request("POST", f"{gateway.url}/v1/completions", json=body) as response:
                    texts.add("".join([chunk["choices"][0]["text"] async for chunk in events(response)]))
                await asyncio.sleep(0.1)
            return texts

        streaming = asyncio.create_task(stream_until(stop := asyncio.Event()))
        stack.callback(streaming.cancel)
        upper = start_worker("upper", with_other_tokenizer(tiny_chat_model, tmp_path / "upper"))
        await until(lambda: offers("lower", "upper"), "the second model")
        assert await answer(gateway, model="upper", prompt="SAY") == text.upper()
        assert "'lower' or 'upper'" in (await complete(gateway, status=400))["error"]["message"]
        await index.until_metric("draftmesh_kv_sources", 2)

        # A corpus drafts only if it was built with the tokenizer of its own model.
        expected = await answer(gateway, 1, model="upper", cache_salt="unlearned")
        await call(gateway, "PUT", "/v1/corpora/notes", 400, json={"documents": [expected]})
        await call(gateway, "PUT", "/v1/corpora/notes?model=upper", json={"documents": [expected]})
        assert await is_drafted(gateway, 1, model="upper", corpora=["notes"], cache_salt="unlearned")

        async def have_learned():
            corpora = [await listed(gateway, params={"model": name}) for name in ("lower", "upper")]
            return all("learned" in each for each in corpora) and corpora

        of_lower, of_upper = await until(have_learned, "both models to learn")
        assert (of_lower.keys(), of_upper.keys()) == ({"learned"}, {"learned", "notes"})
        assert of_lower["learned"]["documents"] == of_upper["learned"]["documents"] == 1
        assert (await call(gateway, "GET", "/v1/heads?model=upper"))["model"] == "upper"
        async with open_store(StoreSettings(redis_url=redis.url)) as store:
            secret = key_header(await store.secret("0" * 64))
        assert "notes" in await listed(ingest, params={"model": "upper"}, headers=secret)
        await call(ingest, "GET", "/v1/corpora", 400, headers=secret)
        assert await ingest.metric("draftmesh_ingest_uploads_total", model_name="upper", outcome="published") == 1

        upper.process.terminate()
        await until(lambda: offers("lower"), "the second model to leave")
        await complete(gateway, status=503, model="upper")
        await complete(gateway, status=400)  # A client that has relied on either model must not get the other.
        assert await gateway.healthy()
        assert await gateway.metric("draftmesh_model_state", model_name="upper", state="unavailable") == 1
        stop.set()
        [streamed] = await streaming
        assert (streamed[:TOKENS], len(streamed)) == (text, 4 * TOKENS)
