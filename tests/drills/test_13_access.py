"""A gateway with keys: only the probes are open, tenants stay apart, and no key or prompt is logged."""

import asyncio
import json
import re

import aiohttp
import pytest
import pytest_asyncio

from draftmesh.services.gateway.app import create_app
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.tenants import tenant_header
from tests.harness import calls
from tests.harness.calls import drafted
from tests.harness.processes import run_command

ANN, ANN_TOO, BOB, ADMIN, WRONG = (f"hush-{who}-0123456789abcdef" for who in ("a", "a2", "b", "admin", "wrong"))
PROMPT = "hush, this prompt is private and fills several pages of the cache"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def keyed(start_module_cluster, tmp_path_factory):
    keys = tmp_path_factory.mktemp("tenants") / "keys"
    keys.write_text(f"ann {ANN}\nann {ANN_TOO}\nbob {BOB}\n")
    return await start_module_cluster(ingest=True, gateway_flags=["--api-keys-file", keys, "--admin-key", ADMIN])


async def call(keyed, key, *request, **options):
    return await calls.call(keyed.gateway, *request, key=key, **options)


async def complete(keyed, key, status=200, **fields):
    return await calls.complete(keyed.gateway, status=status, key=key, prompt=PROMPT, **fields)


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


async def flush(keyed):
    await call(keyed, ADMIN, "POST", "/flush_cache")


async def names(keyed, key, **options):
    return [corpus["id"] for corpus in (await call(keyed, key, "GET", "/v1/corpora", **options))["data"]]


async def test_only_the_probes_are_open_and_only_the_admin_flushes(keyed, tiny_chat_model):
    registered = create_app(GatewaySettings(model=str(tiny_chat_model))).router.routes()
    routes = {(route.method, re.sub(r"{\w+}", "x", route.resource.canonical)) for route in registered}
    assert {("POST", "/v1/completions"), ("PUT", "/v1/corpora/x"), ("GET", "/openapi.json")} <= routes
    routes |= {
        ("GET", "/"),
        ("GET", "/health/"),
        ("GET", "/metrics/x"),
        ("POST", "/health"),
        ("POST", "/flush%5Fcache"),
    }

    async def refused(authorization):
        """By status, the routes that turn the caller away."""
        found = {401: set(), 403: set()}
        for method, path in routes:
            headers = {"Authorization": authorization} if authorization else {}
            async with aiohttp.request(
                method, keyed.gateway.url + path, headers=headers, json={"prompt": [PROMPT, 1]}
            ) as r:
                assert r.status < 500
                assert "hush" not in await r.text() + str(r.headers)
                found.get(r.status, set()).add((method, path))
                if r.status == 401 and method != "HEAD":
                    error = (await r.json())["error"]
                    assert "API key" in error if path.startswith("/api/") else error["type"] == "authentication_error"
                    assert path.startswith(("/v1/messages", "/api/")) or error["code"] == "invalid_api_key"
                    is_page = path in ("/", "/playground", "/playground/", "/playground/x")
                    assert r.headers["WWW-Authenticate"].split()[0] == ("Basic" if is_page else "Bearer")
        return found

    probes = {(method, path) for method in ("GET", "HEAD") for path in ("/health", "/metrics")}
    for authorization in (None, "Bearer", f"Bearer {WRONG}", f"Bearer {ANN}é", f"Basic {ANN}", ANN):
        assert await refused(authorization) == {401: routes - probes, 403: set()}
    flushes = {("POST", path) for path in ("/flush_cache", "/flush%5Fcache", "/reset_prefix_cache")}
    assert await refused(f"bearer  {ANN}") == {401: set(), 403: flushes}
    assert await refused(f"Bearer {ADMIN}") == {401: set(), 403: set()}

    await complete(keyed, ANN)
    reader, writer = await asyncio.open_connection("127.0.0.1", keyed.gateway.port)
    writer.write(f"GET /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization : Bearer {ANN}\r\n\r\n".encode())
    assert b" 400 " in await reader.read()
    writer.close()
    for service in keyed.services:
        async with aiohttp.request("GET", f"{service.url}/metrics", raise_for_status=True) as response:
            assert "hush" not in await response.text() + service.log()


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "known to both"}])
async def test_the_prefix_cache_and_history_stay_within_a_tenant(keyed, salt):
    await flush(keyed)
    answers = [await complete(keyed, key, **salt) for key in (ANN, BOB, ADMIN, ANN_TOO)]
    assert len({answer["choices"][0]["text"] for answer in answers}) == 1
    assert list(map(cached, answers)) == list(map(drafted, answers)) == [False, False, False, True]


