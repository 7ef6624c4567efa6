"""The playground in real Chromium, against real processes whose gateway has keys."""

import asyncio
import gzip
import json
import os
import random
import re
import shutil
from array import array
from base64 import b64encode
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect
from yarl import URL

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.services.gateway.output.choice import Choice
from draftmesh.services.gateway.output.detokenizer import Detokenizer
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.services.ingest.building import document_runs, write_snapshot
from draftmesh.shared.model_files import open_model
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import LEARNED, CorpusKey
from draftmesh.shared.tenants import key_header
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.calls import call, listed
from tests.harness.processes import Service, until, until_healthy

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY, SECOND_KEY, ADMIN = "ann-0123456789abcdef", "ann-fedcba9876543210", "admin-0123456789abcdef"
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
PHONE = {"width": 390, "height": 664}
LONG_ANSWER = json.dumps({"type": "array", "items": {"const": 1}, "minItems": 2500})
expect.set_options(timeout=60_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tiny_chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    (folder / "keys").write_text(f"ann {KEY}\nann {SECOND_KEY}\n")
    keys = ["--api-keys-file", folder / "keys", "--admin-key", ADMIN]
    flags = ["--model", tiny_chat_model, "--served-model-name", "tiny", "--data-dir", folder]
    with (
        Service(
            folder,
            "worker",
            *flags,
            "--fixed-draft",
            "--draft-tokens",
            7,
            "--draft-model",
            tiny_chat_model,
            "--threads",
            1,
        ) as worker,
        Service(folder, "ingest-server", *flags) as ingest,
        Service(folder, "gateway", *flags, *keys, "--ingest-url", ingest.url) as gateway,
    ):
        await until_healthy(worker, ingest, gateway)
        yield SimpleNamespace(url=gateway.url, gateway=gateway, worker=worker, folder=folder, model=tiny_chat_model)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab(served):
    """One tab serves all tests, since each new one costs Chromium a process."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = await browser.new_page(http_credentials={"username": "any", "password": KEY})
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and page.faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(served.url) or page.faults.append(request.url))
        page.on("request", lambda request: request.method == "POST" and page.sent.append(request.post_data_json))

        async def answer(dialog):
            (page.questions if dialog.type == "confirm" else page.faults).append(dialog.message)
            await (dialog.accept() if page.agrees else dialog.dismiss())

        page.on("dialog", answer)
        yield page


@pytest_asyncio.fixture(loop_scope="module")
async def page(tab, served):
    """Opened at `/` with the key as the password, and then given the key. It must stay free of faults."""
    tab.faults, tab.sent, tab.questions, tab.agrees = [], [], [], True
    await tab.set_viewport_size({"width": 1280, "height": 800})
    await tab.goto(served.url)
    # The browser now holds the password, and the API is still closed to it.
    await expect(tab.locator("#model")).to_contain_text("Enter your API key")
    await give_key(tab, KEY)
    await expect(tab.locator("#model")).to_have_text("tiny")
    yield tab
    await tab.unroute_all(behavior="ignoreErrors")
    await tab.evaluate("addEventListener('pagehide', () => sessionStorage.clear())")
    assert tab.faults == []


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
    await page.wait_for_selector("body:not([data-running])", timeout=60_000)
    return await page.text_content("#verdict")


async def ask(page, question):
    await page.fill("#prompt", question)
    return await run(page)


def last_sent(page):
    return [message["content"] for message in page.sent[-1]["messages"]]


def chunk(delta, *pieces, finish_reason=None):
    sources = [{"text": text, "source": source} for text, source in pieces]
    choice = {"delta": delta, "sources": sources, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice], 'usage': {'completion_tokens': 9}})}\n\n"


def call_of(index, name, arguments):
    return {"index": index, "id": f"c{index}", "function": {"name": name, "arguments": arguments}}


async def script(page, *chunks, end="data: [DONE]\n\n", times=1):
    """Answers the next runs with what the tiny model never writes."""
    await page.route("**/completions", lambda route: route.fulfill(body="".join(chunks) + end), times=times)


async def is_readable(page, selector):
    """Whether the element's corners are in the window, and under nothing else."""
    return await page.locator(selector).evaluate(
        """element => {
          const { left, right, top, bottom } = element.getBoundingClientRect();
          const corners = [left + 4, right - 4].flatMap(x => [top + 4, bottom - 4].map(y => [x, y]));
          return corners.every(corner => element.contains(document.elementFromPoint(...corner)));
        }"""
    )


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
    assert await page.text_content(".on pre") == text

    await page.press("#prompt", "Control+Enter")
    await expect(page.locator(".on[data-state=finished] [data-source=history]").first).to_be_attached()
    assert await page.text_content(".on pre") == text
    assert int(await page.get_attribute("#legend [data-source=history]", "data-count")) > tokens / 2

    await page.press("#legend [data-source=history]", "Space")
    await expect(page.locator(".on [data-source=history]").first).to_have_css("opacity", "1")
    await expect(page.locator(".on [data-source=model]").first).to_have_css("opacity", "0.25")
    await run(page)
    await expect(page.locator(".on [data-source=model]").first).to_have_css("opacity", "1")
    await expect(page.locator("#legend [aria-pressed=true]")).to_have_count(0)


async def test_a_comparison_is_fair_and_tells_whether_the_texts_match(page):
    await fill(page, temperature=1, max_tokens=48)
    assert (await run(page, "#compare")).startswith("The texts are identical")
    on, off = page.sent
    assert (on.pop("speculation"), off.pop("speculation")) == (True, False)
    assert len({on.pop("cache_salt"), off.pop("cache_salt"), None}) == 3
    assert on == off
    assert "seed" in on
    assert await page.text_content(".on pre") == await page.text_content(".off pre")
    assert await page.text_content(".off .per-step") == "1.00"
    assert await page.locator(".off pre span:not([data-source=model])").count() == 0

    async def reseed(route):
        body = route.request.post_data_json
        await route.continue_(post_data=json.dumps(body | {"seed": int(body["speculation"])}))

    await page.route("**/completions", reseed)
    assert (await run(page, "#compare")).startswith("The texts differ from character")


async def test_markup_in_answers_and_errors_stays_text(page):
    await unfold(page, "JSON schema", json.dumps({"const": MARKUP}))
    await run(page)
    assert json.loads(await page.text_content(".on pre")) == MARKUP
    assert await page.locator(".on pre [data-source=grammar]").count() > len(MARKUP) / 2

    await page.get_by_label("JSON schema").fill(json.dumps({"type": MARKUP}))
    assert MARKUP in await run(page)
    await page.get_by_label("JSON schema").fill("{")
    assert "not valid JSON" in await run(page)
    assert await page.locator("main img, main b").count() == 0
    assert "TrustedHTML" in await page.evaluate("try { document.body.innerHTML = '<b>' } catch (e) { e.message }")


async def test_escape_stops_the_run_and_its_work_and_the_turn_runs_again(page, served):
    finished = await served.gateway.metric("draftmesh_e2e_request_latency_seconds_count")
    await fill(page, max_tokens=8000)
    await unfold(page, "JSON schema", LONG_ANSWER)
    tokens = await served.gateway.metric("draftmesh_generation_tokens_total")

    async def started():
        return await served.gateway.metric("draftmesh_generation_tokens_total") > tokens

    await page.click("#compare")
    await until(started, "the first token")
    served.worker.freeze()  # Or the answer could end while the browser is still busy drawing it.
    try:
        await expect(page.locator(".on pre span").first).to_be_attached()
        await expect(page.locator("#legend [data-source=grammar]")).to_have_attribute("data-count", re.compile("[1-9]"))
        await expect(page.locator(".on .per-step")).to_have_text(re.compile(r"\d"))
        await page.keyboard.press("Escape")
        await expect(page.locator("#verdict")).to_have_text(re.compile(r"Stopped. \d+ of \d+ tokens were drafted."))
    finally:
        served.worker.thaw()
    await expect(page.locator(".state")).to_have_text(["stopped", "stopped"])
    await expect(page.locator("#run")).to_be_focused()
    await served.gateway.until_metric("draftmesh_num_requests_running", 0)
    assert await served.gateway.metric("draftmesh_e2e_request_latency_seconds_count") == finished

    await fill(page, max_tokens=2)
    assert "drafted" in await run(page)
    assert page.sent[-1]["messages"] == page.sent[0]["messages"]
    await expect(page.locator(".state")).to_have_text(["reached max tokens"])


async def test_corpora_are_uploaded_listed_and_deleted_on_a_narrow_screen(page):
    async def upload(file_name, content):
        await page.set_input_files("#file", {"name": file_name, "mimeType": "", "buffer": content})
        await page.fill("#name", name)
        await page.get_by_role("button", name="Upload", exact=True).click()

    name = MARKUP + "?#%é" + "w" * 60
    await page.set_viewport_size({"width": 320, "height": 640})
    await upload("bad.jsonl", b'{"text": "one"}\n{')
    await expect(page.locator("#uploads [data-kind=error]")).to_contain_text("line 2", ignore_case=True)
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
    await expect(page.locator("#file")).to_be_focused()


async def test_the_legend_has_every_source_and_a_wrong_key_is_named(page):
    swatches = await page.locator("#legend button").evaluate_all(
        "all => all.map(b => [b.dataset.source, getComputedStyle(b).getPropertyValue('--mark')])"
    )
    assert [source for source, _ in swatches] == [*SOURCES, "model"]
    assert len({mark for _, mark in swatches}) == len(swatches)
    await give_key(page, KEY + "x")
    assert await run(page) == "The API key is not valid."


async def test_the_tokens_of_a_real_draft_model_have_its_colour(page):
    """The worker's draft model is the model itself, so it guesses right."""
    await fill(page, max_tokens=16)
    await ask(page, "Guess")
    swatch = page.locator("#legend [data-source=draft_model]")
    await expect(swatch).to_have_attribute("data-count", re.compile("[1-9]"))
    colour = await swatch.evaluate("button => getComputedStyle(button, '::before').backgroundColor")
    await expect(page.locator(".on [data-source=draft_model]").first).to_have_css("background-color", colour)


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_every_source_shows_in_a_colour_of_its_own_and_can_be_picked_out(page, scheme):
    """The stream is scripted, since no one worker drafts from a draft model, an MTP head and a trained head."""
    await script(page, chunk({"content": "".join(SOURCES)}, *((name, name) for name in SOURCES)))
    await page.emulate_media(color_scheme=scheme)
    await run(page)

    async def styles(selector, name, part=None):
        script = "(all, [name, part]) => all.map(each => getComputedStyle(each, part)[name])"
        return await page.locator(selector).evaluate_all(script, [name, part])

    await expect(page.locator(".on pre span")).to_have_text(list(SOURCES))
    *legend, undrafted = await styles("#legend button", "backgroundColor", "::before")
    assert await styles(".on pre span", "backgroundColor") == legend
    assert len({*legend, undrafted}) == len(SOURCES) + 1
    for source in "draft_model", "mtp", "head":
        await page.click(f"#legend [data-source={source}][data-count='1']")
        assert await styles(".on pre span", "opacity") == ["1" if name == source else "0.25" for name in SOURCES]


async def choose(page, name, content=b"text"):
    await page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": content})


async def upload(page, outcome):
    await page.get_by_role("button", name="Upload", exact=True).click()
    await expect(page.locator("#uploads li").last).to_contain_text(outcome)


@pytest_asyncio.fixture(loop_scope="module")
async def corpora(served):
    """Calls a corpus route, and afterwards deletes all corpora."""

    async def corpora(method, name, key=KEY, **options):
        return await call(served.gateway, method, f"/v1/corpora/{name}".rstrip("/"), key=key, **options)

    yield corpora
    for key in ADMIN, KEY:
        for name in await listed(served.gateway, key=key):
            await corpora("DELETE", name, key)


async def test_the_key_in_the_field_is_in_use_and_the_last_ones_things_go(page, served, corpora):
    await corpora("PUT", "private", ADMIN, data="text")
    for key in "", "mistyped-0123456789", KEY:
        await page.fill("#key", ADMIN)
        await expect(page.locator("#whose")).to_have_text("Key of the operator")
        await expect(page.locator("#corpora bdi")).to_have_text("private")
        await fill(page, max_tokens=4)
        await ask(page, "secret")
        assert last_sent(page) == ["secret"]
        await expect(page.locator(".on")).to_be_visible()
        await page.fill("#key", key)
        assert await page.locator("#corpora li, #turns *").count() == 0
        assert "secret" not in await page.evaluate("JSON.stringify({...sessionStorage})")
    await choose(page, "mine.txt")
    await upload(page, "Uploaded mine.")
    await expect(page.locator("#whose")).to_have_text("Key of ann")
    assert [list(await listed(served.gateway, key=key)) for key in (KEY, ADMIN)] == [["mine"], ["private"]]


async def test_a_changed_file_is_asked_for_again_and_a_name_follows_its_file(page, corpora, tmp_path):
    (path := tmp_path / "notes.v2.jsonl").write_text("{")
    await choose(page, "first.txt.gz")
    await expect(page.locator("#name")).to_have_value("first")
    await page.set_input_files("#file", path)
    await expect(page.locator("#name")).to_have_value("notes.v2")
    await upload(page, "not valid JSON")
    path.write_text('"corrected"')
    os.utime(path, (0, 0))
    await upload(page, "Choose the file again")
    await page.fill("#name", "typed")
    await page.set_input_files("#file", path)
    await upload(page, "Uploaded typed.")


async def test_a_table_gives_its_column_and_the_outcome_is_in_view(page, corpora):
    await page.set_viewport_size({"width": 390, "height": 500})
    await choose(page, "tickets.csv", b"email,reply\na@b.c,one\nd@e.f,two\ng@h.i,six\n")
    await upload(page, "name one with Field: 'email', 'reply'")
    await expect(page.locator("#uploads li")).to_be_in_viewport(ratio=0.99)
    await page.fill("#field", "reply")
    await upload(page, "Uploaded")
    await expect(page.locator("#corpora small")).to_have_text("3 documents · 9 tokens")


async def test_a_shared_corpus_says_so_and_hiding_it_asks(page, served, corpora):
    await corpora("PUT", "common", ADMIN, data="text", params={"shared": "true"})
    await page.reload()
    await give_key(page, KEY)
    await expect(page.locator("#corpora small")).to_contain_text("shared by the operator")
    name, note = [await page.locator(f"#corpora {part}").bounding_box() for part in ("bdi", "small")]
    assert (note["x"], note["y"] > name["y"]) == (name["x"], True)
    page.agrees = False
    await choose(page, "common.txt")
    await upload(page, "Cancelled common.")
    assert "Hide it" in page.questions[0]
    assert (await listed(served.gateway, key=KEY))["common"]["read_only"]
    page.agrees = True
    await upload(page, "Uploaded common.")
    await expect(page.locator("#corpora button:visible")).to_have_text(["Delete"])


async def test_the_operator_shares_replaces_and_unshares(page, served, corpora):
    await corpora("PUT", "common", ADMIN, data="text")
    await give_key(page, ADMIN)
    await page.get_by_role("button", name="Share common").click()
    await expect(page.get_by_role("button", name="Unshare common")).to_be_focused()
    await choose(page, "common.txt", b"longer text")
    await upload(page, "Uploaded common.")
    assert page.questions[-1] == "Replace the corpus common? It stays shared with every tenant."
    assert (await listed(served.gateway, key=KEY))["common"]["tokens"] == len("longer text")
    await page.get_by_role("button", name="Unshare common").click()
    await expect(page.locator("#corpora small")).not_to_contain_text("shared")
    assert await listed(served.gateway, key=KEY) == {}


async def test_uploads_queue_and_each_tells_its_outcome(page, served, corpora):
    held = []
    await page.route("**/v1/corpora/first*", lambda route: held.append(route), times=1)
    for name, content, state in [
        ("first.png", b"\x89PNG\r\n\x1a\n\0", "Sending first"),
        ("second.txt", b"text", "second is waiting"),
        ("third.txt", b"text", "third is waiting"),
    ]:
        await choose(page, name, content)
        await upload(page, state)
    await page.get_by_role("button", name="Cancel the upload of third").click()
    await expect(page.locator("#name")).to_have_value("third")
    await choose(page, "next.txt")
    await (await until(lambda: held, "the first upload"))[0].continue_()
    await expect(page.locator("#uploads p")).to_have_text(
        [re.compile("first.png was not .* is an image. A corpus takes .*PDF"), "Uploaded second.", "Cancelled third."]
    )
    await expect(page.locator("#name")).to_have_value("next")
    assert list(await listed(served.gateway, key=KEY)) == ["second"]


async def test_an_upload_shows_its_progress_and_ends_with_cancel_or_a_new_key(page, served):
    devtools = await page.context.new_cdp_session(page)
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 20_000}
    await devtools.send("Network.emulateNetworkConditions", slow)
    try:
        await choose(page, "slow.txt", b"text " * 400_000)
        for end, outcome in [
            (lambda: page.get_by_role("button", name="Cancel").click(), "Cancelled slow."),
            (lambda: page.locator("#key").press_sequentially("xy"), "slow.txt was stopped, because the key changed"),
        ]:
            await upload(page, "Sending slow")
            await expect(page.locator("#uploads progress")).to_have_attribute("value", re.compile(r"0\.\d+"))
            await end()
            await expect(page.locator("#uploads p")).to_contain_text(outcome)
            await expect(page.locator("#file")).to_have_value(re.compile("slow.txt"))
            await served.gateway.until_metric("draftmesh_http_requests_open", 0)
    finally:
        await devtools.detach()
    assert await listed(served.gateway, key=KEY) == {}


