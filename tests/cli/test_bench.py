import json

import pytest
from aiohttp import web

from draftmesh.client.measure import Run, Sample, connect, measure, speculation_variants
from draftmesh.client.models import Card, choose_generating
from draftmesh.errors import DraftmeshError
from tests.harness.processes import free_port, run_command

ANSWER = [
    {"choices": [{"delta": {"role": "assistant", "content": None}}]},
    {"choices": [{"delta": {"content": "a"}}]},
    {"choices": [{"delta": {"content": " b c"}, "finish_reason": "length"}]},
    {"choices": [], "usage": {"completion_tokens": 3}},
]


@pytest.fixture
def serve(aiohttp_server):
    """Starts a server that streams the given chunks. Returns its URL and the list of what it is asked."""

    async def serve(chunks=ANSWER, owner="other"):
        calls = []

        async def models(request):
            return web.json_response({"data": [{"id": "m", "owned_by": owner}]})

        async def chat(request):
            calls.append(await request.json())
            return web.Response(text="".join(f"data: {json.dumps(c)}\n\n" for c in chunks) + "data: [DONE]\n\n")

        async def flush(request):
            calls.append("flush")
            return web.Response()

        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
        app.router.add_post("/flush_cache", flush)
        return str((await aiohttp_server(app)).make_url("/v1")), calls

    return serve


def test_rates_leave_out_the_first_chunk():
    samples = [Sample("a", 11, 1, 0.1, 1.0, 5), Sample("b", 23, 3, 0.3, 2.0, 12)]
    summary = Run(samples, wall_s=4).summary()
    assert (summary.decode_tokens_per_s, summary.total_tokens_per_s, summary.tokens_per_step) == (10, 8.5, 2)
    assert summary.first_token_median_ms == pytest.approx(200)
    assert Run(samples).equal_outputs(Run([samples[0], samples[0]])) == 1


async def test_another_server_gets_standard_fields_only(serve, tmp_path):
    url, calls = await serve()
    (tmp_path / "requests").write_text('{"prompt": "p"}\n' * 3)
    result = await run_command("bench", tmp_path / "requests", "--url", url, "--concurrency", 2)
    assert ["Output", "tokens", "9"] in [line.split() for line in result.stdout.splitlines()]
    assert calls[-1] == {
        "model": "m",
        "messages": [{"role": "user", "content": "p"}],
        "max_tokens": 128,
        "temperature": 0,
        "seed": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_on_and_off_take_turns_in_scopes_of_their_own(serve):
    url, calls = await serve(owner="draftmesh")
    async with connect(url) as target:
        runs = await measure(speculation_variants(target), ["p", "q"])
    timed = calls[-4:]
    assert "flush" not in calls
    turns = [(call["messages"][0]["content"], call["speculation"]) for call in timed]
    assert turns == [("p", False), ("p", True), ("q", True), ("q", False)]
    assert timed[0]["cache_salt"] == timed[3]["cache_salt"] != timed[1]["cache_salt"] == timed[2]["cache_salt"]
    assert [sample.text for sample in runs["on"].samples] == ["a b c"] * 2


@pytest.mark.parametrize(
    ("chunks", "sentence"), [(ANSWER[:3], "usage"), ([*ANSWER[:2], {"error": {"message": "It broke."}}], "It broke")]
)
async def test_an_unfinished_stream_is_not_measured(serve, chunks, sentence):
    url, _ = await serve(chunks)
    async with connect(url) as target:
        with pytest.raises(DraftmeshError, match=sentence):
            await measure({"server": target}, ["p"])


def test_a_model_is_chosen_only_where_no_other_could_be_meant():
    embedder, first, second = Card("e", "draftmesh", "embed"), Card("a", "draftmesh"), Card("b", "draftmesh")
    assert choose_generating([embedder, first], None, "URL") == "a"
    assert choose_generating([first, second], "b", "URL") == "b"
    assert choose_generating([Card("base"), Card("adapter")], None, "URL") == "base"
    assert choose_generating([Card("base")], "alias", "URL") == "alias"
    for cards, name, sentence in [
        ([embedder, first, second], None, "has several models; give --model a or b"),
        ([embedder, first], "e", "has no model 'e' that generates text; give --model a"),
        ([embedder], None, "no model that generates text, only e"),
    ]:
        with pytest.raises(DraftmeshError, match=sentence):
            choose_generating(cards, name, "URL")


async def test_no_server():
    with pytest.raises(DraftmeshError, match="Cannot connect"):
        async with connect(f"http://127.0.0.1:{free_port()}"):
            pass
