"""The models that `pull` and `up` have put into the Hugging Face cache, or found there. Nothing here downloads."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.folder import FolderFiles
from draftmesh.shared.model_files.gguf_files import GgufFiles
from draftmesh.shared.model_files.hub_cache import HubModel, cache_folder, used_models


@dataclass(frozen=True, kw_only=True)
class PulledModel:
    name: str
    """What --model takes."""
    path: Path | None
    """The folder or GGUF file; None if weights are missing, as after an interrupted download or --no-weights."""
    commit: str | None
    size_bytes: int
    modified_at: float
    """When it was last fetched, in seconds since the epoch."""


def pulled() -> list[PulledModel]:
    """The models that can be served: they are whole, and are not draft heads."""
    return [model for model in everything_pulled() if model.path and not _is_head(model.path)]


def everything_pulled() -> list[PulledModel]:
    found = []
    for folder in cache_folder().glob("models--*"):
        with suppress(OSError):  # Another user's folder, or one that is being deleted, must not hide the rest.
            found += [_describe(model) for model in used_models(folder)]
    return sorted(found, key=lambda model: model.name.lower())


def _describe(model: HubModel) -> PulledModel:
    commit, usage, path = model.pinned_commit(), model.usage(), None
    with suppress(DraftmeshError):  # The index of its weights is damaged.
        path = model.cached_path(commit, weights=True) if commit else None
    commits = [commit] if commit else list(usage.files) if usage else []
    files = [model.snapshot(each) / name for each in commits for name in model.needed_names(each)]
    stats = [file.stat() for file in files if file.is_file()]
    return PulledModel(
        name=model.name,
        path=path,
        commit=commit,
        size_bytes=sum(stat.st_size for stat in stats),
        modified_at=max((stat.st_mtime for stat in stats), default=usage.changed_at if usage else 0.0),
    )


def _is_head(path: Path) -> bool:
    with suppress(DraftmeshError):  # A damaged model is offered, so that loading it says what is wrong.
        return (FolderFiles(path) if path.is_dir() else GgufFiles(path)).head_kind is not None
    return False