async def test_an_upload_that_cannot_succeed_is_refused_before_it_is_sent(page, tmp_path):
    sent = []
    await page.route("**/v1/corpora/**", lambda route: sent.append(route))
    with (path := tmp_path / "large.txt").open("wb") as file:
        file.truncate(1_100_000_000)
    await page.set_input_files("#file", path)
    await upload(page, "It has 1,100,000,000 bytes, and the server takes 1,073,741,824.")
    await choose(page, "small.txt")
    for name, problem in ("  ", "Give the corpus a name"), ("learned", "reserved"), ("..", "not dots alone"):
        await page.fill("#name", name)
        await upload(page, problem)
    assert sent == []


async def test_the_gateway_refuses_an_upload_by_its_length_alone(served):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.gateway.port)
    head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\nContent-Type: text/plain\r\nContent-Length: 1100000000"
    writer.write(f"PUT /v1/corpora/large HTTP/1.1\r\n{head}\r\n\r\nThe first words".encode())
    assert (await reader.readline()).split()[1] == b"413"
    writer.close()


async def test_the_learned_corpus_is_deleted_whatever_its_version(page, served):
    async def learn(text):
        fingerprint = open_model(str(served.model)).tokenizer_fingerprint
        key = CorpusKey(model_name="tiny", tenant="ann", name=LEARNED)
        manifest = write_snapshot(document_runs([array("i", text)]), key, fingerprint, 259, served.folder / "snapshot")
        async with open_store(StoreSettings(data_dir=str(served.folder))) as store:
            await store.publish(manifest, served.folder / "snapshot", replaces=await store.current_version(key))

    await learn([70, 71])
    await give_key(page, KEY)
    await expect(page.locator("#corpora bdi")).to_have_text([LEARNED])
    await learn([70, 71, 72])
    await page.get_by_role("button", name="Delete learned").click()
    await expect(page.locator("#corpus-status")).to_have_text("Deleted learned.")
    assert await listed(served.gateway, key=KEY) == {}


