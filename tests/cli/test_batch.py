"""`draftmesh batch`, against a server that echoes. tests/e2e/test_daily_use.py runs it on a model."""

import asyncio
import hashlib
import json
import resource
import shutil
from types import SimpleNamespace

import pytest
from aiohttp import web

from draftmesh.batch.rows import open_batch
from draftmesh.cli import batch as command
from draftmesh.cli.server import ServerSettings
from draftmesh.errors import DraftmeshError
from tests.harness.processes import DRAFTMESH, environment, run_command, until
from tests.harness.usage import traced


def row(name, prompt=None, **fields):
    body = {"model": "m", "prompt": prompt or name}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body} | fields)


@pytest.fixture
async def job(aiohttp_server, tmp_path):
    job = SimpleNamespace(seen=[], statuses={}, most=10**6, input=tmp_path / "in.jsonl", output=tmp_path / "out.jsonl")

    job.card, job.other_cards, job.on_failure, job.on_answer = {"id": "m"}, [], lambda: None, lambda: None

    async def models(request):
        return web.json_response({"data": [*job.other_cards, job.card]})

    async def complete(request):
        job.body = await request.json()
        job.seen.append(prompt := job.body["prompt"])
        if len(job.seen) > job.most:
            await asyncio.Event().wait()
        if statuses := job.statuses.get(prompt):
            job.on_failure()
            return web.json_response({"error": {"message": "No.", "type": "t"}}, status=statuses.pop(0))
        job.on_answer()
        return web.Response(text=json.dumps({"echo": prompt, "usage": {"completion_tokens": 1}}, indent=1))

    async def run(*lines, concurrency=1, model=None, priority=None):
        if lines:
            job.input.write_bytes("\r\n".join(lines).encode("utf-8-sig", "surrogateescape"))
        options = {
            "output": job.output,
            "concurrency": concurrency,
            "priority": priority,
            "settings": ServerSettings(url=job.url, model=model),
        }
        await asyncio.to_thread(command.batch, str(job.input), **options)
        return list(map(json.loads, job.output.read_text().splitlines()))

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/{route:completions|embeddings}", complete)])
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


async def test_only_draftmesh_is_asked_for_the_lowest_priority_and_no_id_changes(job):
    async def sent(line, **options):
        job.output.unlink(missing_ok=True)
        [answer] = await job.run(line, **options)
        return job.body.get("priority"), answer["id"]

    priority, row_id = await sent(row("a"))
    assert priority is None
    assert await sent(row("a"), priority=3) == (3, row_id)
    job.card |= {"owned_by": "draftmesh", "max_model_len": 64, "weights_id": "w"}
    assert await sent(row("a")) == (2**63 - 1, row_id)
    assert await sent(row("a"), priority=0) == (0, row_id)
    for own, expected in ({"priority": 2}, 2), ({"service_tier": "default"}, None), ({"priority": None}, 2**63 - 1):
        assert (await sent(row("a", body={"prompt": "a"} | own)))[0] == expected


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
    monkeypatch.setattr("draftmesh.batch.run.PATIENCE_S", 0)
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


async def test_the_weights_decide_whether_a_batch_resumes_and_not_their_name(job):
    job.card = {"id": "M", "weights_id": "first"}
    await job.run(row("a"), model="M")
    assert len(await job.run(row("a"), row("b"), model="./M")) == len(job.seen) == 2
    job.card["weights_id"], content = "second", job.output.read_bytes()
    for lines in [row("a"), row("b")], [row("a"), row("b"), row("c")]:
        with pytest.raises(DraftmeshError, match=r"weights first, but this run has 'M' with the weights second"):
            await job.run(*lines, model="M")
    assert job.output.read_bytes() == content


async def test_on_other_servers_the_models_name_decides(job):
    await job.run(row("a"))
    with pytest.raises(DraftmeshError, match="answered by 'm', but this run has 'other'"):
        await job.run(row("a"), row("b"), model="other")
    assert len(await job.run(model="m")) == 2


