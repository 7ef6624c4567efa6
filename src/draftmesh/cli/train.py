"""`draftmesh train`: a head for a model, trained on this machine."""

import logging
import sys
import time
from typing import TYPE_CHECKING, Annotated

import structlog
from cyclopts import Parameter

from draftmesh.corpus_files.building import counted, refuse_key_without_url
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import STDIN
from draftmesh.shared.service import raise_open_files_limit
from draftmesh.shared.settings import checked
from draftmesh.training.settings import TrainSettings

if TYPE_CHECKING:
    from draftmesh.training.run import Result


def train(
    model: str,
    /,
    *paths: Annotated[str, Parameter(allow_leading_hyphen=True)],
    settings: Annotated[TrainSettings, Parameter(name="*")] = TrainSettings(),  # noqa: B008
) -> None:
    """Train a head that drafts for the model, and publish it if it guesses better than the current one.

    Run it again to go on with a run that was stopped.

    Parameters
    ----------
    model
        A Hugging Face id, a GGUF file or a model's folder, as given to `up`.
    paths
        Request logs, batch files, prompts, or anything that `ingest` reads. With none, the model writes prompts itself.
    """
    started_s = time.monotonic()
    if unknown := next((path for path in paths if path.startswith("-") and path != STDIN), None):
        raise DraftmeshError(f"Unknown option {unknown}; see --help, or write a file of that name as ./{unknown}.")
    settings = checked(settings)
    settings.check()
    refuse_key_without_url(settings.api_key, settings.url)
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),  # stdout is for the result.
    )
    raise_open_files_limit()
    # Imported late, since --help needs none of the services.
    from draftmesh.training.run import NODES, Run

    try:
        result = Run(model, paths, settings, started_s).finish()
    except KeyboardInterrupt:
        raise DraftmeshError("Stopped. The same command goes on from here.") from None
    print(_summary(result, NODES))


def _summary(result: "Result", nodes: int) -> str:
    comparison = result.comparison
    incumbent = comparison.incumbent_hit_rate
    against = "" if incumbent is None else f", and the current head's {incumbent:.1%}"
    lines = [
        f"Trained on {comparison.training_tokens:,} tokens, and judged by {comparison.held_out_tokens:,} others "
        f"in {counted(result.held_out_answers, 'held-out answer')}.",
        f"The head's first guess is right {comparison.hit_rate:.1%} of the time{against}.",
        f"Tokens a step, at {nodes} nodes: {result.tokens_per_step:.2f} with the head, "
        f"{result.tokens_per_step_without:.2f} without.",
        result.published or "The new head is no better, so it was not kept. More text or more --minutes may help.",
    ]
    if result.kept_in:
        lines.append(f"The examples stay in {result.kept_in}, for the next run.")
    return "\n".join(lines)
