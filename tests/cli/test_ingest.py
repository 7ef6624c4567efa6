import json
import subprocess
import sys

from draftmesh.corpus_files.building import publish_corpus
from draftmesh.services.ingest.settings import BuildSettings


def ingest(smollm, data_dir, *arguments, stdin=None):
    command = [sys.executable, "-m", "draftmesh", "ingest", "--model", smollm, "--data-dir", data_dir, "--name", "docs"]
    return subprocess.run([*command, *arguments], input=stdin, capture_output=True, text=True, check=False)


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


def test_a_folder_then_standard_input_give_what_one_file_does(smollm, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.csv").write_bytes("id;body\r\n1;café au lait\r\n".encode("cp1252"))
    (folder / "logo.png").write_bytes(b"\x89PNG\0")
    first = ingest(smollm, tmp_path, folder, "--field", "body", "--encoding", "cp1252", "--tenant", "acme")
    assert first.stderr.startswith("Skipped (not a text file): ")
    assert "logo.png" in first.stderr
    bad = ingest(smollm, tmp_path, "-", "--tenant", "acme", "--append", stdin='"lost"\n{"text": 1}\n')
    assert "Standard input, line 2" in bad.stderr
    appended = ingest(smollm, tmp_path, "-", "--tenant", "acme", "--append", "--json", stdin='{"text": "green tea"}')

    (path := tmp_path / "all.json").write_text(json.dumps(["café au lait", "green tea"]))
    whole = publish_corpus([path], "docs", BuildSettings(model=str(smollm), data_dir=str(tmp_path)), append=True)
    assert json.loads(appended.stdout)["tokens_sha256"] == whole.tokens_sha256
