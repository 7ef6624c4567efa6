import json
import subprocess
import sys


def ingest(smollm, data_dir, *arguments):
    command = [sys.executable, "-m", "draftmesh", "ingest", "--model", smollm, "--data-dir", data_dir, "--name", "docs"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)


def test_json_is_alone_on_stdout_even_with_a_warning(smollm, tmp_path, redis_server, pytestconfig):
    redis_server.client.config_set("appendonly", "no")
    example = pytestconfig.rootpath / "examples/corpus.jsonl"
    result = ingest(smollm, tmp_path, example, "--json", "--redis-url", redis_server.url)
    assert json.loads(result.stdout)["documents"] == len(example.read_text().splitlines())
    assert "without appendonly" in result.stderr


def test_an_empty_corpus_gets_one_sentence(smollm, tmp_path):
    (path := tmp_path / "empty.txt").touch()
    result = ingest(smollm, tmp_path, path)
    assert result.returncode != 0
    assert "empty.txt holds no text" in result.stderr
    assert "Traceback" not in result.stderr