async def test_a_server_that_comes_back_with_other_weights_ends_the_run(job):
    job.card, job.statuses = {"id": "m", "weights_id": "first"}, {"b": [503]}
    job.on_failure = lambda: job.card.update(weights_id="second")
    with pytest.raises(DraftmeshError, match=r"came back with .* second.*Done: 1 of 2 rows"):
        await job.run(row("a"), row("b"))


async def test_a_gateway_is_waited_for_until_it_knows_its_weights(job):
    job.card = {"id": "m", "owned_by": "draftmesh", "max_model_len": None, "weights_id": None}
    asyncio.get_running_loop().call_later(0.3, job.card.update, {"max_model_len": 8, "weights_id": "first"})
    [answer] = await job.run(row("a"))
    assert answer["draftmesh"] == {"format": 2, "model": "m", "weights_id": "first"}


def card(name, task="generate", **fields):
    return {"id": name, "owned_by": "draftmesh", "task": task, "max_model_len": 8, "weights_id": f"of {name}"} | fields


async def test_each_row_has_its_own_model_and_they_take_turns_only_once(job):
    job.card, job.other_cards = card("m"), [card("e", "embed"), card("n")]
    lines = [row(name, body={"model": model, "prompt": name}) for name, model in zip("abcd", "nmnm", strict=True)]
    lines.append(row("e", url="/v1/embeddings", body={"prompt": "e"}))
    rows = await job.run(*lines)
    assert [(each["custom_id"], each["draftmesh"]["weights_id"]) for each in rows] == [
        *[("e", "of e"), ("b", "of m"), ("d", "of m"), ("a", "of n"), ("c", "of n")]
    ]
    job.other_cards.append(card("e2", "embed"))
    assert await job.run() == rows
    with pytest.raises(DraftmeshError, match=r"name no model, and the server has several \((n, m|e, e2)\)"):
        await job.run(*lines, row("f", body={"prompt": "f"}))
    job.other_cards[1]["weights_id"] = "new"
    with pytest.raises(DraftmeshError, match="this run has 'n' with the weights new"):
        await job.run(*lines)


async def test_the_weights_are_recorded_under_any_name_that_a_gateway_accepts(job):
    job.card = card("ollama:m:latest")
    [answer] = await job.run(row("a", body={"model": "M", "prompt": "a"}))
    assert answer["draftmesh"]["weights_id"] == "of ollama:m:latest"


async def test_weights_that_are_known_only_once_loaded_are_recorded_and_checked(job):
    job.card = card("m", weights_id=None, state="unloaded")
    job.on_answer = lambda: job.card.update(weights_id="first")
    [answer] = await job.run(row("a"))
    assert answer["draftmesh"]["weights_id"] == "first"
    job.card["weights_id"], job.on_answer = None, lambda: job.card.update(weights_id="second")
    with pytest.raises(DraftmeshError, match="weights first, but this run has 'm' with the weights second"):
        await job.run(row("a"), row("b"))
    assert len(job.output.read_text().splitlines()) == 1