async def test_no_row_outlasts_its_corpus_or_a_revoked_key(page, served, corpora):
    await asyncio.gather(*(corpora("PUT", name, data="text") for name in "ab"))
    await page.evaluate("dispatchEvent(new Event('focus'))")
    await expect(page.locator("#corpora bdi")).to_have_text(["a", "b"])
    await corpora("DELETE", "a")
    await page.get_by_role("button", name="Delete a").click()
    await expect(page.locator("#corpora bdi")).to_have_text(["b"])
    await expect(page.get_by_role("button", name="Delete b")).to_be_focused()

    async def until_the_key_gets(status):
        async def has_status():
            async with aiohttp.request("GET", f"{served.url}/v1/stats", headers=key_header(KEY)) as response:
                return response.status == status

        await until(has_status, f"status {status}")

    keys = (path := served.folder / "keys").read_text()
    path.write_text(f"ann {SECOND_KEY}\n")
    try:
        await until_the_key_gets(401)
        assert await run(page) == "The API key is not valid."
        await expect(page.locator("#corpora li")).to_have_count(0)
        await expect(page.locator("#whose")).to_be_empty()
    finally:
        path.write_text(keys)
        await until_the_key_gets(200)


async def test_the_message_of_a_lost_gateway_goes_when_it_is_back(page):
    await page.route("**/v1/**", lambda route: route.abort())
    assert await run(page) == "The gateway does not answer."
    await expect(page.locator("#corpus-note")).to_have_text("The gateway does not answer.")
    await page.unroute("**/v1/**")
    await expect(page.locator("body")).not_to_contain_text("does not answer")


