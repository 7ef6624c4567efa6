"""`draftmesh batch`: a file of requests in, a file of answers out."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from draftmesh.batch.model import Models, model_on_disk, models_of_server
from draftmesh.batch.rows import Batch, open_batch
from draftmesh.batch.run import PATIENCE_S, BatchRun
from draftmesh.cli.server import ServerSettings, serving
from draftmesh.client.http import Server
from draftmesh.errors import DraftmeshError
from draftmesh.shared.priority import LOWEST_PRIORITY
from draftmesh.shared.service import raise_open_files_limit
from draftmesh.shared.settings import checked


def batch(
    requests: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    concurrency: int = 128,
    priority: int | None = None,
    encoding: str = "utf-8",
    settings: Annotated[ServerSettings, Parameter(name="*")] = ServerSettings(),  # noqa: B008
) -> None:
    """Answer a file of requests. Run it again to finish a batch that was stopped, and to retry its errors.

    Parameters
    ----------
    requests
        JSON Lines in OpenAI's batch format. --model replaces the model of each request.
    output
        The file of answers, in the order in which they finish.
    concurrency
        How many requests to have in flight at once.
    priority
        Of rows that name no priority or service_tier; lower is sooner. By default the lowest, on a draftmesh server.
    encoding
        The encoding of the file, such as cp1252 or utf-16.
    """
    settings = checked(settings)
    settings.check()
    if concurrency < 1:
        raise DraftmeshError(f"--concurrency must be at least 1, not {concurrency}.")
    if priority is not None and abs(priority) > LOWEST_PRIORITY:
        raise DraftmeshError(f"--priority must fit in 64 bits, and {priority} does not.")
    if output.suffix == ".gz":
        raise DraftmeshError("--output is plain text, so that it can be resumed; compress it afterwards.")
    raise_open_files_limit()
    with open_batch(requests, output, encoding, settings.model) as rows:
        if rows.done == rows.total:
            if models := _models_without_starting(settings, rows):
                rows.require_models(models)
            print(f"{output} has all {rows.total:,} rows already.")
            return
        with serving(settings) as server:
            models = asyncio.run(models_of_server(server, rows.wanted, PATIENCE_S))
            models.refuse_ambiguous(rows.wanted)
            rows.require_models(models)
            if count := rows.answers_of_unknown_origin:
                print(
                    f"Answers that an earlier release wrote, whose weights cannot be checked: {count:,}.",
                    file=sys.stderr,
                )
            run = BatchRun(rows, server, models, priority)
            try:
                asyncio.run(run.finish(concurrency))
            except (DraftmeshError, KeyboardInterrupt) as error:
                cause = str(error) or "Stopped."
                raise DraftmeshError(f"{cause} Done: {run.status()}. The same command goes on from there.") from None
            print(f"Wrote {output}: {run.status()}.", flush=True)
    if run.errors.total() == rows.total:
        raise DraftmeshError("\n".join(["Every row failed.", *run.reasons()]))
    for reason in run.reasons():
        print(reason, file=sys.stderr)


def _models_without_starting(settings: ServerSettings, rows: Batch) -> Models | None:
    """Identifies the models of a finished batch, without loading one or waiting for a server that has gone."""
    if not settings.url:
        assert settings.model
        return model_on_disk(settings.model, settings.quantize, settings.data_path)
    with suppress(DraftmeshError):
        return asyncio.run(models_of_server(Server(settings.url, settings.api_key), rows.wanted, patience_s=0))
    return None