async def test_a_model_of_its_own_is_known_by_its_weights(tiny_chat_model, tmp_path):
    shutil.copytree(tiny_chat_model, copy := tmp_path / "copy")
    lines = [row(name, body={"prompt": name, "max_tokens": 2}) for name in "ab"]

    async def run(count, model, *flags):
        (tmp_path / "in").write_text("\n".join(lines[:count]))
        flags = "-o", tmp_path / "out", "--model", model, "--data-dir", tmp_path, "--threads", 1, *flags
        return await run_command("batch", tmp_path / "in", *flags)

    assert (await run(1, tiny_chat_model)).returncode == 0
    assert "has all 1 rows already" in (await run(1, copy)).stdout
    for count in 1, 2:
        assert "go back to that model and its --quantize" in (await run(count, copy, "--quantize", "q8_0")).stderr
    with (copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\1\0\1\0")
    assert "go back to that model" in (await run(1, copy)).stderr


async def test_a_request_that_is_only_spelled_differently_is_not_sent_again(job):
    await job.run(row("a", body={"prompt": "é", "temperature": 1.0, "metadata": {"x": 2**53, "y": 2}}))
    respelled = '{"body": {"metadata": {"y": 2, "x": %d}, "temperature": 1, "prompt": "é"}, '
    respelled += '"custom_id": "a", "url": "/v1/completions"}'
    assert len(await job.run(respelled % 2**53)) == len(job.seen) == 1
    with pytest.raises(DraftmeshError, match="does not have"):
        await job.run(respelled % (2**53 + 1))


async def test_an_output_of_the_first_format_is_kept_and_finished(job):
    digest = hashlib.sha256(b'["a","/v1/completions"]{"model":"m","prompt":"a"}').hexdigest()[:32]
    response = '{"status_code":200,"request_id":"","body":{}}'
    job.output.write_text(
        first := f'{{"id":"batch_req_{digest}","custom_id":"a","response":{response},"error":null}}\n'
    )
    for names in "ab", "abc":
        assert [each["custom_id"] for each in await job.run(*map(row, names))] == list(names)
    assert job.seen == ["b", "c"]
    assert job.output.read_text().startswith(first)
    job.output.write_text(job.output.read_text().replace('"format":2', '"format":3'))
    with pytest.raises(DraftmeshError, match="A later release"):
        await job.run()


async def test_failures_are_explained_and_only_failures_are_an_error(job, capsys):
    job.statuses = {"a": [400, 400], "b": [400]}
    with pytest.raises(DraftmeshError, match=r"Every row failed.\n2 failed with http_400. The first: 'a': No\."):
        await job.run(row("a"), row("b"))
    await job.run()
    assert "1 failed with http_400. The first: 'a': No." in capsys.readouterr().err


async def test_a_full_disk_is_a_sentence_and_loses_no_answer(job):
    async def run_with_room(size_bytes):
        process = await asyncio.create_subprocess_exec(
            *(*DRAFTMESH, "batch", job.input, "-o", job.output, "--url", job.url),
            env=environment() | {"PYTHONDONTWRITEBYTECODE": "1"},
            stderr=asyncio.subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes)),
        )
        [message] = (await process.communicate())[1].decode().splitlines()
        assert message.startswith(f"Error: Cannot write to {job.output}: file too large.")

    job.input.write_text("\n".join(map(row, "abcdefgh")))
    await run_with_room(500)
    assert len(list(map(json.loads, job.output.read_text().splitlines()))) == 2
    job.output.write_text(content := job.output.read_text() + '{"id":')  # The next run has to copy the answers.
    await run_with_room(100)
    assert (job.output.read_text(), list(job.output.parent.glob(".*"))) == (content, [])
    assert sorted(each["custom_id"] for each in await job.run()) == list("abcdefgh")


@pytest.mark.parametrize(
    "flag", ["--corpus=a", "--draft-model=a", "--quantize=q8_0", "--threads=1", "--max-model-len=9"]
)
async def test_a_flag_that_the_server_would_not_follow_is_refused(job, flag):
    result = await run_command("batch", job.input, "-o", job.output, "--url", job.url, flag)
    assert result.returncode == 1
    assert f"which {flag.partition('=')[0]} cannot change" in result.stderr


async def test_the_servers_own_config_file_can_be_used_with_its_url(job, tmp_path):
    job.input.write_text(row("a"))
    (config := tmp_path / "mesh.toml").write_text('corpus = ["docs"]\nthreads = 2')
    assert (
        await run_command("batch", job.input, "-o", job.output, "--url", job.url, "--config", config)
    ).returncode == 0


def test_the_rows_are_not_held_in_memory(tmp_path):
    (tmp_path / "in").write_text("\n".join(row(str(n), "x" * 2000) for n in range(5000)))

    def count():
        with open_batch(str(tmp_path / "in"), tmp_path / "out", "utf-8", None) as rows:
            return sum(1 for _ in rows.start())

    rows, peak_bytes = traced(count)
    assert rows == 5000
    assert peak_bytes < (tmp_path / "in").stat().st_size / 2
