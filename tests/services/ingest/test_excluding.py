"""What a folder or a glob must not bring into a corpus."""

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.sources import InputSettings
from tests.harness.processes import run_command

FILES = {
    ".git/info/exclude": "notes.md",
    ".gitignore": "\ufeff*.log\r\nbuild/\r\n/top.md\r\n\\\r\n",
    ".env": "TOKEN=1",
    ".ssh/id": "key",
    "build/out.log": "built",
    "env/pyvenv.cfg": "home = /usr",
    "keys.txt": "# tenant key\nacme 0123456789abcdef0123\n",
    "notes.md": "mine",
    "readme.md": "see documentation-elsewhere",
    "src/.gitignore": "!kept.log\nsecret.*",
    "src/a.py": "pass",
    "src/kept.log": "kept",
    "src/run.log": "log",
    "src/secret.py": "pass",
    "src/top.md": "deep",
    "top.md": "top",
}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)


def found(path, private=(), **settings):
    findings = Findings()
    sources = find_sources([path], InputSettings(**settings), findings, private=private)
    return [source.label for source in sources], {why: list(map(str, paths)) for why, paths in findings.skipped.items()}


def test_hidden_ignored_and_secret_files_are_skipped_by_name():
    assert found(".") == (
        ["readme.md", "src/a.py", "src/kept.log", "src/top.md"],
        {
            "hidden": [".env", ".git", ".gitignore", ".ssh", "src/.gitignore"],
            "ignored by git": ["build", "notes.md", "src/run.log", "src/secret.py", "top.md"],
            "a virtual environment": ["env"],
            "keys or draftmesh's own data": ["keys.txt"],
        },
    )


def test_subfolders_and_globs_follow_the_same_rules():
    assert found("src")[0] == found("src/**")[0] == ["src/a.py", "src/kept.log", "src/top.md"]
    assert found("**/*.log")[0] == ["src/kept.log"]
    assert found(".", exclude=("*.md", "kept.*"))[0] == ["src/a.py"]
    assert found(".", private=["src"])[0] == ["readme.md"]


def test_what_is_named_is_read_unless_it_holds_the_keys():
    assert [found(name)[0] for name in (".env", "build", ".ssh")] == [[".env"], ["build/out.log"], [".ssh/id"]]
    with pytest.raises(DraftmeshError, match="holds the API keys"):
        found("keys.txt", private=["keys.txt"])
    with pytest.raises(DraftmeshError, match=r"no text file in src/\*.py\. Skipped \(--exclude\): src/a.py"):
        found("src/*.py", exclude=("*.py",))


async def test_a_dry_run_lists_and_publishes_nothing(tmp_path):
    flags = ["--name", "n", "--model", "none", "--data-dir", tmp_path / "data", "--exclude", "*.log"]
    result = await run_command("ingest", "src", *flags, "--dry-run")
    assert result.stdout.split() == ["src/a.py", "src/top.md"]
    assert "Skipped (ignored by git): src/secret.py." in result.stderr
    assert not (tmp_path / "data").exists()


def test_neither_a_link_nor_the_shells_star_brings_a_secret_in(tmp_path):
    (tmp_path / "src/env.link").symlink_to("../.env")
    (tmp_path / "src/id.link").symlink_to(tmp_path / ".ssh/id")
    (tmp_path / "src/keys").write_text("acme 0123456789abcdef0123\nbeta correct-horse-battery-staple")
    for folder in ".", "src":
        assert not [source for source in find_sources([folder]) if source.label.endswith((".link", "keys"))]
    sources = find_sources(["keys.txt", "readme.md", "top.md"], InputSettings(exclude=("top.md",)))
    assert [source.label for source in sources] == ["readme.md"]
