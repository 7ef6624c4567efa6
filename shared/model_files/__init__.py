"""A model's files, from what `--model` names: a folder, a GGUF file, a Hugging Face id or Ollama's model."""

from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files import ollama_store
from draftmesh.shared.model_files.base import Check, ModelFiles
from draftmesh.shared.model_files.folder import FolderFiles, has_weights
from draftmesh.shared.model_files.gguf_files import GgufFiles
from draftmesh.shared.model_files.gguf_names import model_names
from draftmesh.shared.model_files.ollama_files import OllamaFiles
from draftmesh.shared.model_files.template_file import read_chat_template


def open_model(
    model: str,
    *,
    weights: bool = False,
    check: Check | None = None,
    allow_head: bool = False,
    offline: bool = False,
    chat_template: str | None = None,
) -> ModelFiles:
    """Opens the configuration and tokenizer of `model`, and its weights if `weights` is set.

    If weights have to be downloaded, `check` can refuse the model first. A draft head is refused, unless
    `allow_head` is set and it is of a supported kind. With `offline`, what is not on this machine is an error.
    `chat_template` names a Jinja file that replaces the model's own templates.
    """
    template = read_chat_template(chat_template) if chat_template else None

    def before_download(files: ModelFiles) -> None:
        refuse_head(model, files, allow_supported=allow_head)
        if check:
            check(files)

    try:
        path = _locate(model, weights, check and before_download, offline)
    except OSError as error:
        raise DraftmeshError(f"Cannot read the model {model!r}: {error}.") from None
    files = _files_at(path)
    files.given_chat_template = template
    refuse_head(model, files, allow_supported=allow_head)
    if weights:
        _ = files.gguf_tensors  # Reading the tensors now refuses a missing or truncated shard early.
    return files


def refuse_head(name: str, files: ModelFiles, *, allow_supported: bool) -> None:
    if not (kind := files.head_kind):
        return
    if not kind.is_supported:
        raise DraftmeshError(f"{name} is {kind.value}, which is not supported.")
    if not allow_supported:
        raise DraftmeshError(
            f"{name} is {kind.value}, which cannot answer by itself. Give it as --draft-model, and the model that it "
            "was trained for as --model."
        )


def _files_at(path: Path) -> ModelFiles:
    if path.is_dir():
        return FolderFiles(path)
    return OllamaFiles(path) if ollama_store.is_manifest(path) else GgufFiles(path)


def _locate(model: str, weights: bool, check: Check | None, offline: bool) -> Path:
    """Finds or downloads the model.

    Symlinks stay unresolved, because in the hub's cache only their names lead to the other shards.
    """
    if model.startswith(ollama_store.PREFIX):
        return ollama_store.find_manifest(model)
    path = Path(model).expanduser()
    if path.is_dir():
        return _gguf_in(path, weights) or path
    if path.is_file():
        return path
    if path.is_symlink():  # A link that leaves a container's mounted folder leads nowhere.
        raise DraftmeshError(f"{path} is a link to {path.readlink()}, which does not exist; check --model.")
    if model.startswith(("/", ".", "~")) or (model.lower().endswith(".gguf") and ":" not in model):
        raise DraftmeshError(f"There is no file or folder {path}; check --model.")
    # The hub's client is slow to import, and the services that `up` starts are given a path.
    if offline:
        from draftmesh.shared.model_files.hub_cache import find_offline

        return find_offline(model, weights=weights)
    from draftmesh.shared.model_files.hub import download

    return download(model, weights=weights, check=check)


def _gguf_in(folder: Path, weights: bool) -> Path | None:
    names = [path.name for path in folder.iterdir()]
    ggufs = model_names(names)
    if not ggufs or has_weights(names):
        return None
    if len(ggufs) == 1:
        return folder / ggufs[0]
    if "tokenizer.json" in names and not weights:
        return None
    raise DraftmeshError(f"{folder} holds several GGUF models; give --model one of {', '.join(ggufs)}.")
