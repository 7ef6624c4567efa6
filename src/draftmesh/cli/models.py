"""`draftmesh list` and `draftmesh rm`: the models on this machine."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path

import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import ollama_store, open_model
from draftmesh.shared.model_files.catalog import everything_pulled
from draftmesh.shared.model_files.hub_cache import HubModel


class _Row(msgspec.Struct, kw_only=True):
    name: str
    task: str | None = None
    """"generate", "embed", "rerank" or "draft head"; None if the model cannot be opened."""
    size_bytes: int
    modified: int
    commit: str | None = None
    problem: str | None = None


def list_models(*, json: bool = False) -> None:
    """Show the models that `pull` and `up` have used, which plain `up` serves, and then those in Ollama's store.

    Parameters
    ----------
    json
        Print the list as JSON.
    """
    rows = [*_pulled_rows(), *_ollama_rows()]
    if json:
        print(msgspec.json.encode({"object": "list", "data": rows}).decode())
        return
    if not rows:
        print("No models yet; `draftmesh pull OWNER/REPO` fetches one.")
        return
    table = Table("Name", "Task", Column("Size", justify="right"), "Changed (UTC)", box=None, pad_edge=False)
    for row in rows:
        changed = f"{datetime.fromtimestamp(row.modified, UTC):%Y-%m-%d %H:%M}"
        table.add_row(row.name, row.task or "unusable", decimal(row.size_bytes), changed)
    Console(markup=False, emoji=False, width=1000).print(table)  # Wide, so that no name is cut.
    for row in rows:
        if row.problem:
            print(row.problem, file=sys.stderr)


def rm(*names: str) -> None:
    """Remove pulled models. Only files that `pull` or `up` fetched are deleted, and none that another name needs.

    Parameters
    ----------
    names
        Models as `draftmesh list` names them.
    """
    # Imported late, since `list` does without the hub's client.
    from draftmesh.shared.model_files.hub_removal import is_pulled, remove

    if not names:
        raise DraftmeshError("Name the models to remove; `draftmesh list` shows them.")
    models = {(model.repo, model.key): model for model in map(HubModel.parse, names)}
    for name in names:  # A misspelled name stops the command before anything is deleted.
        if name.startswith(ollama_store.PREFIX):
            raise DraftmeshError(f"{name} belongs to Ollama; use `ollama rm {name.removeprefix(ollama_store.PREFIX)}`.")
        if not is_pulled(HubModel.parse(name)):
            close = get_close_matches(name, [model.name for model in everything_pulled()])
            advice = f"Did you mean {' or '.join(close)}?" if close else "`draftmesh list` shows those that have."
            raise DraftmeshError(f"The model {name!r} has not been pulled. {advice}")
    for model in models.values():
        removal = remove(model)
        print(f"Removed {model.name}, which freed {decimal(removal.freed_bytes)}.")
        if removal.shared_bytes:
            print(f"Kept {decimal(removal.shared_bytes)} that something else in the cache needs too.")
        if removal.foreign_bytes:
            print(
                f"Kept {decimal(removal.foreign_bytes)} from another program, or from a draftmesh that did not yet "
                f"record what it fetched. `hf cache rm model/{model.repo}` deletes the whole repository."
            )


def _pulled_rows() -> Iterator[_Row]:
    for model in everything_pulled():
        row = _Row(name=model.name, size_bytes=model.size_bytes, modified=int(model.modified_at), commit=model.commit)
        if model.path:
            _add_task(row, model.path)
        else:
            row.problem = f"{model.name} lacks some of its files; `draftmesh pull {model.name}` fetches them."
        yield row


def _ollama_rows() -> Iterator[_Row]:
    for name, path in sorted(ollama_store.manifests().items()):
        row = _Row(name=name, size_bytes=0, modified=int(path.stat().st_mtime))
        try:
            row.size_bytes = sum(layer.size for layer in ollama_store.Manifest(path).layers)
            _add_task(row, path)
        except DraftmeshError as error:
            row.problem = str(error)
        yield row


def _add_task(row: _Row, path: Path) -> None:
    try:
        files = open_model(str(path), allow_head=True)
        row.task = "draft head" if files.head_kind else files.task
    except DraftmeshError as error:
        row.problem = str(error)
