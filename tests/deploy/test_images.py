from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.deploy.files import ROOT, Stage, in_build_context, output_of

BUILD_ONLY = {".pyx", ".pxd", ".c", ".h"}


@pytest.fixture(scope="module")
def package_files():
    """What git knows of the package, as paths under src/."""
    listed = output_of("git", "ls-files", "-co", "--exclude-standard", "src", "services", "shared", "cython_ext")
    files = [Path(name) for name in listed.splitlines() if (ROOT / name).is_file()]
    return {Path(*path.parts[1:]) if path.parts[0] == "src" else "draftmesh" / path for path in files}


def test_the_dockerfile_copies_every_source_and_nothing_built(package_files, tmp_path):
    Stage.named("wheel").copy_into(tmp_path)
    copied = {path.relative_to(tmp_path / "src") for path in tmp_path.glob("src/**/*") if path.is_file()}
    assert copied == package_files
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))
    assert {"pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"} < {p.name for p in tmp_path.iterdir()}
    assert in_build_context("constraints.txt")


def test_the_wheel_holds_all_that_is_read_at_run_time(package_files, wheel):
    with ZipFile(wheel) as archive:
        packed = set(map(Path, archive.namelist()))
    assert {path for path in package_files if path.suffix not in BUILD_ONLY} - packed == set()
    modules = {path.name.partition(".")[0] for path in packed if path.suffix == ".so"}
    assert modules == {path.stem for path in package_files if path.suffix == ".pyx"} | {"_runtime"}


@pytest.mark.parametrize("path", [".env", "keys.txt", ".venv/bin/python", ".git/config", "models/model.safetensors"])
def test_the_builder_is_sent_no_secrets_or_models(path):
    assert not in_build_context(path)


@pytest.mark.parametrize("target", ["service", "worker", "worker-cuda"])
def test_images_run_as_the_owner_of_their_folders(target):
    stage = Stage.named(target)
    assert stage.instructions[-1] == ("USER", "10001:10001")
    [creation] = [line for line in stage.all("RUN") if "useradd --uid 10001" in line]
    owned = creation.partition("install -d -o draftmesh")[2].split()
    assert {stage.environment["HF_HOME"], stage.environment["DRAFTMESH_DATA_DIR"]} <= set(owned)


@pytest.mark.parametrize(("target", "has_torch"), [("service", False), ("worker", True)])
def test_only_the_worker_has_torch(install, target, has_torch, tmp_path):
    stage = Stage.named(target)
    assert any("torch" in line for line in stage.all("RUN")) == has_torch
    folder = install(stage.extra)
    code = "from importlib.util import find_spec as f; print(f('draftmesh').origin, not f('torch'), not f('pytest'))"
    origin, *missing = output_of(folder / "python", "-c", code, cwd=tmp_path, env={}).split()
    assert Path(origin).is_relative_to(folder.parent)
    assert missing == [str(not has_torch), "True"]
