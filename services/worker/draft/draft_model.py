"""Opening the model or the published head that `--draft-model` names."""

from functools import partial

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.runners.cpu.loading import cpu_config
from draftmesh.services.worker.runners.cpu.published_heads import cpu_head_config
from draftmesh.services.worker.runners.gpus import device_for
from draftmesh.services.worker.runners.select import require_runnable
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles


def open_draft_model(name: str, served: ModelFiles, settings: EngineSettings | None = None) -> ModelFiles:
    """Opens a draft model or a head, and checks that it fits `served`. No weights are downloaded if it does not."""
    check = partial(_require_fit, served=served, settings=settings or EngineSettings())
    try:
        draft = open_model(name, weights=True, check=check, allow_head=True)
    except _MisfitError:
        raise
    except DraftmeshError as error:
        raise DraftmeshError(f"--draft-model: {str(error).replace('--model', '--draft-model')}") from None
    check(draft)
    if draft.head_kind and not all(path.is_file() for path in draft.weight_paths):
        raise DraftmeshError(
            f"--draft-model: {name} has no model.safetensors. A pytorch_model.bin is a pickle, which is never read; "
            "convert it to safetensors, or to a GGUF with llama.cpp's convert_hf_to_gguf.py."
        )
    return draft


class _MisfitError(DraftmeshError):
    """Its message names the right flags already."""


def _require_fit(draft: ModelFiles, served: ModelFiles, settings: EngineSettings) -> None:
    try:
        if draft.head_kind:
            _require_cpu_kernels(served, settings)
            cpu_head_config(draft, served)
        else:
            require_runnable(draft, EngineSettings())
        # Most heads come without a tokenizer.
        differs = (not draft.head_kind or _has_tokenizer(draft)) and _first_different_token(draft, served)
    except DraftmeshError as error:
        raise _MisfitError(f"--draft-model: {error}") from None
    if differs:
        advice = "a head that was trained for --model" if draft.head_kind else "a smaller model of the same family"
        raise _MisfitError(f"--draft-model needs the token ids of --model, but {differs}. Choose {advice}.")


def _require_cpu_kernels(served: ModelFiles, settings: EngineSettings) -> None:
    need = "A head needs the served model on the CPU's fast path"
    try:
        cpu_config(served)
    except UnsupportedModelError as error:
        raise DraftmeshError(f"{need}. {error}") from None
    if settings.implementation == "generic":
        raise DraftmeshError(f"{need}; leave --implementation generic out.")
    if device_for(served, settings) != "cpu":
        raise DraftmeshError(f"{need}; give --device cpu.")


def _has_tokenizer(files: ModelFiles) -> bool:
    try:
        files.tokenizer(control_tokens=True)
    except DraftmeshError:
        return False
    return True


def _first_different_token(draft: ModelFiles, served: ModelFiles) -> str | None:
    """Either model may have tokens that the other lacks, but an id that both have must be the same token."""
    if draft.tokenizer_fingerprint == served.tokenizer_fingerprint:
        return None
    ours, theirs = (
        {number: token for token, number in files.tokenizer(control_tokens=True).get_vocab().items()}
        for files in (served, draft)
    )
    first = min((number for number in ours.keys() & theirs.keys() if ours[number] != theirs[number]), default=None)
    return None if first is None else f"token {first} is {theirs[first]!r} there and {ours[first]!r} in --model"
