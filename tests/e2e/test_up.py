"""`draftmesh up` as a user meets it."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
from pathlib import Path

import aiohttp
import pytest

from tests.harness.processes import (
    Service,
    child_commands,
    free_port,
    live_processes,
    run_command,
    until,
    until_healthy,
)

CORPUS = Path(__file__).parents[2] / "examples" / "corpus.jsonl"

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="these tests find processes in /proc")


def children(service):
    return child_commands(service.process.pid)


async def ask(url, body):
    async with aiohttp.request("POST", url, json=body | {"temperature": 0, "max_tokens": 8}) as response:
        return response.ok and (await response.json())["choices"][0]["message"]["content"]


async def test_up_serves_restarts_a_child_and_stops(smollm, tmp_path):
    with Service(tmp_path, "up", "--model", smollm, "--corpus", CORPUS, "--data-dir", tmp_path / "data") as up:
        await until_healthy(up)
        curl = await until(lambda: re.search(r"curl .*\n.*\n", up.log()), "the request to try")
        _, url, *_, body = shlex.split(curl[0])
        answer = await ask(url, json.loads(body))
        assert answer
        async with aiohttp.request("GET", f"{up.url}/v1/corpora") as response:
            [corpus] = (await response.json())["data"]
        assert corpus["id"].startswith("corpus-")

        first = children(up)
        assert first.keys() == {"gateway", "ingest-server", "kv-index", "worker"}
        os.kill(first["worker"], signal.SIGKILL)
        assert await until(lambda: ask(url, json.loads(body)), "the restarted worker", timeout_s=120) == answer
        second = children(up)
        assert [name for name in first if second[name] != first[name]] == ["worker"]

        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(timeout=30) == 0
        assert not live_processes().keys() & second.values()
        assert "Traceback" not in up.log()


async def test_up_serves_again_once_replaced_files_are_put_back(tiny_chat_model, tmp_path):
    model = shutil.copytree(tiny_chat_model, tmp_path / "model")
    weights, tokenizer = model / "model.safetensors", model / "tokenizer.json"
    replacements = {
        "weights": (weights, weights.read_bytes()[:-4] + bytes(4)),
        "tokenizer": (tokenizer, tokenizer.read_bytes().replace(b"<|im_start|>", b"<|start|>")),
    }
    body = {"messages": [{"role": "user", "content": "Hi"}], "model": "tiny", "max_tokens": 8, "temperature": 0}
    with Service(
        tmp_path, "up", "--model", model, "--served-model-name", "tiny", "--data-dir", tmp_path / "data"
    ) as up:
        await until(lambda: "curl" in up.log(), "the greeting")
        url = f"{up.url}/v1/chat/completions"
        answer = await until(lambda: ask(url, body), "an answer")
        for part, (path, replacement) in replacements.items():
            original = path.read_bytes()
            path.write_bytes(replacement)
            os.kill(children(up)["worker"], signal.SIGKILL)
            await until(lambda part=part: f"The {part} in {model}" in up.log(), "the worker to name the cause")
            assert not await ask(url, body)
            path.write_bytes(original)
            assert await until(lambda: ask(url, body), "the restarted worker") == answer


async def test_children_do_not_outlive_a_killed_up(smollm, tmp_path):
    with Service(tmp_path, "up", "--model", smollm, "--data-dir", tmp_path) as up:
        await until(lambda: {"gateway", "ingest-server", "kv-index", "worker"} <= children(up).keys(), "the children")
        started = children(up).values()
        up.kill()
        await until(lambda: not live_processes().keys() & started, "the children to end")


def the_sentence(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    [sentence] = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return sentence


@pytest.fixture
def fail_up(smollm, tmp_path):
    """Runs `up` with valid settings in the environment, which the flags override, and returns its complaint."""

    async def fail_up(*flags):
        valid = {"DRAFTMESH_MODEL": str(smollm), "DRAFTMESH_DATA_DIR": str(tmp_path), "DRAFTMESH_PORT": "0"}
        return the_sentence(await run_command("up", *flags, **valid, HF_HUB_OFFLINE="1"))

    return fail_up


async def test_a_port_in_use(fail_up):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} (address already in use)" in await fail_up("--port", port)


async def test_a_wrong_model(fail_up):
    assert "'nobody/nothing' is neither a folder nor a model" in await fail_up("--model", "nobody/nothing")


@pytest.mark.parametrize("content", [None, ""])
async def test_a_missing_or_empty_corpus(fail_up, tmp_path, content):
    corpus = tmp_path / "notes.jsonl"
    if content is not None:
        corpus.write_text(content)
    assert "notes.jsonl" in await fail_up("--corpus", corpus)


async def test_a_value_out_of_range(fail_up):
    assert "Invalid value -1 for --workers" in await fail_up("--workers=-1")
    assert "--workers 0 needs --engine" in await fail_up("--workers", 0)


async def test_a_store_that_is_down(fail_up):
    sentence = await fail_up("--redis-url", f"redis://:hunter2@127.0.0.1:{free_port()}")
    assert "Redis" in sentence
    assert "hunter2" not in sentence


async def test_a_child_that_cannot_start_ends_up_with_its_sentence(fail_up, smollm, tmp_path):
    folder = shutil.copytree(smollm, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    assert "safetensors" in await fail_up("--model", folder)