async def test_the_message_of_a_drain_goes_after_the_restart(page, served):
    # A request whose body never comes keeps the gateway draining.
    _, writer = await asyncio.open_connection("127.0.0.1", served.gateway.port)
    head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\nContent-Length: 9"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode())
    await served.gateway.until_metric("draftmesh_http_requests_open", 1)
    served.gateway.process.terminate()
    try:
        await until(lambda: '"draining"' in served.gateway.log(), "the drain")
        assert "shutting down" in await run(page)
        await expect(page.locator("#model")).to_contain_text("shutting down")
    finally:
        writer.close()
        await served.gateway.restart()
    await expect(page.locator("#verdict")).to_have_text("Connected again.")
    await expect(page.locator("body")).not_to_contain_text(re.compile("shutting down|does not answer"))
    await expect(page.locator("#whose")).to_have_text("Key of ann")


async def test_a_schema_is_sent_as_typed_and_unwrapped(page):
    schema = '{"const": 12345678901234567890}'
    wrapped = f'{{"name": "n", "strict": true, "schema": {schema}}}'
    await unfold(page, "JSON schema", "")
    for text in schema, wrapped, f'{{"type": "json_schema", "json_schema": {wrapped}}}':
        await page.fill("#schema", text)
        await run(page)
        assert await page.text_content(".on pre") == "12345678901234567890"


