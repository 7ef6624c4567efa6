"""Images, PDFs and other files in a chat, in every dialect."""

import asyncio
import itertools
import random
import signal
import zlib
from base64 import b64encode

import pytest

from draftmesh.services.gateway.api.files import reader
from draftmesh.services.gateway.api.files.attachments import EncodedFile, TextFile
from tests.harness.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, Gateway, body_of, user
from tests.harness.documents import pdf_of
from tests.harness.processes import until

PDF = "application/pdf"
HOURS = pdf_of(["The office is open."], [], [], ["It closes at five."])
ANSWER = {"role": "assistant", "content": "I see."}
IMAGE_NOTE = "[An image was left out here, because this model reads only text.]"


def raw_pdf(content, pages=1, trailer=b""):
    """A PDF whose pages all have this content stream. PDFium rebuilds the missing table of offsets."""
    packed = zlib.compress(content)
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents 3 0 R/Resources<</Font<</F 4 0 R>>>>>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%b]>>" % (pages, b" ".join(b"%d 0 R" % (5 + n) for n in range(pages))),
        b"<</Length %d/Filter/FlateDecode>>stream\n%b\nendstream" % (len(packed), packed),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        *[page] * pages,
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%%PDF-1.4\n%btrailer<</Root 1 0 R%b>>\n%%%%EOF" % (body, trailer)


LINE = b"BT /F 11 Tf 40 780 Td (A line of the report.) Tj ET\n"
ENCRYPTED = raw_pdf(
    LINE, trailer=b"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%b>/U<%b>>>" % (b"ab" * 32, b"cd" * 32)
)


def file_part(path, data, media_type=PDF):
    encoded = data if isinstance(data, str) else b64encode(data).decode()
    if path == MESSAGES:
        return {
            "type": "document",
            "title": "f",
            "source": {"type": "base64", "media_type": media_type, "data": encoded},
        }
    fields = {"filename": "f", "file_data": f"data:{media_type};base64,{encoded}"}
    return {"type": "file", "file": fields} if path == CHAT else {"type": "input_file"} | fields


def remote_part(path, url):
    return {
        CHAT: {"type": "file", "file": {"file_id": "file-1"}},
        RESPONSES: {"type": "input_file", "file_url": url},
        MESSAGES: {"type": "document", "source": {"type": "url", "url": url}},
    }[path]


def image_part(path, encoded="AAAA"):
    url = f"data:image/png;base64,{encoded}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
    }[path]


def tool_turn(path, *parts):
    """A question, a call, and a result that holds `parts`."""
    call = {"name": "read", "arguments": "{}"}
    return [user("Read it.")] + {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": parts},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "1"} | call,
            {"type": "function_call_output", "call_id": "1", "output": parts},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
            user([{"type": "tool_result", "tool_use_id": "1", "content": parts}]),
        ],
    }[path]


@pytest.fixture
async def gateway(start, tokenizer):
    return Gateway(*await start(max_model_len=2048), tokenizer)


