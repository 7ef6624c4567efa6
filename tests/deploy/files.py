"""The deployment files, as their tools read them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


def output_of(*command, cwd=ROOT, env=None):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_services(*overrides, **variables):
    """Merged and interpolated by Compose, which sees neither the developer's variables nor their .env."""
    files = [f"--file={name}" for name in ("compose.yaml", *overrides)]
    command = ["docker-compose", f"--env-file={os.devnull}", *files, "config", "--format=json"]
    return json.loads(output_of(*command, env={"PATH": os.environ["PATH"], **variables}))["services"]


def kubernetes_objects(overlay):
    return list(yaml.safe_load_all(output_of("kubectl", "kustomize", ROOT / "deploy/kubernetes" / overlay)))


def documented_yaml(start):
    [block] = re.findall(rf"```yaml\n({start}.*?)```", (ROOT / "docs/guide/deploying.md").read_text(), re.DOTALL)
    return block


def _checked_in(*folders):
    """Returns what a clone would have if all changes were committed."""
    names = output_of("git", "ls-files", "-co", "--exclude-standard", *folders).splitlines()
    return [Path(name) for name in names if os.path.lexists(ROOT / name)]


def copy_checkout(folder):
    for path in _checked_in():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, folder / path, follow_symlinks=False)
    return folder


def assert_package_is_whole(installed):
    """`installed` has paths that start at draftmesh/."""
    files = [path for path in _checked_in("src", "services", "shared", "cython_ext") if (ROOT / path).is_file()]
    sources = {Path(*path.parts[1:]) if path.parts[0] == "src" else "draftmesh" / path for path in files}
    assert {path for path in sources if path.suffix not in {".pyx", ".pxd", ".c", ".h"}} - installed == set()
    modules = {path.name.partition(".")[0] for path in installed if path.suffix == ".so"}
    assert modules == {path.stem for path in sources if path.suffix == ".pyx"} | {"_runtime"}
