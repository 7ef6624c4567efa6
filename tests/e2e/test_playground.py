"""The playground in real Chromium, against real processes whose gateway has keys."""

import gzip
import json
import random
import re
import shutil
from base64 import b64encode
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.services.gateway.output.choice import Choice
from draftmesh.services.gateway.output.detokenizer import Detokenizer
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.shared.model_files import open_model
from draftmesh.shared.tenants import key_header
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.processes import Service, until, until_healthy

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "ann-0123456789abcdef"
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
expect.set_options(timeout=60_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tiny_chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    (folder / "keys").write_text(f"ann {KEY}\n")
    flags = ["--model", tiny_chat_model, "--served-model-name", "tiny", "--data-dir", folder]
    with (
        Service(folder, "worker", *flags, "--fixed-draft", "--draft-tokens", 7, "--threads", 1) as worker,
        Service(folder, "ingest-server", *flags) as ingest,
        Service(folder, "gateway", *flags, "--api-keys-file", folder / "keys", "--ingest-url", ingest.url) as gateway,
    ):
        await until_healthy(worker, ingest, gateway)
        yield SimpleNamespace(url=gateway.url, gateway=gateway, worker=worker)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, served):
    """Opened at `/` with the key as the password, and then given the key. It must stay free of faults."""
    async with await browser.new_context(http_credentials={"username": "any", "password": KEY}) as context:
        page, faults = await context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(served.url) or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        await page.goto(served.url)
        # The browser now holds the password, and the API is still closed to it.
        await expect(page.locator("#model")).to_contain_text("Enter your API key")
        await give_key(page, KEY)
        await expect(page.locator("#model")).to_have_text("tiny")
        yield page
        assert faults == []


async def give_key(page, key):
    await page.get_by_label("API key").fill(key)
    await page.get_by_label("API key").press("Enter")


async def fill(page, **samplers):
    for name, value in samplers.items():
        await page.locator(f"[name={name}]").fill(str(value))


async def unfold(page, label, text):
    await page.locator("summary", has_text=label).click()
    await page.get_by_label(label).fill(text)


async def run(page, button="#run"):
    """The verdict."""
    await page.click(button)
    await expect(page.locator("#stop")).to_be_disabled()
    return await page.text_content("#verdict")


async def post(served, path, status=200, **body):
    async with aiohttp.request("POST", served.url + path, headers=key_header(KEY), json=body) as response:
        assert response.status == status
        return await response.json()


async def test_a_raw_prompt_gets_the_text_of_the_api_coloured_by_source(page, served):
    samplers = {"temperature": 1.5, "top_k": 40, "seed": 3, "max_tokens": 48}
    expected = await post(served, "/v1/completions", prompt="abc", speculation=False, **samplers)
    text, tokens = expected["choices"][0]["text"], expected["usage"]["completion_tokens"]
    await page.get_by_label("Raw").check()
    await page.fill("#prompt", "abc")
    await fill(page, **samplers)
    assert re.fullmatch(rf"\d+ of {tokens} tokens were drafted.", await run(page))
    assert await page.text_content("#on pre") == text

    await page.press("#prompt", "Control+Enter")
    await expect(page.locator("#on.complete [data-source=history]").first).to_be_attached()
    assert await page.text_content("#on pre") == text
    assert int(await page.get_attribute("#legend [data-source=history]", "data-count")) > tokens / 2

    await page.press("#legend [data-source=history]", "Space")
    await expect(page.locator("#on [data-source=history]").first).to_have_css("opacity", "1")
    await expect(page.locator("#on [data-source=model]").first).to_have_css("opacity", "0.25")


async def test_a_comparison_is_fair_and_tells_whether_the_texts_match(page):
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
    await fill(page, temperature=1, max_tokens=48)
    assert (await run(page, "#compare")).startswith("The texts are identical")
    on, off = sent
    assert (on.pop("speculation"), off.pop("speculation")) == (True, False)
    assert len({on.pop("cache_salt"), off.pop("cache_salt"), None}) == 3
    assert on == off
    assert "seed" in on
    assert await page.text_content("#on pre") == await page.text_content("#off pre")
    assert await page.text_content("#off .per-step") == "1.00"
    assert await page.locator("#off pre span:not([data-source=model])").count() == 0

    async def reseed(route):
        body = route.request.post_data_json
        await route.continue_(post_data=json.dumps(body | {"seed": int(body["speculation"])}))

    await page.route("**/completions", reseed)
    assert (await run(page, "#compare")).startswith("The texts differ from character")


async def test_markup_in_answers_and_errors_stays_text(page):
    await unfold(page, "JSON schema", json.dumps({"const": MARKUP}))
    await run(page)
    assert json.loads(await page.text_content("#on pre")) == MARKUP
    assert await page.locator("#on pre [data-source=grammar]").count() > len(MARKUP) / 2

    await page.get_by_label("JSON schema").fill(json.dumps({"type": MARKUP}))
    assert MARKUP in await run(page)
    await page.get_by_label("JSON schema").fill("{")
    assert "not valid JSON" in await run(page)
    assert await page.locator("main img, main b").count() == 0
    assert "TrustedHTML" in await page.evaluate("try { document.body.innerHTML = '<b>' } catch (e) { e.message }")