@pytest.fixture
def children(monkeypatch):
    """The processes that have been started."""
    started, create = [], asyncio.create_subprocess_exec

    async def recording(*command, **options):
        started.append(await create(*command, **options))
        return started[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", recording)
    return started


async def test_a_files_text_stands_in_its_place_and_is_read_once(gateway, children):
    text = "The office is open.\n\n[Pages 2 to 3 have no text. They may be scans.]\n\nIt closes at five."
    for path in DIALECTS:
        first = await gateway.prompt_for(path, user([file_part(path, HOURS)]))
        assert f"<document>\n<title>f</title>\n{text}\n</document>" in first
        assert (await gateway.prompt_for(path, user([file_part(path, HOURS)]), ANSWER, user("And?"))).startswith(first)
        assert text in await gateway.prompt_for(path, *tool_turn(path, file_part(path, HOURS)), stream=True)
        assert "a,é" in await gateway.prompt_for(path, user([file_part(path, "a,é".encode(), "text/csv")]))
    for path, counter, field in (MESSAGES, f"{MESSAGES}/count_tokens", "input_tokens"), (CHAT, "/tokenize", "count"):
        turns = tool_turn(path, file_part(path, HOURS))
        await gateway.prompt_for(path, *turns)
        assert (await gateway.post(counter, {"messages": turns}))[field] == len(gateway.worker.requests[-1].prompt_ids)
    assert len(children) == 1


async def test_anthropics_documents_of_text_reach_the_prompt(gateway):
    text = {"type": "text", "text": "The gate is painted green."}
    for block in (
        {
            "type": "document",
            "title": "note",
            "source": {"type": "text", "media_type": "text/plain", "data": text["text"]},
        },
        {"type": "document", "title": "note", "source": {"type": "content", "content": [text]}},
        {"type": "search_result", "title": "note", "source": "notes/1", "content": [text]},
    ):
        prompt = await gateway.prompt_for(MESSAGES, user([block, {"type": "text", "text": "Which colour?"}]))
        assert prompt.index("note") < prompt.index(text["text"]) < prompt.index("Which colour?")


async def test_what_cannot_be_read_is_refused_only_in_the_newest_message(gateway, aiohttp_raw_server):
    fetches = []

    async def record(request):
        fetches.append(request.path)

    url = str((await aiohttp_raw_server(record)).make_url("/hours.pdf"))
    for path in DIALECTS:
        for part, reason in [
            (image_part(path), "this model reads only text"),
            ({"type": "hologram"}, "this model reads only text"),
            (remote_part(path, url), "this server neither fetches URLs"),
            (file_part(path, HOURS[:200]), "the PDF is damaged"),
            (file_part(path, ENCRYPTED), "the PDF is damaged or has a password"),
            (file_part(path, raw_pdf(b"", pages=3)), "the PDF has no text"),
            (file_part(path, "é?"), "its data is not valid base64"),
            (file_part(path, b"PK\3\4\xff", "application/zip"), "it is neither a PDF nor UTF-8 text"),
        ]:
            error = await gateway.refusal(path, body_of(path, user([part]), {"role": "system", "content": "Hm."}))
            assert f"in the last message, because {reason}" in error["message"]
            for history in (
                tool_turn(path, part),
                [user([part]), ANSWER, user("And?")],
                [user([part]), user("Never mind.")],
                [user([part]), *tool_turn(path)[1:]],
                [*tool_turn(path), user([part])],  # Agents relay a tool's image in this way.
            ):
                assert f"was left out here, because {reason}" in await gateway.prompt_for(path, *history)
    assert not fetches


async def test_screenshots_may_outgrow_the_limit_of_other_content(gateway):
    screenshot = b64encode(random.Random(0).randbytes(1 << 20)).decode()
    for path in DIALECTS:
        prompt = await gateway.prompt_for(path, *tool_turn(path, *[image_part(path, screenshot)] * 6))
        assert prompt.count(IMAGE_NOTE) == 6
    error = await gateway.refusal(CHAT, body_of(CHAT, user(screenshot * 4)), status=413)
    assert "beside its files" in error["message"]


async def test_a_long_file_in_the_history_is_cut_so_that_the_run_goes_on(gateway):
    report = file_part(MESSAGES, raw_pdf(LINE, pages=2000))
    assert "prompt is too long" in (await gateway.refusal(MESSAGES, body_of(MESSAGES, user([report]))))["message"]
    history, prompts = tool_turn(MESSAGES, report, report), []
    for turn in range(20):
        prompts.append(await gateway.prompt_for(MESSAGES, *history))
        assert prompts[-1].count("[The rest of the file was left out") == 2
        history += [ANSWER, user(f"Question {turn}. " * 16)]
    assert 100 < prompts[0].count("A line of the report.") > prompts[-1].count("A line of the report.") > 10
    assert sum(not after.startswith(before) for before, after in itertools.pairwise(prompts)) <= 3
    whole = await gateway.prompt_for(MESSAGES, *tool_turn(MESSAGES, file_part(MESSAGES, raw_pdf(LINE, pages=180))))
    assert whole.count("A line of the report.") == 180


SLOW = EncodedFile("", PDF, b64encode(raw_pdf(b"0 0 m 1 1 l S\n" * 200_000, pages=5000)).decode())
QUICK = EncodedFile("", PDF, b64encode(raw_pdf(LINE)).decode())


async def test_a_pdf_that_takes_too_long_is_tried_once(children, monkeypatch):
    monkeypatch.setattr(reader, "MAX_PDF_CPU_S", 1)
    files = reader.FileReader()
    first, second = await asyncio.gather(files.read(SLOW, "a", None), files.read(SLOW, "a", None))
    assert (first, "too much time" in first.reason, len(children)) == (second, True, 1)


async def test_one_tenants_pdf_neither_delays_another_nor_outlives_its_request(children):
    files = reader.FileReader()
    slow = asyncio.create_task(files.read(SLOW, "a", None))
    await until(lambda: children, "a child")
    for tenant, salt in ("b", None), ("b", "salt"), ("c", None):
        assert await files.read(QUICK, tenant, salt) == TextFile("", "A line of the report.")
    assert (slow.done(), len(children)) == (False, 4)  # No tenant or salt gets a hit from another's file.
    slow.cancel()
    await asyncio.gather(slow, return_exceptions=True)
    assert children[0].returncode is not None


async def test_a_crash_in_pdfium_costs_only_that_file(children):
    files = reader.FileReader()
    reading = asyncio.create_task(files.read(SLOW, "a", None))
    await until(lambda: children, "a child")
    children[0].send_signal(signal.SIGSEGV)
    assert "the PDF is damaged" in (await reading).reason
    assert await files.read(QUICK, "a", None) == TextFile("", "A line of the report.")
