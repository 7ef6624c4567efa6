"""`ingest --output` and `corpora export`."""

import pytest
from tokenizers import Tokenizer

from draftmesh import Corpus, DraftmeshError
from draftmesh.cli.main import app


@pytest.fixture
def run(tiny_chat_model, tmp_path):
    (tmp_path / "a.txt").write_text("Some words.")

    def run(*words):
        flags = ["--model", tiny_chat_model, "--data-dir", tmp_path / "data"]
        app(list(map(str, [*words, *flags])), result_action="return_value")

    return run


def test_ingest_writes_a_snapshot_that_the_api_opens(run, tiny_chat_model, tmp_path):
    run("ingest", tmp_path / "a.txt", "--output", tmp_path / "a.sam")
    tokenizer = Tokenizer.from_file(str(tiny_chat_model / "tokenizer.json"))
    assert len(Corpus(tmp_path / "a.sam", tokenizer=tokenizer)) == len(tokenizer.encode("Some words."))
    with pytest.raises(DraftmeshError, match="one of the inputs"):
        run("ingest", tmp_path / "a.txt", "--output", tmp_path / "a.txt")


def test_export_follows_the_store_and_leaves_other_files_and_tenants_alone(run, tmp_path):
    folder = tmp_path / "out"
    run("ingest", tmp_path / "a.txt", "--name", "theirs", "--tenant", "t")
    run("ingest", tmp_path / "a.txt", "--name", "a")
    run("corpora", "export", folder)
    [first] = folder.iterdir()
    run("ingest", tmp_path / "a.txt", "--name", "a", "--append")
    size = len(Corpus(first))
    run("corpora", "export", folder)
    assert [len(Corpus(path)) for path in folder.iterdir()] == [2 * size]
    (folder / "own.sam").touch()
    run("corpora", "delete", "a")
    run("corpora", "export", folder)
    assert [path.name for path in folder.iterdir()] == ["own.sam"]
