"""What `up` shows, and the commands around it: stats, the request log, --watch, chat and batch."""

import asyncio
import json
import re
import signal
import stat
import subprocess

import aiohttp
import pytest

from draftmesh.corpus_files.building import publish_corpus
from draftmesh.services.ingest.settings import BuildSettings
from tests.harness.calls import LETTERS, answer, call, complete, listed
from tests.harness.processes import DRAFTMESH, Service, environment, run_command, until, until_healthy

ANN, BOB, ADMIN = (f"hush-{who}-0123456789abcdef" for who in ("ann", "bob", "admin"))
ENGINE = "--threads", 1, "--fixed-draft", "--draft-tokens", 15


async def test_the_gain_is_shown_by_request_source_and_corpus(tiny_chat_model, tmp_path):
    (tmp_path / "keys").write_text(f"ann {ANN}\nbob {BOB}\n")
    (log := tmp_path / "requests.jsonl").touch(0o644)
    earlier = BuildSettings(model=str(tiny_chat_model), served_model_name="earlier", data_dir=str(tmp_path))
    (tmp_path / "notes.txt").write_text("notes")
    await asyncio.to_thread(publish_corpus, [tmp_path / "notes.txt"], "notes", earlier)
    flags = "--data-dir", tmp_path, "--request-log", log, "--api-keys-file", tmp_path / "keys", "--admin-key", ADMIN
    with Service(tmp_path, "serve", tiny_chat_model, *ENGINE, *flags) as up:
        await until(lambda: "--learn" in up.log(), "the greeting")
        assert re.match(r"[\d:]+ Loading .*\n(.* Still .*\n)*\ndraftmesh serves", up.log())
        assert re.search("holds corpora for earlier.*'notes'", up.log())

        texts = [await answer(up, seed, key=BOB, speculation=False) for seed in (1, 2)]
        for name, text in zip(("hidden-a", "hidden-b"), texts, strict=True):
            (tmp_path / "text.txt").write_text(text)
            server = "--url", up.url, "--api-key", ANN
            assert (await run_command("ingest", tmp_path / "text.txt", "--name", name, *server)).returncode == 0
        replies = [await complete(up, seed, key=ANN, corpora=["hidden-a", " hidden-b"]) for seed in (1, 2)]
        earned = [reply["metrics"]["draft_sources"]["corpus"]["accepted"] for reply in replies]
        ann, bob, admin = [await call(up, "GET", "/v1/stats", key=key) for key in (ANN, BOB, ADMIN)]
        assert min(earned) > 30
        assert ann["by_source"]["corpus"] == sum(earned) == sum(ann["by_corpus"].values())
        assert [ann["by_corpus"][name] for name in ("hidden-a", "hidden-b")] == pytest.approx(earned, abs=3)
        assert (ann["tenant"], ann["steps"]) == ("ann", sum(reply["metrics"]["num_steps"] for reply in replies))
        assert [(each["requests"], each["by_corpus"]) for each in (bob, admin)] == [(2, {}), (4, {})]
        assert re.search(r"hidden-b +\d+ +\d+\.\d%", (await run_command("stats", *server)).stdout)
        async with aiohttp.request("GET", f"{up.url}/metrics") as response:
            assert not re.search(r"hidden|\bann\b|\bbob\b", await response.text())

        await call(up, "GET", f"/api/tags/{ANN}", 404, key=ANN)
        up.process.send_signal(signal.SIGINT)
        assert await up.exit_code() == 0
    line = r"ann POST /v1/completions 200 [\d.]+ s  3 in \(0 cached\), 64 out, [\d.,]+ tokens/s, [\d.]+ tokens a step"
    assert len(re.findall(line + r" \(corpus \d+", up.log())) == 2
    assert "GET /api/tags/* 404" in up.log()
    assert up.log().splitlines()[-1].startswith("Requests: 4. Tokens: 12 in (0 cached), 256 out")
    assert "hush" not in up.log()

    assert [(row["prompt"], row["output"]) for row in map(json.loads, log.read_text().splitlines())] == [
        ("say", text) for text in texts * 2
    ]
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    forecast = json.loads((await run_command("replay", log, "--model", tiny_chat_model, "--speed", "--json")).stdout)
    assert (forecast["output_tokens"], forecast["load"]["decode_speedup"] > 0) == (256, True)
    assert (forecast["load"]["concurrency"], forecast["load"]["served_tokens_per_step"]) == (1, 256 / admin["steps"])


async def test_a_watched_corpus_follows_its_files(tiny_chat_model, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.txt").write_text("one")
    flags = "--data-dir", tmp_path, "--corpus", f"manual={folder}", "--watch", "--request-log", folder / "log.txt"
    with Service(tmp_path, "up", tiny_chat_model, *ENGINE, *flags) as up:

        async def until_tokens(count):
            async def has_them():
                return (await listed(up))["manual"]["tokens"] == count

            await until(has_them, f"{count} tokens")

        await until_healthy(up)
        await complete(up)
        await call(up, "PATCH", "/v1/corpora/manual", json={"shared": True})
        (folder / "b.jsonl").write_text('"two')
        await until(lambda: "stays as it was" in up.log(), "the cut file to be named")
        await until_tokens(3)
        (folder / "b.jsonl").write_text('"three"')
        await until_tokens(8)
        (folder / "a.txt").unlink()
        await until_tokens(5)
        assert (await listed(up))["manual"]["shared"]


async def test_chat_keeps_its_turns_and_colours_drafts(mesh):
    lines = "Say: red green blue\nSay that again.\n/clear\nSay: red green blue\n"
    command = [*DRAFTMESH, "chat", "--url", mesh.gateway.url, "--temperature=0", "--max-tokens=16"]
    options = {"capture_output": True, "text": True, "env": environment(FORCE_COLOR="1", TERM="xterm", NO_COLOR="")}
    result = await asyncio.to_thread(subprocess.run, command, input=lines, **options)
    first, second, third = map(int, re.findall(r"(\d+) in \(", result.stderr))
    assert first == third < second
    assert "\x1b[35m" in result.stdout  # The third answer repeats the first, from the history.


async def test_a_batch_on_a_model_of_its_own_can_be_replayed(tiny_chat_model, tmp_path):
    body = {"model": "gpt", "messages": [{"role": "user", "content": "a"}], "max_tokens": 9, "logit_bias": LETTERS}
    rows = [{"custom_id": str(n), "url": "/v1/chat/completions", "body": body | {"top_p": n}} for n in range(3)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files, model = (tmp_path / "in.jsonl", tmp_path / "out.jsonl"), ("--model", tiny_chat_model)
    result = await run_command("batch", files[0], "-o", files[1], *model, "--data-dir", tmp_path, "--threads", 1)
    assert "3 of 3 rows, 1 failed" in result.stdout
    assert not list(tmp_path.glob("scratch/*"))
    assert json.loads((await run_command("replay", *files, *model, "--json")).stdout)["output_tokens"] == 18
