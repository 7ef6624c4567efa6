"""`draftmesh pull`: fetching a Hugging Face model's newest commit, and making it the one that services load."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.cpu.published_heads import cpu_head_config
from draftmesh.services.worker.runners.select import require_servable
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import hub, ollama_store, refuse_head
from draftmesh.shared.model_files.base import ModelFiles


def pull(model: list[str], *, weights: Annotated[bool, Parameter(negative="--no-weights")] = True) -> None:
    """Fetch the newest revision of Hugging Face models, which services use from their next start.

    Parameters
    ----------
    model
        Hugging Face ids, spelled as they are in --model or --draft-model.
    weights
        Fetch the weights too. A machine without a worker does not need them.
    """
    failures = []
    for name in dict.fromkeys(model):
        try:
            _pull_one(name, weights)
        except DraftmeshError as error:
            if len(model) == 1:
                raise
            print(f"{name}: {error}", file=sys.stderr)
            failures.append(name)
    if failures:
        raise DraftmeshError(f"Could not pull {', '.join(failures)}.")


def _pull_one(model: str, weights: bool) -> None:
    if model.startswith(ollama_store.PREFIX):
        name = model.removeprefix(ollama_store.PREFIX)
        raise DraftmeshError(f"Only Ollama writes to its store; run `ollama pull {name}`, and then serve {model}.")
    if Path(model).expanduser().exists():
        raise DraftmeshError(f"{model} is on this machine, and only a model on Hugging Face can be pulled.")
    before, now = hub.pull(model, weights=weights, check=partial(_require_usable, model) if weights else None)
    if before == now:
        print(f"{model} is up to date, at {now}.")
    elif before:
        print(f"{model} moved from {before} to {now}. Restart the services to use it.")
    else:
        print(f"{model} is now at {now}.")


def _require_usable(name: str, files: ModelFiles) -> None:
    refuse_head(name, files, allow_supported=True)
    if files.head_kind:
        cpu_head_config(files, served=None)
    else:
        require_servable(files, EngineSettings())