async def test_a_fault_names_its_field_and_leaves_the_last_answer(page):
    await fill(page, max_tokens=8, top_p=0)
    assert "drafted" in await run(page)
    answer = await page.text_content(".on")
    for name, value, sentence in [
        ("seed", 1.5, "Seed takes a whole number of up to 15 digits."),
        ("top_p", 2, "Top-p takes a number from 0 to 1."),
        ("repetition_penalty", 0, "Repetition penalty takes a number above 0."),
    ]:
        await fill(page, **{name: value})
        assert await run(page) == sentence
        await expect(page.locator("[aria-invalid=true]")).to_have_attribute("name", name)
        await fill(page, **{name: ""})
    await unfold(page, "JSON schema", "")
    for schema, cause in [
        ("{", "not valid JSON"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"oneOf": [{"type": "number"}, {"type": "integer"}]}', "oneOf"),
    ]:
        await page.fill("#schema", schema)
        assert re.fullmatch(f"JSON schema: [^`]*{cause}[^`]*", sentence := await run(page))
        assert not re.search("coerce|guidance|response_format|option", sentence)
    await page.fill("#schema", json.dumps({"type": "string", "pattern": (pattern := "^(?=x)--[a-z]+ --force$")}))
    assert re.fullmatch(f"JSON schema: look-around.* in the pattern `{re.escape(pattern)}`.", await run(page))
    await page.fill("#schema", "")
    await unfold(page, "Tools", '{"type": "function", "function": {"name": "get time"}}')
    assert (await run(page)).startswith("Tools: Expected a name in ASCII without spaces")
    assert await page.text_content(".on") == answer