async def test_escape_stops_the_run_and_its_work(page, served):
    finished = await served.gateway.metric("draftmesh_e2e_request_latency_seconds_count")
    await fill(page, max_tokens=8000)
    await unfold(page, "JSON schema", json.dumps({"type": "array", "items": {"const": 1}, "minItems": 5000}))
    tokens = await served.gateway.metric("draftmesh_generation_tokens_total")

    async def started():
        return await served.gateway.metric("draftmesh_generation_tokens_total") > tokens

    await page.click("#compare")
    await until(started, "the first token")
    served.worker.freeze()  # Or the answer could end while the browser is still busy drawing it.
    try:
        await expect(page.locator("#on pre span").first).to_be_attached()
        await page.keyboard.press("Escape")
        await expect(page.locator("#verdict")).to_have_text("Stopped.")
    finally:
        served.worker.thaw()
    await expect(page.locator(".state")).to_have_text(["stopped", "stopped"])
    await expect(page.locator("#run")).to_be_focused()
    await served.gateway.until_metric("draftmesh_num_requests_running", 0)
    assert await served.gateway.metric("draftmesh_e2e_request_latency_seconds_count") == finished


async def test_corpora_are_uploaded_listed_and_deleted_on_a_narrow_screen(page):
    async def upload(file_name, content):
        await page.set_input_files("#file", {"name": file_name, "mimeType": "", "buffer": content})
        await page.fill("#name", name)
        await page.get_by_role("button", name="Upload").click()

    name = MARKUP + "?#%é" + "w" * 60
    await page.set_viewport_size({"width": 320, "height": 640})
    await upload("bad.jsonl", b'{"text": "one"}\n{')
    await expect(page.locator("#corpus-status.error")).to_contain_text("line 2", ignore_case=True)
    await upload("good.JSONL.gz", gzip.compress(b'{"text": "one"}\n{"text": "three"}\n'))
    await expect(page.locator("#corpora bdi")).to_have_text(name)
    await expect(page.locator("#corpora small")).to_have_text("2 documents · 8 tokens")
    await fill(page, max_tokens=48)
    await run(page, "#compare")
    assert await page.evaluate("document.documentElement.scrollWidth") == 320
    assert await page.locator("main img, main b").count() == 0
    await page.get_by_role("button", name="Delete").click()
    await expect(page.locator("#corpus-status")).to_have_text(f"Deleted {name}.")
    await expect(page.locator("#corpora li")).to_have_count(0)


async def test_the_legend_has_every_source_and_a_wrong_key_is_named(page):
    swatches = await page.locator("#legend button").evaluate_all(
        "all => all.map(b => [b.dataset.source, getComputedStyle(b).getPropertyValue('--mark')])"
    )
    assert [source for source, _ in swatches] == [*SOURCES, "model"]
    assert len({mark for _, mark in swatches}) == len(swatches)
    await give_key(page, KEY + "x")
    assert await run(page) == "The API key is not valid."


async def test_a_password_opens_the_page_and_nothing_else(served):
    async def status(path, credentials):
        headers = {"Authorization": f"Basic {b64encode(credentials).decode()}"}
        async with aiohttp.request("GET", served.url + path, headers=headers, allow_redirects=False) as response:
            return response.status

    paths = {"/": 302, "/playground": 200, "/playground/main.js": 200, "/playground/__init__.py": 404}
    paths |= {"/v1/models": 401, "/v1/corpora": 401, "/openapi.json": 401}
    assert {path: await status(path, f":{KEY}".encode()) for path in paths} == paths
    for wrong in (f"{KEY}:".encode(), KEY.encode(), b"a:\xff", b""):
        assert {await status(path, wrong) for path in paths} == {401}


async def test_sources_are_refused_where_they_would_not_join_to_the_text(served):
    options = {"stream": True, "stream_options": {"include_sources": True}}
    chat = {"messages": {"role": "user", "content": "a"}, "tools": [{"type": "function", "function": {"name": "f"}}]}
    for path, body in (("/v1/completions", {"prompt": "a", "echo": True}), ("/v1/chat/completions", chat)):
        assert (await post(served, path, 400, **body, **options))["error"]["param"] == "stream_options"


async def test_each_character_has_the_source_of_the_token_that_completed_it(tiny_chat_model):
    tokenizer, rng = open_model(str(tiny_chat_model)).tokenizer(control_tokens=True), random.Random(0)
    tokenizer.add_tokens(["abc", "ca"])
    names = {UNDRAFTED: None} | {n | bit: name for n, name in enumerate(SOURCES) for bit in (0, PREDICTED)}
    for _ in range(300):
        tokens = tokenizer.encode("".join(rng.choices(["a", "b", "abc", "é", "🙂"], k=12))).ids[: rng.randint(1, 20)]
        sources = rng.choices(list(names), k=len(tokens))
        expected = []
        for count, source in enumerate(sources, 1):
            known = tokenizer.decode(tokens[:count]).rstrip("\ufffd" if count < len(tokens) else "")
            expected += [(char, names[source]) for char in known[len(expected) :]]

        choice, found = (
            Choice(
                0, Detokenizer(TokenBytes(tokenizer)), rng.sample(["bc!", "cab", "é🙂", "bb"], 2), with_sources=True
            ),
            [],
        )
        while not choice.finish_reason:
            start = len(choice.output_ids)
            end = start + rng.randint(1, 4)
            reason = "length" if end >= len(tokens) else None
            piece = choice.advance(Step(tokens=tokens[start:end], sources=sources[start:end], finish_reason=reason))
            assert "".join(part.text for part in piece.sources) == piece.text
            found += [(char, part.source) for part in piece.sources for char in part.text]
        assert found == (expected if choice.finish_reason == "length" else expected[: len(found)])
