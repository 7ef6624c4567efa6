"""`corpora list`, `heads list` and `stats` over several models."""

import json
from asyncio import to_thread

import msgspec
import pytest
from aiohttp import web

from draftmesh.cli.corpora import list_corpora
from draftmesh.cli.heads import list_heads
from draftmesh.cli.stats import stats
from draftmesh.cli.store_settings import StoreOrServerSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.heads import TenantHeads
from draftmesh.shared.tally import Stats, Tally
from tests.harness.corpora import publish
from tests.harness.heads import head_path, publish_head

OWNERS = [("a", ""), ("a", "ann"), ("b", "bob")]


@pytest.mark.parametrize("command", [list_corpora, list_heads])
@pytest.mark.parametrize("in_redis", [False, True])
async def test_without_a_model_everything_in_the_store_is_listed(
    command, in_redis, request, tmp_path, capsys, monkeypatch
):
    place = {"data_dir": str(tmp_path), "redis_url": request.getfixturevalue("redis_url") if in_redis else None}

    async def printed(json, **flags):
        await to_thread(command, settings=StoreOrServerSettings(**place, **flags), json=json)
        return capsys.readouterr().out

    async def owners(**flags):
        return [(row.get("model"), row.get("tenant")) for row in json.loads(await printed(True, **flags))["data"]]

    monkeypatch.setattr("structlog.configure", lambda **_: None)
    assert (await printed(False)).endswith(" in this store.\n")
    async with open_store(StoreOrServerSettings(**place)) as store:
        for model, tenant in OWNERS:
            await publish(store, path := head_path(tmp_path), model_name=model, tenant=tenant)
            await publish_head(TenantHeads(store, model, tenant), path)
    assert await owners() == OWNERS
    assert await owners(tenant="ann") == [("a", "ann")]
    assert await owners(model="a") == [(None, None)]
    lines = (await printed(False)).splitlines()
    assert [lines[0].split()[:2], lines[-1].split()[:2]] == [["Model", "Tenant"], ["b", "bob"]]


async def test_stats_has_a_row_for_each_model_or_narrows_to_one(aiohttp_server, capsys):
    by_model = {
        "a/chat": Tally(requests=2, prompt_tokens=30, output_tokens=10, by_source={"prompt": 4}),
        "embedder": Tally(requests=1, prompt_tokens=7),
    }

    async def answer(request):
        shown = {name: tally for name, tally in by_model.items() if request.query.get("model") in (None, name)}
        total = Stats(tenant=None, since=0, by_model=shown)
        for tally in shown.values():
            total.add(tally)
        return web.Response(body=msgspec.json.encode(total))

    (app := web.Application()).router.add_get("/v1/stats", answer)
    url = str((await aiohttp_server(app)).make_url(""))
    await to_thread(stats, url=url)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[:5] for row in rows[5:7]] == [["a/chat", "2", "30", "10", "40.0%"], ["embedder", "1", "7", "0", "-"]]
    await to_thread(stats, url=url, model="embedder")
    assert capsys.readouterr().out.startswith("Requests to embedder since 1970-01-01 00:00 UTC: 1.\nTokens: 7 in")
