"""Which pages and which names reach a gateway."""

import pytest

PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
KEY = "k" * 16


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "http://127.0.0.1:3000", "http://[::1]:80", "https://app.example"]
)
async def test_allowed_pages_get_their_headers_also_with_keys(start, origin):
    client, _ = await start(cors_origin=("https://App.example/",), admin_key=KEY)
    answer = await client.options("/v1/completions", headers={"Origin": origin} | PREFLIGHT)
    assert (answer.status, answer.headers["Access-Control-Allow-Headers"]) == (204, "authorization,content-type")
    for key, stream, status in (KEY, False, 200), (KEY, True, 200), ("wrong", False, 401):
        headers = {"Origin": origin, "Authorization": f"Bearer {key}"}
        answer = await client.post("/v1/completions", json={"prompt": "a", "stream": stream}, headers=headers)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, origin)


async def test_a_foreign_page_can_do_nothing_without_keys(start):
    client, worker = await start()
    for origin in "https://evil.example", "null", "http://localhost.evil.example", "http://[":
        for answer in (
            await client.post("/flush_cache", headers={"Origin": origin}),
            await client.options("/v1/completions", headers={"Origin": origin} | PREFLIGHT),
        ):
            assert (answer.status, "Access-Control-Allow-Origin" in answer.headers) == (403, False)
    assert not worker.flushes
    for headers in (
        {"Origin": "chrome-extension://abc"},
        {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
    ):
        assert (await client.post("/flush_cache", headers=headers)).ok


async def test_a_keyless_gateway_answers_only_to_its_own_names(start):
    client, _ = await start()
    statuses = {
        "evil.example:8000": 403,
        "127.0.0.1.evil.example": 403,
        "LOCALHOST:1": 200,
        "[::1]:1": 200,
        "10.0.0.1": 200,
    }
    assert {host: (await client.get("/v1/models", headers={"Host": host})).status for host in statuses} == statuses
    assert (await client.get("/health", headers={"Host": "evil.example"})).ok


@pytest.mark.parametrize("flags", [{"allowed_host": ("llm.example",)}, {"admin_key": KEY}])
async def test_a_flag_or_keys_allow_another_name(start, flags):
    client, _ = await start(**flags)
    assert (await client.get("/v1/models", headers={"Host": "llm.example", "Authorization": f"Bearer {KEY}"})).ok
