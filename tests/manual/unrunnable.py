"""The commands that a test cannot run, each with the reason and the strongest check that is left."""

import importlib
import json
import re
import shlex
import tomllib

import cyclopts
from packaging.requirements import Requirement

from tests.deploy.files import output_of
from tests.manual.blocks import ROOT


def check_pip(words, folder):
    """Installing would change the environment, so the project and its extras only have to exist."""
    for target in words[2:]:
        if target.startswith("."):
            path, *extras = re.findall(r"[^\[\],]+", target)
            project = tomllib.loads((ROOT / path / "pyproject.toml").read_text())["project"]
            assert set(extras) <= set(project.get("optional-dependencies", ()))
        else:
            Requirement(target)


def check_make(words, folder):
    """Its targets install an environment and run this suite, so make only plans them."""
    output_of(*words, "--dry-run")


def check_compose(words, folder):
    """Compose only parses the flags and merges the files here. tests/containers runs them."""
    output_of("docker-compose", *words[2:], "--help", cwd=folder)
    output_of("docker-compose", *words[2 : words.index("up")], "config", cwd=folder)


def check_docker_build(words, folder):
    """The target only has to exist here. tests/containers builds it."""
    assert f" AS {words[words.index('--target') + 1]}\n" in (ROOT / "Dockerfile").read_text()


def check_kubectl(words, folder):
    """CI has no cluster, so kubectl only parses the flags and renders the kustomization."""
    output_of(*words, "--help")
    if "-k" in words:
        output_of("kubectl", "kustomize", words[words.index("-k") + 1], cwd=folder)


def check_benchmark(words, folder):
    """Benchmarks take hours and need public data sets, so the script only parses its arguments."""
    app = cyclopts.App(default_command=importlib.import_module(words[2]).main)
    app.parse_args(words[3 : words.index(">") if ">" in words else None], exit_on_error=False)


def check_vllm(words, folder):
    """CI has no vLLM, so the configuration only has to be JSON that names a class of ours."""
    module, _, name = json.loads(words[words.index("--speculative-config") + 1])["model"].rpartition(".")
    assert f"\nclass {name}" in (ROOT / "src" / f"{module.replace('.', '/')}.py").read_text()


def check_foreign(words, folder):
    """CI lacks these programs, so the shell only parses the line, and any file of ours that it names has to exist."""
    assert [word for word in words if word.startswith("examples/") and not (ROOT / word).exists()] == []


_CHECKS = {
    r"pip install ": check_pip,
    r"make ": check_make,
    r"docker compose ": check_compose,
    r"docker build ": check_docker_build,
    r"kubectl ": check_kubectl,
    r"python -m benchmarks\.": check_benchmark,
    r"vllm serve ": check_vllm,
    r"python -m sglang\.|llama-(server|perplexity) ": check_foreign,
    r"lm_eval |python examples/lm_eval/|guidellm |schemathesis ": check_foreign,
}


def checked_in_place_of_running(command, folder):
    """False for any command that is not listed here, which then has to run."""
    program = re.sub(r"^(\w+=\S+ +)+", "", command)
    for pattern, check in _CHECKS.items():
        if re.match(pattern, program):
            output_of("bash", "-n", "-c", command)
            check(shlex.split(re.sub(r"\$\(.*?\)", "OUTPUT", program)), folder)
            return True
    return False
