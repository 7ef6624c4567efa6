"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.model_files.base import GgufTensor, ModelFiles
from draftmesh.shared.model_files.folder import FolderFiles

__all__ = ["GgufTensor", "ModelFiles", "open_model"]

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def open_model(model: str, *, weights: bool = False) -> ModelFiles:
    """The files of `model`: its configuration and tokenizer, and its weights if asked for."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return FolderFiles(folder)
    try:
        with contextlib.nullcontext() if weights else disable_progress_bars():
            return FolderFiles(Path(snapshot_download(model, allow_patterns=_SMALL_FILES + _WEIGHTS * weights)))
    except GatedRepoError:
        problem = "is gated: accept its terms on Hugging Face and set HF_TOKEN"
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError):
        problem = "is neither a folder nor a model that Hugging Face can deliver; check --model and the connection"
    raise DraftmeshError(f"The model {model!r} {problem}.")
