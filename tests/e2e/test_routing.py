"""Routing among two real workers, by a real kv-index."""

import random
import signal

import aiohttp

from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.settings import ServiceStoreSettings
from draftmesh.shared.store.base import OPERATOR
from tests.harness.processes import Service, until, until_healthy

PREFIX_TOKENS = 160


async def test_requests_follow_their_prefix_and_outlive_the_index(tiny_chat_model, tmp_path):
    common = ["--model", tiny_chat_model, "--served-model-name", "tiny", "--data-dir", tmp_path / "data"]
    rng = random.Random(0)
    prompts = [(rng.choices(range(3, 259), k=PREFIX_TOKENS), salt) for salt in (None, None, "a", "b")]

    async def post(url, **body):
        async with aiohttp.request("POST", url, json=body, raise_for_status=True) as response:
            return await response.json()

    async def cached_tokens(prefix, salt):
        prompt = prefix + rng.choices(range(3, 259), k=4)
        reply = await post(f"{gateway.url}/v1/completions", prompt=prompt, max_tokens=2, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def holders(prefix, salt):
        secret = MeshSecret(ServiceStoreSettings(data_dir=str(tmp_path / "data")))  # It reads the services' copy.
        scope = Scopes(secret, has_keys=False).of(OPERATOR, salt) or None
        return list((await post(f"{index.url}/v1/score", model="tiny", token_ids=prefix, cache_salt=scope))["scores"])

    async def decisions(reason):
        return await gateway.metric("draftmesh_routing_decisions_total", reason=reason)

    async def both_ready():
        return await gateway.metric("draftmesh_workers_ready") == 2

    async def index_is_asked():
        before = await decisions("index_down")
        await cached_tokens(rng.choices(range(3, 259), k=PREFIX_TOKENS), None)
        return await decisions("index_down") == before

    async def routed_by_prefix():
        for prompt in rng.sample(prompts * 2, 8):
            await cached_tokens(*prompt)
        return await decisions("prefix")

    with (
        Service(tmp_path, "worker", *common, "--threads", 1) as first,
        Service(tmp_path, "worker", *common, "--threads", 1) as second,
        Service(tmp_path, "kv-index", *common) as index,
        Service(tmp_path, "gateway", *common, "--kv-index-url", index.url) as gateway,
    ):
        await until_healthy(first, second, index, gateway)
        await until(both_ready, "both workers")
        pods = set()
        for prompt in prompts:
            assert await cached_tokens(*prompt) == 0
            pods.update(await until(lambda prompt=prompt: holders(*prompt), "the index to hear of the prefix"))
        assert len(pods) == 2

        # On a busy machine a lookup may miss its deadline; every one that was answered must have been right.
        hits = await until(routed_by_prefix, "the index to answer in time")
        assert await gateway.metric("draftmesh_routing_actual_tokens_total") >= hits * PREFIX_TOKENS
        assert await gateway.metric("draftmesh_routing_mispredicted_tokens_total") == 0

        index.process.send_signal(signal.SIGSTOP)
        try:
            assert [await index_is_asked() for _ in range(3)] == [False] * 3
        finally:
            index.process.send_signal(signal.SIGCONT)
        await until(index_is_asked, "the index to be asked again")
        index.kill()
        assert [await index_is_asked() for _ in range(3)] == [False] * 3
