"""`draftmesh batch`, against a server that echoes. tests/e2e/test_daily_use.py runs it on a model."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import pytest
from aiohttp import web

from draftmesh.cli import batch as command
from draftmesh.cli.batch_files import open_batch
from draftmesh.cli.server import ServerSettings
from draftmesh.errors import DraftmeshError
from tests.harness.processes import DRAFTMESH, environment, until


def row(name, prompt=None, **fields):
    body = {"model": "m", "prompt": prompt or name}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body} | fields)


@pytest.fixture
async def job(aiohttp_server, tmp_path):
    job = SimpleNamespace(seen=[], statuses={}, most=10**6, input=tmp_path / "in.jsonl", output=tmp_path / "out.jsonl")

    async def models(request):
        return web.json_response({"data": [{"id": "m"}]})

    async def complete(request):
        job.seen.append(prompt := (await request.json())["prompt"])
        if len(job.seen) > job.most:
            await asyncio.Event().wait()
        if statuses := job.statuses.get(prompt):
            return web.json_response({"error": {"message": "No.", "type": "t"}}, status=statuses.pop(0))
        return web.Response(text=json.dumps({"echo": prompt, "usage": {"completion_tokens": 1}}, indent=1))

    async def run(*lines, concurrency=1):
        if lines:
            job.input.write_bytes("\r\n".join(lines).encode("utf-8-sig", "surrogateescape"))
        options = {"output": job.output, "concurrency": concurrency, "settings": ServerSettings(url=job.url)}
        await asyncio.to_thread(command.batch, str(job.input), **options)
        return list(map(json.loads, job.output.read_text().splitlines()))

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    job.url, job.run = str((await aiohttp_server(app)).make_url("")), run
    return job


async def test_prefixes_go_together_and_each_bad_line_has_its_row(job):
    job.statuses = {"refused": [400], "x busy": [429, 503]}
    good = [row("1", "y one"), row("2", "x busy"), row("3", "y two"), row("4", "refused")]
    rows = await job.run(*good, "", "{", row("1", "twin"), row("5", url="/flush_cache"), '{"custom_id": "\udce9"}')
    assert job.seen == ["refused", *["x busy"] * 3, "y one", "y two"]
    assert [(each["custom_id"], each["error"] and each["error"]["message"][:6]) for each in rows] == [
        *[(None, "Line 6"), ("1", "Line 7"), ("5", "Line 8"), ("?", "Line 9")],
        *[("4", "No."), ("2", None), ("1", None), ("3", None)],
    ]
    assert (rows[4]["response"]["status_code"], rows[-1]["response"]["body"]["echo"]) == (400, "y two")

    job.seen.clear()
    rows = await job.run(*good, row("5"))
    assert job.seen == ["5", "refused"]
    assert sorted((each["custom_id"], each["error"]) for each in rows) == [(name, None) for name in "12345"]


async def test_cut_at_any_byte_it_finishes_with_every_row_once(job):
    whole = await job.run(row("a"), row("b"))
    content = job.output.read_bytes()
    for size in *range(0, len(content), 7), len(content) - 1:
        job.output.write_bytes(content[:size])
        job.seen.clear()
        assert await job.run() == whole
        assert len(job.seen) == 2 - content[:size].count(b"\n")


async def test_a_killed_run_is_finished_and_a_running_one_left_alone(job):
    job.input.write_text("\n".join(row(name) for name in map(str, range(50))))
    job.most = 20
    flags = "batch", job.input, "-o", job.output, "--url", job.url, "--concurrency", "4"
    process = await asyncio.create_subprocess_exec(*DRAFTMESH, *flags, env=environment())
    try:
        await until(lambda: len(job.seen) == 24, "the server to hang")
        with pytest.raises(DraftmeshError, match="Another batch"):
            await job.run()
    finally:
        process.kill()
        await process.wait()
    job.most = 10**6
    assert sorted(int(each["custom_id"]) for each in await job.run(concurrency=4)) == list(range(50))
    assert len(job.seen) == 54


async def test_a_fault_of_the_server_is_no_rows_answer(job, monkeypatch):
    monkeypatch.setattr(command, "_PATIENCE_S", 0)
    for status in 401, 503:
        job.statuses = {"b": [status]}
        with pytest.raises(DraftmeshError, match="Done: 1 of 2 rows, 0 failed"):
            await job.run(row("a"), row("b"))


async def test_no_other_file_is_overwritten(job):
    await job.run(row("a"))
    for content, sentence in (job.output.read_bytes(), "does not have"), (b"notes", "not one that `batch` wrote"):
        job.output.write_bytes(content)
        with pytest.raises(DraftmeshError, match=sentence):
            await job.run(row("a", "edited"))
        assert job.output.read_bytes() == content
    with pytest.raises(DraftmeshError, match="has no line like"):
        await job.run("[", "]")


def test_the_rows_are_not_held_in_memory(tmp_path):
    (tmp_path / "in").write_text("\n".join(row(str(n), "x" * 2000) for n in range(5000)))
    tracemalloc.start()
    try:
        with open_batch(str(tmp_path / "in"), tmp_path / "out", "utf-8", None) as rows:
            assert sum(1 for _ in rows.jobs()) == 5000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "in").stat().st_size / 2
    finally:
        tracemalloc.stop()