async def test_an_answer_of_one_step_is_compared_by_whole_times(page):
    await fill(page, max_tokens=1)
    assert re.search(r"ran at \d+\.\d\d. the speed, by whole times", await run(page, "#compare"))


async def test_a_phone_follows_the_stream_and_keeps_stop_and_the_summary_in_view(page, served):
    await page.set_viewport_size(PHONE)
    await fill(page, max_tokens=300)
    await unfold(page, "JSON schema", json.dumps({"const": "line " * 100}))
    served.worker.freeze()
    try:
        await page.click("#compare")
        assert await is_readable(page, "#stop")
    finally:
        served.worker.thaw()
    await expect(page.locator("#verdict")).to_contain_text("identical")
    assert await page.locator("#results").evaluate("pane => pane.scrollHeight > pane.clientHeight")
    for part in "#verdict", "#legend button:visible >> nth=0", ".off footer", "#prompt", "#run":
        assert await is_readable(page, part), part
    assert min(await page.locator("button:visible").evaluate_all("all => all.map(b => b.offsetHeight)")) >= 44


async def test_a_failure_is_readable_after_many_turns(page):
    await script(page, chunk({"content": "line\n" * 20}), times=3)
    for question in "one", "two", "three":
        await ask(page, question)
    await fill(page, top_p=3)
    assert await ask(page, "four") == "Top-p takes a number from 0 to 1."
    assert await is_readable(page, "#verdict")
    await fill(page, top_p="")
    await page.route("**/v1/**", lambda route: route.abort())
    assert await run(page) == "The gateway does not answer."
    assert await is_readable(page, "#verdict")
    await expect(page.locator("#prompt")).to_have_value("four")


