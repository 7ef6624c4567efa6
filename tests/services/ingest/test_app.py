import asyncio
import gzip
import os
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
from aiohttp.test_utils import TestServer
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from draftmesh.corpus_files.building import publish_corpus
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import app, corpora, publishing
from draftmesh.services.ingest.publishing import scratch_folder
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings
from draftmesh.shared.head_api import OWN_HEAD_PATH
from draftmesh.shared.store import base, open_store
from draftmesh.shared.store.heads import TenantHeads, copies_folder
from draftmesh.shared.store.library import corpus_copies_folder
from draftmesh.shared.tasks import repeating
from draftmesh.shared.tenants import key_header, tenant_header
from draftmesh.shared.training_folders import TrainingFolders
from tests.harness.corpora import MODEL, worker_info
from tests.harness.documents import SCAN, pdf_of
from tests.harness.heads import head_path, publish_head

URL = "/v1/corpora/docs"
SECRET = "5" * 64
TEXT = {"Content-Type": "text/plain"}
GZIP = TEXT | {"Content-Encoding": "gzip"}


@pytest.fixture
def settings(tmp_path):
    """With a tokenizer that loads at once, since every build loads it: one token for each word or line end."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "Hello": 1, "world": 2, "\n": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\s*\n|\r"), "removed", invert=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    limits = {"max_corpus_tokens": 1000, "max_upload_bytes": 100_000, "stall_s": 2}
    return IngestSettings(
        model=str(tmp_path), served_model_name=MODEL, data_dir=str(tmp_path), mesh_secret=SECRET, **limits
    )


@pytest.fixture
async def start():
    """Servers that leave bodies compressed, as the service does."""
    async with AsyncExitStack() as stack:

        async def started(settings):
            server = TestServer(app.create_app(settings))
            await server.start_server(auto_decompress=False)
            stack.push_async_callback(server.close)
            return server

        yield started


@pytest.fixture
async def client(aiohttp_client, start, settings):
    return await aiohttp_client(await start(settings), headers=key_header(SECRET))


async def listed(client):
    return (await (await client.get("/v1/corpora")).json())["data"]


async def test_a_deletion_reaches_the_files_of_a_model_that_has_no_worker(client, settings):
    copies, heads = corpus_copies_folder(settings.data_path, MODEL), copies_folder(settings.data_path, MODEL)
    for folder in copies, heads:
        folder.mkdir(parents=True)
    for url in URL, URL, "/v1/corpora/kept":
        version = (await (await client.put(url, data="Hello", headers=TEXT)).json())["version"]
        (copies / version).touch()
    assert (await client.delete(URL)).status == 200
    assert {path.name for path in copies.iterdir()} == {"lock", version}

    async with open_store(settings) as store:
        head = await publish_head(TenantHeads(store, MODEL, "acme"), head_path(settings.data_path))
    (heads / head.version).touch()
    training = TrainingFolders(settings.data_path, MODEL)
    _, kept = training.open("acme", ""), training.open("other", "")
    assert (await client.delete(OWN_HEAD_PATH, headers=tenant_header("acme"))).status == 200
    assert (training.existing(), [path.name for path in heads.iterdir()]) == ([kept], ["lock"])


async def test_every_body_format_gives_the_same_corpus(client):
    answers = [
        await client.put(URL, json={"documents": ["Hello world\n", ""]}),
        await client.put(URL, data=b'{"text": "Hello world\\n"}\r\n', headers={"Content-Type": "application/jsonl"}),
        await client.put(URL, data=b"\xef\xbb\xbfHello world\r\n", headers=TEXT),
        await client.put(URL, data=gzip.compress(b"Hello") + gzip.compress(b" world\n"), headers=GZIP),
    ]
    corpora = [await answer.json() for answer in answers]
    assert {(c["id"], c["documents"], c["tokens"], c["pending_workers"]) for c in corpora} == {("docs", 1, 3, 0)}
    assert len({corpus["tokens_sha256"] for corpus in corpora}) == 1
    assert [corpus["version"] for corpus in await listed(client)] == [corpora[-1]["version"]]
    metrics = await (await client.get("/metrics")).text()
    assert f'draftmesh_ingest_uploads_total{{model_name="{MODEL}",outcome="published"}} 4.0' in metrics


async def test_a_refused_upload_keeps_the_old_version_and_leaves_no_files(client, tmp_path):
    async def endless():
        for _ in range(200):
            yield b"x" * 1000

    async def stalled():
        yield b"half"
        await asyncio.Event().wait()

    await client.put(URL, data="The old version.")
    before = await listed(client)
    for request, status, cause in [
        ({"json": {"documents": [" "]}}, 400, "holds no text"),
        ({"json": {"path": "corpus.jsonl"}}, 400, "name a key with `field`: 'path'"),
        ({"data": "word " * 2000}, 413, "more than 1,000 tokens"),
        ({"data": endless(), "headers": TEXT}, 413, "--max-upload-bytes"),
        ({"data": stalled(), "headers": TEXT}, 408, "stalled"),
        ({"data": {"form": "field"}}, 415, "Set Content-Type"),
        ({"data": "text", "compress": "deflate"}, 415, "uncompressed"),
        ({"data": gzip.compress(b"Some text.")[:-4], "headers": GZIP}, 400, "not valid gzip"),
        ({"data": b"Plain text.", "headers": GZIP}, 400, "not valid gzip"),
        ({"data": gzip.compress(b" " * 10**7), "headers": GZIP}, 413, "--max-upload-bytes"),
        ({"data": "text", "params": {"model": "other"}}, 404, "not 'other'"),
    ]:
        response = await client.put(URL, **request)
        assert cause in (await response.json())["error"]["message"]
        assert response.status == status
    assert len(before) == 1
    assert await listed(client) == before
    assert not list(tmp_path.glob("scratch/*"))


async def test_a_damaged_upload_is_named_in_lower_case_inside_a_sentence(client):
    response = await client.put(URL, data=b"damaged", headers={"Content-Type": "application/pdf"})
    assert (await response.json())["error"]["message"].startswith("Cannot read the upload as PDF: ")


async def test_the_answer_waits_for_live_workers_but_not_for_ever(client, settings, monkeypatch):
    async with open_store(settings) as store:
        seen = [[]]

        async def load_slowly():
            await store.heartbeat(worker_info(corpus_versions=seen[-1]))
            seen.append([manifest.version for manifest in await store.corpora(MODEL)])

        async with repeating("worker", load_slowly, 0.2):
            corpus = await (await client.put(URL, data="one")).json()
            assert (await store.workers(MODEL))[0].corpus_versions == [corpus["version"]]
        monkeypatch.setattr(corpora, "WORKER_WAIT_S", 0.5)
        async with repeating("stuck worker", lambda: store.heartbeat(worker_info()), 0.2):
            assert (await (await client.put(URL, data="two")).json())["pending_workers"] == 1


async def test_files_give_the_same_corpus_through_a_url_as_directly(client, settings, tmp_path):
    paths = [tmp_path / "rows.jsonl", tmp_path / "notes.txt"]
    paths[0].write_text('"one"\n{"text": "two"}\n')
    paths[1].write_text('A "quoted" é\\\n' * 20)
    url = str(client.make_url("/"))
    direct = await asyncio.to_thread(publish_corpus, paths, "direct", settings)
    uploaded = await asyncio.to_thread(publish_corpus, paths, "é {a} 100%?", settings, url=url, api_key=SECRET)
    assert (uploaded.id, uploaded.documents, uploaded.tokens_sha256) == ("é {a} 100%?", 3, direct.tokens_sha256)
    with pytest.raises(DraftmeshError, match="not 'other'"):
        await asyncio.to_thread(publish_corpus, paths, "docs", BuildSettings(model="other"), url=url, api_key=SECRET)


async def test_a_tenant_reads_the_operators_corpora_and_changes_only_its_own(client):
    async def seen_by(tenant):
        answer = await (await client.get("/v1/corpora", headers=tenant_header(tenant))).json()
        return [(corpus["id"], corpus["tokens"], corpus["read_only"]) for corpus in answer["data"]]

    acme = tenant_header("acmé, inc")
    await client.put(URL, data="one")
    assert await seen_by("acmé, inc") == []
    await client.put(URL, data="one", params={"shared": "true"})
    assert await seen_by("acmé, inc") == [("docs", 1, True)]
    assert (await client.delete(URL, headers=acme)).status == 403
    assert (await client.post(f"{URL}/append", data="more", headers=acme)).status == 403
    await client.put(URL, data="one two", headers=acme)
    assert await seen_by("acmé, inc") == [("docs", 2, False)]
    assert (await seen_by(""), await seen_by("other")) == ([("docs", 1, False)], [("docs", 1, True)])
    assert (await client.delete(URL, headers=acme)).status == 200
    assert await seen_by("acmé, inc") == [("docs", 1, True)]


async def test_limits_over_all_corpora(aiohttp_client, start, settings, monkeypatch):
    client = await aiohttp_client(await start(replace(settings, max_total_corpus_tokens=5)), headers=key_header(SECRET))
    monkeypatch.setattr(publishing, "MAX_CORPORA", 2)
    for method, path, text, status, words in [
        ("PUT", "a", "one two three", 200, '"tokens":3'),
        ("PUT", "b", "one two", 200, '"tokens":2'),
        ("POST", "b/append", "one", 413, "more than 2 tokens, the most that --max-total-corpus-tokens"),
        ("PUT", "a", "four five six", 200, '"tokens":3'),
        ("PUT", "c", "one", 413, "already 2 corpora"),
        ("PUT", "learned", "one", 400, "reserved for --learn"),
    ]:
        response = await client.request(method, f"/v1/corpora/{path}", data=text)
        assert words in await response.text()
        assert response.status == status


def test_scratch_folders_of_dead_builds_are_cleared(tmp_path):
    with scratch_folder(tmp_path) as live:
        (dead := tmp_path / "scratch/dead").mkdir()
        for folder in (live, dead):
            os.utime(folder, (0, 0))
        with scratch_folder(tmp_path) as new:
            assert set(tmp_path.glob("scratch/*")) == {live, new}


async def test_the_content_type_chooses_the_reader(client):
    async def put(content_type, body, **params):
        answer = await (await client.put(URL, data=body, headers={"Content-Type": content_type}, params=params)).json()
        return answer.get("tokens_sha256") or answer["error"]["message"]

    table = "email,reply\na@b.c,Hello world\n"
    assert "name one with `field`: 'email', 'reply'" in await put("text/csv", table)
    assert "send it as application/pdf" in await put("text/plain", pdf_of(["a"]))
    assert {
        await put("text/csv", table, field="reply"),
        await put("text/csv; charset=utf-16", table.encode("utf-16"), field="reply"),
        await put("application/json", '["Hello world"]'),
        await put("text/html", "<p>Hello <i>world</i></p>"),
        await put("text/html", "<meta charset=koi8-r><title>мир</title>Hello world".encode("koi8-r")),
        await put("application/pdf", pdf_of(["Hello world"])),
    } == {await put("text/plain", "Hello world")}


async def test_the_answer_to_an_upload_names_its_scanned_pages(client):
    response = await client.put(URL, data=pdf_of(["Hello"], [SCAN]), headers={"Content-Type": "application/pdf"})
    [warning] = (await response.json())["warnings"]
    assert "only a picture on 1 of its 2 pages (2)" in warning


async def test_spellings_of_a_name_make_no_twins_and_stored_ones_stay(client, settings, monkeypatch, tmp_path):
    for name in "Cafe\u0301 ", " Café":
        assert (await (await client.put(f"/v1/corpora/{name}", data="one")).json())["id"] == "Café"
    (tmp_path / "a.txt").write_text("one")
    with monkeypatch.context() as released:
        released.setattr(base, "normal_name", str)
        await asyncio.to_thread(publish_corpus, [tmp_path / "a.txt"], "answers ", settings)
    await client.post("/v1/corpora/answers/append", data="two")
    assert [(corpus["id"], corpus["documents"]) for corpus in await listed(client)] == [("Café", 1), ("answers ", 2)]
    for name in "answers%20", "Cafe\u0301":
        assert (await client.get(f"/v1/corpora/{name}")).ok
        assert (await client.delete(f"/v1/corpora/{name}")).ok
    assert await listed(client) == []


async def test_of_two_servers_that_create_or_replace_one_corpus_one_wins(client, aiohttp_client, start, settings):
    other = await aiohttp_client(await start(settings), headers=key_header(SECRET))

    async def race(headers):
        answers = await asyncio.gather(*(each.put(URL, data="one", headers=headers) for each in (client, other, other)))
        assert sorted(answer.status for answer in answers) == [200, 412, 412]
        return next(answer.headers["ETag"] for answer in answers if answer.ok)

    assert (await client.put(URL, data="one", headers={"If-Match": "*"})).status == 412
    first = await race({"If-None-Match": "*"})
    second = await race({"If-Match": first})
    assert (await client.get(URL)).headers["ETag"] == second != first
    for method, path, body in (
        ("POST", "/append", {"data": "two"}),
        ("PATCH", "", {"json": {"shared": True}}),
        ("DELETE", "", {}),
    ):
        assert (await client.request(method, URL + path, headers={"If-Match": first}, **body)).status == 412
    assert (await client.delete(URL, headers={"If-Match": f"{first}, {second}"})).ok
