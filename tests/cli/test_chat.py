"""What `chat` sends to the model, and llama.cpp's spellings of flags."""

import asyncio
import io
import json

import pytest
from aiohttp import web

from draftmesh.cli.main import app
from draftmesh.cli.spellings import in_our_spelling
from draftmesh.errors import DraftmeshError


@pytest.fixture
async def chat(aiohttp_server, monkeypatch, capsys):
    """Runs the command, and returns the model and the last message of each request, and the output."""
    asked = []

    async def models(request):
        return web.json_response({"data": [{"id": name, "owned_by": "draftmesh"} for name in ("a", "b", "my model")]})

    async def answer(request):
        body = await request.json()
        asked.append((body["model"], body["messages"][-1]["content"]))
        return web.Response(text=f"data: {json.dumps({'choices': [{'delta': {'content': '[b]Yes.'}}]})}\n\n")

    (server := web.Application()).add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", answer)])
    url = str((await aiohttp_server(server)).make_url(""))

    async def chat(*arguments, piped=b""):
        asked.clear()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        tokens = in_our_spelling(["chat", "--url", url, *arguments], app["chat"])
        await asyncio.to_thread(app, tokens, result_action="return_none")
        return asked, capsys.readouterr()

    return chat


async def test_a_question_is_answered_once_and_only_the_answer_is_printed(chat, monkeypatch):
    assert await chat("a", "Is it so?") == ([("a", "Is it so?")], ("[b]Yes.\n", ""))
    assert (await chat("a", "is", "it"))[0] == [("a", "is it")]
    assert (await chat("-m", "b", "why"))[0] == [("b", "why")]
    assert (await chat("my model", "why"))[0] == [("my model", "why")]
    assert (await chat("a", "Sum up.", piped="\ufeffoné\n/bye\n".encode()))[0] == [("a", "oné\n/bye\n\nSum up.")]
    monkeypatch.setenv("DRAFTMESH_MODEL", "b")
    assert (await chat("Is it so?"))[0] == [("b", "Is it so?")]
    assert (await chat("a", piped=b"Hi\n"))[0] == [("a", "Hi")]
    for piped, problem in (b"\xff", "not UTF-8"), (b"\n", "is empty"):
        with pytest.raises(DraftmeshError, match=problem):
            await chat("a", "", piped=piped)


async def test_commands_are_not_sent(chat):
    lines = b"/help\n/?\n/set verbose\n/etc/hosts is what?\n//help\n// a comment\n/quit\nunheard\n"
    asked, output = await chat("a", piped=lines)
    assert [text for _, text in asked] == ["/etc/hosts is what?", "/help", "// a comment"]
    assert (output.err.count("/clear "), "no command /set" in output.err) == (2, True)
    asked, output = await chat("a", "/help")
    assert (asked, output.out[:6]) == ([], "/clear")


@pytest.mark.parametrize("command", ["up", "worker", "chat", "batch in -o out"])
@pytest.mark.parametrize(
    ("flags", "length"), [("-c 512", 512), ("--ctx-size=512", 512), ("-c 0", None), ("--ctx-size=0", None), ("", 99)]
)
def test_the_flags_of_llama_cpp(command, flags, length, monkeypatch):
    monkeypatch.setenv("DRAFTMESH_MAX_MODEL_LEN", "99")
    tokens = f"{command} -m m.gguf {flags}".split()
    settings = app.parse_args(in_our_spelling(tokens, app[tokens[0]]))[1].arguments["settings"]
    assert (settings.model, settings.max_model_len) == ("m.gguf", length)


def test_they_are_left_alone_where_they_mean_nothing():
    assert in_our_spelling(["stats", "-m", "a", "-c", "0"], app["stats"]) == ["stats", "--model", "a", "-c", "0"]
    assert in_our_spelling(["chat", "a", "--", "-c"], app["chat"]) == ["chat", "a", "--", "-c"]
