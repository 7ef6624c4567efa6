"""Stand-ins for the images: the Dockerfile's wheel, installed in venvs outside the checkout."""

import os
import shutil
import sys
import sysconfig
import venv
from functools import cache
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from Cython.Utils import GENERATED_BY_MARKER
from packaging.requirements import Requirement

from tests.deploy.files import ROOT, Stage, output_of


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the files that the Dockerfile copies.

    Compiling takes minutes, so the editable install's modules are put where setuptools takes them for up to date.
    """
    source = tmp_path_factory.mktemp("source")
    Stage.named("wheel").copy_into(source)
    built = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}/draftmesh/cython_ext"
    package = source / "src/draftmesh/cython_ext"
    for pyx in [*package.rglob("*.pyx"), package / "_runtime.pyx"]:  # Cython writes the last one by itself.
        pyx.with_suffix(".c").write_text(GENERATED_BY_MARKER)
        module = pyx.relative_to(package).with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        (built / module).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "cython_ext" / module, built / module)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    output_of(*build, cwd=source, env=os.environ | {"CC": "false"})
    [path] = (source / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="session")
def install(wheel, tmp_path_factory):
    """Gives the `bin` of a venv with the wheel, and with links to just those of this venv's packages that it needs."""

    @cache
    def install(extra):
        folder = tmp_path_factory.mktemp("venv")
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        output_of(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=folder)
        [packages] = folder.glob("lib/*/site-packages")
        [own] = distributions(path=[str(packages)])
        for name, origin in _required_files(own, extra, set()).items():
            (packages / name).symlink_to(origin)
        return folder / "bin"

    return install


def _required_files(package, extra, seen):
    """The entries of site-packages that belong to what `package[extra]` requires, directly or not."""
    entries = {}
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        for wanted in ("", *requirement.extras):
            if (requirement.name, wanted) not in seen:
                seen.add((requirement.name, wanted))
                required = distribution(requirement.name)
                names = {line.split(",")[0].split("/")[0] for line in required.read_text("RECORD").splitlines()}
                entries |= {name: Path(required.locate_file(name)) for name in names - {"..", "__pycache__"}}
                entries |= _required_files(required, wanted, seen)
    return entries
