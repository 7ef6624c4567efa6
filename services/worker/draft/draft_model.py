"""Opening the model that `--draft-model` names."""

from functools import partial

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.select import require_runnable
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles


def open_draft_model(name: str, served: ModelFiles) -> ModelFiles:
    """Opens the draft model, and checks its vocabulary.

    Either model may have tokens that the other lacks, but an id that both have must be the same token.
    """
    try:
        draft = open_model(name, weights=True, check=partial(require_runnable, settings=EngineSettings()))
    except DraftmeshError as error:
        raise DraftmeshError(f"--draft-model: {str(error).replace('--model', '--draft-model')}") from None
    if draft.tokenizer_fingerprint != served.tokenizer_fingerprint:
        ours, theirs = (
            {number: token for token, number in files.tokenizer(control_tokens=True).get_vocab().items()}
            for files in (served, draft)
        )
        if different := [number for number in ours.keys() & theirs.keys() if ours[number] != theirs[number]]:
            first = min(different)
            raise DraftmeshError(
                f"--draft-model needs the token ids of --model, but token {first} is {theirs[first]!r} there and "
                f"{ours[first]!r} in --model. Choose a smaller model of the same family."
            )
    return draft