async def test_a_reload_keeps_what_was_typed_but_not_the_key(page, served):
    height = (await page.locator("#prompt").bounding_box())["height"]
    await page.fill("#prompt", text := "line\n" * 6)
    await fill(page, top_k=7)
    await page.get_by_label("Raw").check()
    await page.goto(f"{served.url}/playground/")
    await expect(page.locator("#prompt")).to_have_value(text)
    await expect(page.locator("[name=top_k]")).to_have_value("7")
    await expect(page.get_by_label("Raw")).to_be_checked()
    await expect(page.locator("#key")).to_have_value("")
    assert KEY not in await page.evaluate("JSON.stringify([{...sessionStorage}, {...localStorage}])")
    assert (await page.locator("#prompt").bounding_box())["height"] > 2 * height


async def test_a_conversation_sends_what_it_shows_and_raw_is_apart(page):
    await unfold(page, "JSON schema", '{"const": "Hi"}')
    await unfold(page, "System message", "Be brief.")
    await ask(page, "one")
    await expect(page.locator("#prompt")).to_have_value("")
    await run(page, "#compare")
    assert last_sent(page) == ["Be brief.", "one"]

    note = "summary => getComputedStyle(summary, '::after').content"
    assert "in use" in await page.locator("summary", has_text="System").evaluate(note)
    await page.get_by_label("Raw").check()
    for field in "System", "Tools":
        assert "only in Chat" in await page.locator("summary", has_text=field).evaluate(note)
    await ask(page, "raw")
    await page.get_by_label("Chat").check()

    await ask(page, MARKUP)
    shown = ["one", '"Hi"', MARKUP]
    assert last_sent(page) == ["Be brief.", *shown]
    await expect(page.locator("#results :is(.question, pre):visible")).to_have_text([*shown, '"Hi"'])
    await page.get_by_role("button", name="New").click()
    assert await run(page) == "Prompt: Write one first."
    await ask(page, "again")
    assert last_sent(page) == ["Be brief.", "again"]


async def test_a_reload_keeps_the_conversation_for_its_own_key_alone(page):
    await script(page, chunk({"content": "So", "tool_calls": [call_of(0, "f", "{}")]}, ("So", "history")))
    await ask(page, "secret")
    await page.get_by_label("Result of f").fill("42")
    shown = await page.inner_html("#turns")
    await page.reload()
    await expect(page.locator("#model")).to_contain_text("Enter your API key")
    await expect(page.get_by_text("get your conversation back")).to_be_visible()
    await give_key(page, KEY[:-1])
    await expect(page.locator("#model")).to_have_text("The API key is not valid.")
    await expect(page.locator("#turns")).to_be_empty()
    await give_key(page, KEY)
    await expect(page.get_by_label("Result of f")).to_have_value("42")
    assert await page.inner_html("#turns") == shown
    await fill(page, max_tokens=1)
    await ask(page, "and?")
    assert last_sent(page) == ["secret", "So", "42", "and?"]

    await page.reload()
    await page.fill("#key", SECOND_KEY)
    await ask(page, "fresh")
    assert last_sent(page) == ["fresh"]
    assert "secret" not in await page.evaluate("JSON.stringify({...sessionStorage})")


async def test_a_failed_turn_runs_again_can_be_edited_and_stays_marked(page):
    await script(page, chunk({"content": "Half", "tool_calls": [call_of(0, "f", '{"a')]}), end="", times=3)
    assert await ask(page, "one") == "The connection ended before the answer did."
    await run(page)
    assert [len(page.sent), last_sent(page)] == [2, ["one"]]
    await page.get_by_role("button", name="Edit").click()
    await expect(page.locator("#turns")).to_be_empty()
    await expect(page.locator("#prompt")).to_have_value("one")
    await ask(page, "uno")
    await fill(page, max_tokens=1)
    await ask(page, "two")
    assert page.sent[-1]["messages"][1:-1] == [{"role": "assistant", "content": "Half"}]
    await expect(page.locator(".state:visible")).to_have_text(["failed", "reached max tokens"])
    await expect(page.get_by_text("cut short")).to_be_visible()


