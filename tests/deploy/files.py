"""The deployment files, as their tools read them."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import yaml
from docker.utils.build import PatternMatcher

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


@dataclass
class Stage:
    """The instructions that make one of the Dockerfile's stages, those of its parents first."""

    instructions: list[tuple[str, str]]

    @classmethod
    def named(cls, target):
        stages = {}
        for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
            keyword, _, rest = line.partition(" ")
            if keyword == "FROM":
                parent, name = rest.split(" AS ")
                stages[name] = list(stages.get(parent, ()))
            elif stages and keyword.isupper():
                stages[name].append((keyword, rest))
        return cls(stages[target])

    def all(self, keyword):
        return [rest for each, rest in self.instructions if each == keyword]

    @property
    def environment(self):
        return dict(pair.split("=", 1) for line in self.all("ENV") for pair in shlex.split(line))

    @property
    def entrypoint(self):
        return json.loads(self.all("ENTRYPOINT")[-1])

    @property
    def extra(self):
        return "worker" if any("[worker]" in line for line in self.all("RUN")) else ""

    def copy_into(self, workdir):
        """Carries out the COPY instructions whose destination is relative."""
        for line in self.all("COPY"):
            *sources, destination = line.split()
            if destination.startswith("/"):
                continue
            for source in map(Path, sources):
                is_folder = (ROOT / source).is_dir()
                found = [path.relative_to(ROOT) for path in (ROOT / source).rglob("*")] if is_folder else [source]
                sent = [path for path in found if in_build_context(path) and not _is_real_folder(ROOT / path)]
                assert sent, f".dockerignore hides {source}"
                for path in sent:
                    target = workdir / destination / (path.relative_to(source) if is_folder else path.name)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(ROOT / path, target, follow_symlinks=False)


def _is_real_folder(path):
    return path.is_dir() and not path.is_symlink()


@cache
def _ignore_rules():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    return PatternMatcher([line for line in lines if line and not line.startswith("#")])


def in_build_context(path):
    """As Docker's own client library reads .dockerignore."""
    return not _ignore_rules().matches(str(path))
