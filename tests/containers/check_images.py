"""The Dockerfile's targets."""

import re
from pathlib import Path

import pytest

from tests.containers.engine import NAME, STAND_IN, build, docker
from tests.deploy.files import assert_package_is_whole, copy_checkout

_LISTING = "cd $(python -c 'import draftmesh; print(*draftmesh.__path__)')/.. && find draftmesh -type f"


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path)


def output_in(checkout, target, script):
    build(checkout, target, tag := f"{NAME}:probe")
    try:
        return docker("run", "--rm", "--network=none", "--entrypoint=sh", tag, "-ec", script)
    finally:
        docker("rmi", tag)


@pytest.mark.parametrize(
    ("target", "extras"),
    [pytest.param("service", "", marks=pytest.mark.short), ("worker", "torch"), ("worker-cuda", "torch gcc")],
)
def test_an_image_has_the_whole_package_and_no_more_than_it_needs(checkout, target, extras):
    script = """
        id -u; touch /data/file /models/file; draftmesh worker --help >/dev/null
        if python -c 'import torch, transformers' 2>/dev/null; then echo torch; fi
        if command -v gcc >/dev/null; then echo gcc; fi
    """
    found, _, files = output_in(checkout, target, f"{script}\necho files:; {_LISTING}").partition("files:")
    assert found.split() == ["10001", *extras.split()]
    assert_package_is_whole(set(map(Path, files.split())))


@pytest.mark.short
def test_a_changed_python_file_compiles_no_kernels_and_downloads_nothing(checkout):
    build(checkout, "service", tag := f"{NAME}:probe")
    for name in "services/gateway/app.py", "cython_ext/draft/source_names.py", "cython_ext/kv/new.py":
        with (checkout / name).open("a") as file:
            file.write(f"# {checkout}\n")
    log = build(checkout, "service", tag)
    docker("rmi", tag)
    steps = dict(re.findall(r"^(#\d+) \[.*?\] RUN (.*)", log, re.MULTILINE))
    rerun = " ".join(command for step, command in steps.items() if f"{step} CACHED" not in log)
    assert "pip wheel" in rerun
    assert [word for word in ("build_ext", "--requirement", "apt-get") if word in rerun] == []
    assert "build_ext" in " ".join(steps.values())


@pytest.mark.short
def test_the_builder_is_sent_no_secrets_or_models(checkout):
    for name in ".env", "keys/keys.txt", ".git/config", "models/model.gguf", "cython_ext/kv/events.so":
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).write_text("a private file")
    (checkout / "Dockerfile").write_text(f"FROM {STAND_IN}:python AS sent\nCOPY . /sent")
    assert output_in(checkout, "sent", "test -f /sent/setup.py; grep -rlx 'a private file' /sent || true") == ""