async def test_reasoning_and_calls_are_shown_apart_and_results_are_asked_for_and_sent(page):
    calls = [call_of(0, "f", '{"a": 1}'), call_of(1, "g", "{}")]
    await script(
        page,
        chunk({"reasoning_content": "Hm."}, ("<think>", None), ("Hm", "history"), (".</think>", None)),
        chunk({"content": "So", "tool_calls": calls}, ("So", None), ("<call>f", None), ('{"a": 1}', "grammar")),
    )
    await unfold(page, "Tools", '{"type": "function", "function": {"name": "f"}}')
    await fill(page, max_tokens=4)
    await run(page)
    await expect(page.locator(".on .text")).to_have_text(["Hm.", "So", '{"a": 1}', "{}"])
    await expect(page.locator(".on .reasoning [data-source=history]")).to_have_text("Hm")
    await expect(page.locator(".on .call [data-source=grammar]")).to_have_text('{"a": 1}')
    await page.get_by_label("Result of f").fill("42")
    page.agrees = False
    assert await run(page) == "Type the result of g under the call, and run."
    await expect(page.get_by_label("Result of g")).to_be_focused()
    assert (len(page.sent), page.questions) == (1, ["No result is typed for g. Send an empty one?"])
    page.agrees = True
    assert "drafted" in await run(page)  # The real gateway takes the turn.
    _, answer, result, empty = page.sent[-1]["messages"]
    assert (answer["reasoning_content"], answer["tool_calls"][0]["function"]) == ("Hm.", calls[0]["function"])
    assert (result, empty["content"]) == ({"role": "tool", "tool_call_id": "c0", "content": "42"}, "")
    await expect(page.get_by_label("Result of g")).not_to_be_editable()
    await page.get_by_role("button", name="Edit").click()
    await expect(page.get_by_label("Result of g")).to_be_editable()


async def test_the_picker_offers_generating_models_and_follows_the_chosen_one(page):
    states, sent, answering = {"other": "unloaded", "tiny": "loaded"}, [], asyncio.Event()

    async def models(route):
        cards = [{"id": name, "task": "generate", "state": state} for name, state in states.items()]
        await route.fulfill(json={"data": [{"id": "vectors", "task": "embed", "state": "loaded"}, *cards]})

    async def corpora(route):
        corpus = {"id": f"of {URL(route.request.url).query.get('model')}", "documents": 1, "tokens": 1, "active": True}
        await route.fulfill(json={"data": [corpus]})

    async def load_and_answer(route):
        sent.append(route.request.post_data_json["model"])
        states["other"] = "loading"
        await answering.wait()
        states["other"] = "loaded"
        await route.continue_(post_data=route.request.post_data_json | {"model": "tiny", "max_tokens": 2})

    for pattern, handler in ("**/v1/models", models), ("**/v1/corpora*", corpora), ("**/completions", load_and_answer):
        await page.route(pattern, handler)
    await give_key(page, KEY)
    picker, state = page.get_by_label("Model", exact=True), page.locator("#model")
    await expect(picker.locator("option")).to_have_text(["other", "tiny"])
    await expect(picker).to_have_value("tiny")
    await expect(page.locator("#corpora bdi")).to_have_text(["of tiny"])
    await picker.select_option("other")
    await expect(state).to_have_text("not loaded")
    await expect(page.locator("#corpora bdi")).to_have_text(["of other"])
    await page.click("#run")
    await expect(state).to_have_text("loading…")
    answering.set()
    await expect(page.locator("#verdict")).to_contain_text("tokens were drafted")
    await expect(state).to_have_text("loaded")
    assert sent == ["other"]
    await picker.select_option("tiny")
    await expect(page.locator("#turns .model:visible")).to_have_text(["other"])


async def test_a_password_opens_the_page_and_nothing_else(served):
    async def status(path, credentials):
        headers = {"Authorization": f"Basic {b64encode(credentials).decode()}"}
        async with aiohttp.request("GET", served.url + path, headers=headers, allow_redirects=False) as response:
            return response.status

    paths = {
        "/": 302,
        "/playground": 200,
        "/playground/": 302,
        "/playground/main.js": 200,
        "/playground/__init__.py": 404,
    }
    paths |= {"/v1/models": 401, "/v1/corpora": 401, "/openapi.json": 401}
    assert {path: await status(path, f":{KEY}".encode()) for path in paths} == paths
    for wrong in (f"{KEY}:".encode(), KEY.encode(), b"a:\xff", b""):
        assert {await status(path, wrong) for path in paths} == {401}


async def test_sources_are_refused_where_they_would_not_join_to_the_text(served):
    options = {"stream": True, "stream_options": {"include_sources": True}}
    refusal = await post(served, "/v1/completions", 400, prompt="a", echo=True, **options)
    assert refusal["error"]["param"] == "stream_options"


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
