"""GGUF files as a user names them, through every command that takes --model."""

import json

import pytest

from benchmarks.tiny_model import write_tiny_model
from tests.harness.calls import answer, complete, is_drafted, listed
from tests.harness.gguf import convert
from tests.harness.hub import serve_hub
from tests.harness.processes import Service, run_command, until, until_healthy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its rows are whole blocks, so that every matrix can be quantized."""
    return write_tiny_model(tmp_path_factory.mktemp("blocks"), hidden=64, intermediate=96)


@pytest.fixture
async def hub(folder, aiohttp_server, monkeypatch, tmp_path):
    (repo := tmp_path / "repo" / "Q8_0").mkdir(parents=True)
    convert(folder, repo / "tiny-Q8_0.gguf", "Q8_0", tensors_per_shard=12)
    for name in "tiny-Q4_K_M", "tiny-UD-Q4_K_M", "mmproj-Q4_K_M":
        convert(folder, repo.parent / f"{name}.gguf", "Q4_0")
    return await serve_hub(aiohttp_server, monkeypatch, repo.parent, tmp_path / "cache")


async def test_up_fetches_only_the_shards_of_one_quantization(hub, tmp_path):
    server, fetched = hub.server, hub.fetched
    flags = ["--model", "owner/repo:q8_0", "--data-dir", tmp_path / "data"]
    with Service(tmp_path, "up", *flags) as up:
        await until_healthy(up)
        text = await answer(up, model="owner/repo:q8_0", speculation=False)
    assert sorted(fetched) == [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    await server.close()
    with Service(tmp_path, "up", *flags) as up:  # From the cache, now that the hub is gone.
        await until_healthy(up)
        assert await answer(up) == text


async def test_quantizing_at_load_gives_the_numbers_of_the_converted_file(folder, tmp_path):
    async def logprobs(*flags):
        with Service(tmp_path, "up", *flags, "--served-model-name", "tiny", "--data-dir", tmp_path / "data") as up:
            await until_healthy(up)
            return (await complete(up, logprobs=1))["choices"][0]["logprobs"]["token_logprobs"]

    converted = await logprobs("--model", convert(folder, tmp_path / "tiny.gguf", "Q8_0"))
    assert await logprobs("--model", folder, "--quantize", "q8_0") == converted
    assert await logprobs("--model", folder) != converted


async def test_the_other_commands_take_the_hub_form(hub, tmp_path):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "a b c", "output": "a b c", "text": "a b c"}))
    model = ["--model", "owner/repo:Q4_K_M"]
    store = [*model, "--data-dir", tmp_path / "data"]
    assert (await run_command("replay", log, *model)).returncode == 0
    assert (await run_command("ingest", log, "--name", "letters", *store)).returncode == 0
    assert "letters" in (await run_command("corpora", "list", *store)).stdout
    assert (await run_command("replay", log, "--model", "owner/repo")).returncode == 0
    assert hub.fetched == ["tiny-Q4_K_M.gguf"]
    refused = await run_command("replay", log, "--model", "owner/repo:Q6_K")
    assert "no GGUF file for 'Q6_K'; it has Q8_0/tiny-Q8_0-00001-of-00002.gguf, tiny-Q4_K_M.gguf" in refused.stderr


@pytest.mark.parametrize("served_first", [True, False], ids=["gguf serves", "safetensors serve"])
async def test_a_corpus_serves_both_formats_of_a_model(folder, tmp_path, served_first):
    models = convert(folder, tmp_path / "tiny.gguf", "Q8_0"), folder
    served, ingested = models if served_first else models[::-1]
    flags = ["--served-model-name", "tiny", "--data-dir", tmp_path / "data"]
    with Service(tmp_path, "up", "--model", served, *flags, "--fixed-draft", "--draft-tokens", 15) as up:
        await until_healthy(up)
        (document := tmp_path / "answer.txt").write_text(text := await answer(up, speculation=False))
        assert (await run_command("ingest", document, "--name", "own", "--model", ingested, *flags)).returncode == 0
        assert "own" in await listed(up)
        assert await until(lambda: is_drafted(up), "the corpus to be drafted from")
        assert await answer(up) == text


@pytest.mark.parametrize("command", ["up", "up --corpus", "worker"])
async def test_a_model_that_would_be_refused_is_not_downloaded(folder, hub, tmp_path, command):
    convert(folder, tmp_path / "repo" / "tiny-F32.gguf", changes={"general.architecture": "mamba"})
    hub.upload(tmp_path / "repo")
    arguments = command.split() + [__file__] * command.endswith("--corpus")
    refused = await run_command(*arguments, "--model", "owner/repo:F32", "--port", 0, "--data-dir", tmp_path / "data")
    assert "has the architecture 'mamba'" in refused.stderr
    assert not hub.fetched
