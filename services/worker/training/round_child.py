"""The process that trains and compares a head for `--train`. Its parent does all that needs a lock or the store."""

from pathlib import Path

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.training.candidate import Comparison, Workspace, count_tokens, train_candidate
from draftmesh.services.worker.training.examples import Example, read_file, split
from draftmesh.services.worker.training.rounds import read_record
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.identity import weights_id

_LEAST_HELD_OUT_TOKENS = 100


class Job(msgspec.Struct, frozen=True, kw_only=True):
    model_path: str
    weights_id: str
    data_dir: str
    folder: str
    """The folder of the tenant's traffic. The record in it names the round's examples."""
    settings: EngineSettings


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    traffic_tokens: int = 0
    comparison: Comparison | None = None
    problem: str = ""
    """Why there is no comparison."""


def _run(job: Job) -> Outcome:
    folder, files = Path(job.folder), open_model(job.model_path, weights=True)
    if weights_id(files, job.settings.quantize, Path(job.data_dir)) != job.weights_id:
        raise DraftmeshError(f"The weights in {files.path} have changed since the worker loaded them.")
    traffic, others = list[Example](), list[Example]()
    for name, size_bytes in read_record(folder).files.items():
        path = folder.parent / name
        (traffic if path.parent == folder else others).extend(read_file(path, size_bytes))
    # The examples of `draftmesh train` are trained on too, but only the traffic says what this tenant asks for.
    (training, _), (_, held_out) = split([*others, *traffic]), split(traffic)
    if count_tokens(held_out) < _LEAST_HELD_OUT_TOKENS:
        raise DraftmeshError("Too few of the prompts so far are held out to judge a head by.")
    _, comparison = train_candidate(files, job.settings, training, held_out, Workspace(folder))
    return Outcome(traffic_tokens=count_tokens(traffic), comparison=comparison)


def run_job(job: bytes) -> bytes:
    try:
        outcome = _run(msgspec.json.decode(job, type=Job))
    except DraftmeshError as error:
        outcome = Outcome(problem=str(error))
    return msgspec.json.encode(outcome)