async def test_no_salt_names_another_tenant(keyed):
    await flush(keyed)
    await complete(keyed, ANN)
    for key in (BOB, ADMIN):
        assert not cached(await complete(keyed, key, cache_salt="ann", user="ann"))


async def test_a_corpus_is_its_tenants_and_the_operators_is_everyones_once_shared(keyed):
    upload = {"documents": [(await complete(keyed, ANN))["choices"][0]["text"]]}
    await call(keyed, ANN, "PUT", "/v1/corpora/own", json=upload)
    await flush(keyed)
    assert [drafted(await complete(keyed, key)) for key in (ANN, BOB, ADMIN)] == [True, False, False]
    assert await names(keyed, BOB, headers=tenant_header("ann")) == await names(keyed, ADMIN) == []
    await complete(keyed, BOB, 404, corpora=["own"])
    for method in ("GET", "DELETE"):
        await call(keyed, BOB, method, "/v1/corpora/own", 404)
    await call(keyed, ANN_TOO, "DELETE", "/v1/corpora/own")

    await call(keyed, ADMIN, "PUT", "/v1/corpora/common", json=upload)
    for shared in None, True, False:
        if shared is not None:
            await call(keyed, ADMIN, "PATCH", "/v1/corpora/common", json={"shared": shared})
        await flush(keyed)
        assert (drafted(await complete(keyed, BOB)), await names(keyed, BOB)) == (
            bool(shared),
            ["common"] * bool(shared),
        )
    await call(keyed, BOB, "PUT", "/v1/corpora/own?shared=true", 403, json=upload)
    await call(keyed, ADMIN, "PUT", "/v1/corpora/common?shared=true", json=upload)
    assert (await call(keyed, ADMIN, "POST", "/v1/corpora/common/append", json=upload))["shared"]
    await call(keyed, BOB, "PATCH", "/v1/corpora/common", 403, json={"shared": False})
    await call(keyed, BOB, "DELETE", "/v1/corpora/common", 403)
    assert (
        await run_command("corpora", "unshare", "common", "--url", keyed.gateway.url, "--api-key", ADMIN)
    ).returncode == 0
    await complete(keyed, BOB, 404, corpora=["common"])
    await call(keyed, ADMIN, "DELETE", "/v1/corpora/common")


async def test_commands_send_their_key(keyed, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "some text", "prompt": "a prompt"}\n')
    url, key = ["--url", keyed.gateway.url], ["--api-key", BOB]
    published, benched, keyless = await asyncio.gather(
        run_command("ingest", rows, "--name", "notes", *keyed.flags, *url, *key),
        run_command("bench", rows, "--max-tokens", 4, "--json", *url, *key),
        run_command("corpora", "list", *url),
    )
    assert published.returncode == 0, published.stderr
    assert json.loads(benched.stdout)["equal_outputs"] == 1
    assert "--api-key" in keyless.stderr
    assert (await names(keyed, BOB), await names(keyed, ANN)) == (["notes"], [])
    assert (await run_command("corpora", "delete", "notes", *url, DRAFTMESH_API_KEY=BOB + "\r\n")).returncode == 0
    assert await names(keyed, BOB) == []
    for command in ["ingest", rows, "--name", "notes"], ["corpora", "delete", "notes"]:
        assert "needs --url" in (await run_command(*command, *keyed.flags, *key)).stderr
    assert await names(keyed, ADMIN) == []


async def test_bench_leaves_the_caches_alone(keyed, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a prompt"}\n')
    await complete(keyed, ANN)
    assert (
        await run_command("bench", rows, "--max-tokens", 4, "--url", keyed.gateway.url, "--api-key", ADMIN)
    ).returncode == 0
    assert cached(await complete(keyed, ANN))
