"""Removing a model from the Hugging Face cache, without touching what another program or another name relies on."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.hub_cache import HubModel, cache_folder, read_ref, used_models
from draftmesh.shared.model_files.hub_record import FILE_NAME, Record, blob_of


@dataclass(frozen=True, kw_only=True)
class Removal:
    freed_bytes: int
    shared_bytes: int
    """The size of the files that stay because another pulled name, or another snapshot in the cache, needs them."""
    foreign_bytes: int
    """The size of the files that stay because there is no record that we fetched them."""


def is_pulled(model: HubModel) -> bool:
    return any(each.key == model.key for each in used_models(model.folder))


def remove(model: HubModel) -> Removal:
    """Deletes the model's pin, and the files that we fetched for it alone, of every commit that it has been at."""
    try:
        with model.record.removing():
            with model.record.editing() as record:
                removal = _delete_files(model, record)
                model.pin_path.unlink(missing_ok=True)
                record.usages.pop(model.key, None)
                owned = model.record.owned(record)
                record.fetched = {name: ns for name, ns in record.fetched.items() if model.folder / name in owned}
            _delete_empty_folders(model.folder, has_record=bool(record.usages or record.fetched))
    except BlockingIOError:
        raise DraftmeshError(f"Another draftmesh is fetching from {model.repo}; try again when it ends.") from None
    except OSError as error:
        raise DraftmeshError(f"Cannot remove {model.name}: {error}.") from None
    return removal


def _delete_files(model: HubModel, record: Record) -> Removal:
    owned, wanted = model.record.owned(record), _links_of(model)
    needed = {link for other in used_models(model.folder) if other.key != model.key for link in _links_of(other)}
    links = (wanted & owned) - needed
    in_use = {blob_of(link) for link in model.folder.glob("snapshots/*/**/*") if link not in links}
    blobs = {path for path in owned if path.parent == model.folder / "blobs"} - in_use
    if (usage := record.usages.get(model.key)) and (since := usage.unfinished_since):
        blobs |= {
            path
            for path, blob in model.record.partial_files().items()
            if path.stat().st_mtime >= since - 1 and not model.record.is_downloading(blob)
        }
    # A blob may be a link into the store that repositories share, whose entry stays while any of them needs it.
    sizes = {path.resolve(): path.stat().st_size for path in wanted | blobs if path.is_file()}
    ours = {blob.resolve() for blob in [*map(blob_of, wanted), *blobs] if blob in owned}
    DeleteCacheStrategy(
        expected_freed_size=0,
        files=frozenset(links),
        blobs=frozenset(blobs),
        refs=frozenset(),
        repos=frozenset(),
        snapshots=frozenset(),
        cache_dir=cache_folder(),
    ).execute()
    if stuck := min(filter(Path.exists, blobs), default=None):  # The hub's client only logs such a failure.
        raise PermissionError(f"{stuck} cannot be deleted")
    kept = set(filter(Path.exists, sizes))
    return Removal(
        freed_bytes=sum(sizes[path] for path in sizes.keys() - kept),
        shared_bytes=sum(sizes[path] for path in kept & ours),
        foreign_bytes=sum(sizes[path] for path in kept - ours),
    )


def _links_of(model: HubModel) -> set[Path]:
    usage = model.usage()
    commits = filter(None, [model.pinned_commit(), *(usage.files if usage else ())])
    return {model.snapshot(commit) / name for commit in commits for name in model.needed_names(commit)}


def _delete_empty_folders(folder: Path, *, has_record: bool) -> None:
    """Leaves the repository well formed: the hub's client takes one for corrupt if a ref's snapshot is missing."""
    referenced = {folder / "snapshots" / commit for ref in folder.glob("refs/**/*") if (commit := read_ref(ref))}
    for path in sorted(set(folder.glob("snapshots/*/**")) - referenced, reverse=True):
        with suppress(OSError):
            path.rmdir()
    if has_record:
        return
    (folder / FILE_NAME).unlink()
    # The listings under trees/ only describe snapshots.
    if all(path.parent.name == "trees" for path in folder.glob("**/*") if path.is_symlink() or not path.is_dir()):
        for path in [*sorted(folder.glob("**/*"), reverse=True), folder]:
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
