"""Fetching a model's files from the Hugging Face hub, or finding them in its local cache."""

import contextlib
import glob
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from huggingface_hub.utils import filter_repo_objects, httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.folder import has_weights
from draftmesh.shared.model_files.gguf_names import choose_model, model_names, shard_names

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_LARGE = (".safetensors", ".gguf")
_LISTING_TIMEOUT_S = 10


def download(model: str, *, weights: bool) -> Path:
    """The cached folder or GGUF file of `owner/repo` or `owner/repo:TAG`."""
    repo, _, tag = model.partition(":")
    try:
        return _download(repo, tag, weights)
    except GatedRepoError:
        problem = "is gated: accept its terms on Hugging Face and set HF_TOKEN"
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, httpx.TransportError):
        problem = "is neither a folder nor a model that Hugging Face can deliver; check --model and the connection"
    raise DraftmeshError(f"The model {model!r} {problem}.")


def _download(repo: str, tag: str, weights: bool) -> Path:
    names, revision = _listing(repo)
    ggufs = model_names(names)
    if not tag and (has_weights(names) or not ggufs):
        return _fetch(repo, _SMALL_FILES + _WEIGHTS * weights, names, revision)
    if not names:
        raise LocalEntryNotFoundError(repo)
    if not (first := choose_model(ggufs, tag)):
        raise DraftmeshError(f"{repo} has no GGUF file for {tag!r}; it has {', '.join(ggufs) or 'none at all'}.")
    wanted = shard_names(first) if weights else [first]
    return _fetch(repo, [glob.escape(name) for name in wanted], names, revision) / first


def _fetch(repo: str, patterns: list[str], names: list[str], revision: str | None) -> Path:
    """With a progress bar only if weights have to come."""
    weights = (name for name in filter_repo_objects(names, allow_patterns=patterns) if name.endswith(_LARGE))
    is_cached = all(isinstance(try_to_load_from_cache(repo, name, revision=revision), str) for name in weights)
    with disable_progress_bars() if is_cached else contextlib.nullcontext():
        return Path(snapshot_download(repo, allow_patterns=patterns))


def _listing(repo: str) -> tuple[list[str], str | None]:
    """The files and their revision. If the hub does not answer, those that it listed at the last download, or none."""
    try:
        info = model_info(repo, timeout=_LISTING_TIMEOUT_S)
        return [file.rfilename for file in info.siblings or ()], info.sha
    except (HfHubHTTPError, OfflineModeIsEnabled, httpx.TransportError):
        try:
            return [file.path for file in get_cached_repo_tree(repo)], None
        except CachedRepoTreeNotFoundError:
            return [], None
