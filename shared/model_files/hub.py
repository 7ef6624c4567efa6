"""Fetching a model's files from the Hugging Face hub, or finding them in its local cache."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, get_hf_file_metadata, hf_hub_url, model_info, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    filter_repo_objects,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
    validate_repo_id,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import folder_encoder
from draftmesh.shared.model_files.base import Check
from draftmesh.shared.model_files.folder import FolderFiles, has_weights
from draftmesh.shared.model_files.gguf_files import GgufFiles
from draftmesh.shared.model_files.gguf_header import GgufHeader, parse_header_from_start
from draftmesh.shared.model_files.gguf_names import choose_model, model_names, shard_names
from draftmesh.shared.model_files.hub_cache import HubModel

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *folder_encoder.SMALL_FILES,
]
_WHOLE_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_TIMEOUT_S = 10
_HUB_FAILURES = (HfHubHTTPError, OfflineModeIsEnabled, httpx.TransportError)


def download(name: str, *, weights: bool, check: Check | None = None) -> Path:
    """Returns the cached folder or GGUF file of a model.

    It stays at the commit that was first fetched, until `pull` moves the pin.
    """
    model = HubModel.parse(name)
    with _explained(name):
        commit = model.pinned_commit() or _first_commit(model)
        with model.record.fetching():
            path = _fetch_model(model, commit, weights, check)
            # Another service of the mesh pinned a different commit first.
            if (pinned := model.pinned_commit()) not in (None, commit):
                return _fetch_model(model, pinned, weights, check)
            with suppress(OSError):  # The cache is read-only, so nothing can be fetched into it either.
                model.pin(commit)
    return path


def pull(name: str, *, weights: bool, check: Check | None = None) -> tuple[str | None, str]:
    """Fetches the newest commit, and only then pins it. Returns the previously pinned commit and the new one."""
    model = HubModel.parse(name)
    with _explained(name):
        before, commit = model.pinned_commit(), _newest_commit(model)
        with model.record.fetching():
            _fetch_model(model, commit, weights, check)
            model.pin(commit)
    return before, commit


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        validate_repo_id(HubModel.parse(name).repo)
        yield
    except GatedRepoError:
        problem = "is gated: accept its terms on Hugging Face and set HF_TOKEN"
    except RevisionNotFoundError:
        problem = "names or is pinned to a revision that Hugging Face lacks; `draftmesh pull` pins the newest"
    except (*_HUB_FAILURES, HFValidationError, LocalEntryNotFoundError):
        problem = "is neither a folder nor a model that Hugging Face can deliver; check --model and the connection"
    except OSError as error:
        problem = f"cannot be fetched: {error}"
    else:
        return
    raise DraftmeshError(f"The model {name!r} {problem}.")


def _first_commit(model: HubModel) -> str:
    """Chooses the commit to pin.

    A commit whose weights are cached already is preferred, whichever program fetched them.
    """
    cached = model.cached_commit()
    if cached and model.has_cached_weights(cached):
        return cached
    try:
        return _newest_commit(model)
    except _HUB_FAILURES:
        if not cached:
            raise
        return cached


def _newest_commit(model: HubModel) -> str:
    return str(model_info(model.repo, revision=model.revision, timeout=_TIMEOUT_S).sha)


def _file_names(model: HubModel, commit: str) -> list[str]:
    """Lists the commit's files.

    If the hub does not answer and no listing is cached, as after `hf_hub_download`, the cached files are listed
    instead.
    """
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(model.repo, revision=commit)]
    try:
        return [file.rfilename for file in model_info(model.repo, revision=commit, timeout=_TIMEOUT_S).siblings or ()]
    except _HUB_FAILURES:
        if not (names := model.cached_names(commit)):
            raise
        return names


def _fetch_model(model: HubModel, commit: str, weights: bool, check: Check | None) -> Path:
    names, snapshot = _file_names(model, commit), model.snapshot(commit)
    ggufs = model_names(names, model.tag)

    def missing(files: list[str]) -> list[str]:
        return [name for name in files if not (snapshot / name).is_file()]

    def fetch(files: list[str]) -> None:
        model.record.note_usage(model.key, model.name, commit, files)
        if absent := missing(files):
            with model.record.claiming(model.key, [snapshot / name for name in absent]):
                snapshot_download(model.repo, revision=commit, allow_patterns=list(map(glob.escape, absent)))

    def fetch_large(files: list[str]) -> None:
        """Fetches one file at a time, so that those which are whole are on record even if the process is killed."""
        model.record.note_usage(model.key, model.name, commit, files)
        for name in files:
            fetch([name])

    if not model.tag and (has_weights(names) or not ggufs):
        if not (small := list(filter_repo_objects(names, allow_patterns=_SMALL_FILES))):
            raise DraftmeshError(f"{model.repo} has no GGUF model, and no config.json or tokenizer.json either.")
        if weights and has_weights(names) and not any("/" not in n and n.endswith(".safetensors") for n in names):
            raise DraftmeshError(
                f"{model.repo} has its weights only as a pytorch_model.bin. That is a pickle, which is never read; "
                "convert it, or name a GGUF of the model, or a revision that has safetensors (OWNER/REPO@REVISION)."
            )
        with disable_progress_bars():
            fetch([*small, _WEIGHT_INDEX] if weights and _is_sharded(names) else small)
        large = _weight_names(names, snapshot) if weights else []
        if missing(large) and check:
            check(FolderFiles(snapshot))
        fetch_large(large)
        return snapshot
    if not (first := choose_model(ggufs, model.tag)):
        raise DraftmeshError(
            f"{model.repo} has no GGUF file for {model.tag!r}; it has {', '.join(ggufs) or 'none at all'}."
        )
    if missing(large := shard_names(first) if weights else [first]) and check:
        check(GgufFiles(Path(model.repo, first), partial(_remote_header, model.repo, commit)))
    fetch_large(large)
    return snapshot / first


def _is_sharded(names: list[str]) -> bool:
    return _WEIGHT_INDEX in names and _WHOLE_WEIGHTS not in names


def _weight_names(names: list[str], snapshot: Path) -> list[str]:
    """The weights that are loaded. Repositories often hold them again in other formats and precisions."""
    loaded = FolderFiles(snapshot).weight_paths if _is_sharded(names) else [snapshot / _WHOLE_WEIGHTS]
    modules = filter_repo_objects(names, allow_patterns=folder_encoder.DENSE_WEIGHTS)
    return [*(name for name in names if snapshot / name in loaded), *modules]


def _remote_header(repo: str, commit: str, path: Path) -> GgufHeader:
    """Reads a GGUF's header from the hub without downloading the rest.

    `path` is the repository's name followed by the file's.
    """
    url = hf_hub_url(repo, path.relative_to(repo).as_posix(), revision=commit)
    file_bytes = get_hf_file_metadata(url, timeout=_TIMEOUT_S).size or 0

    def read(start: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_S) as response:
            hf_raise_for_status(response)
            offset, data = start if response.status_code == 206 else 0, bytearray()  # A mirror may ignore the range.
            for chunk in response.iter_bytes():
                data += chunk
                if offset + len(data) >= end:
                    break
        return bytes(data[start - offset : end - offset])

    return parse_header_from_start(read, file_bytes, path)
