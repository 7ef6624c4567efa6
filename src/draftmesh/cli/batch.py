"""`draftmesh batch`: a file of requests in, a file of answers out."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import ClientError, ClientTimeout
from cyclopts import Parameter
from rich import progress
from rich.console import Console

from draftmesh.cli.batch_files import Batch, Job, ServedModel, open_batch
from draftmesh.cli.batch_model import model_on_disk, served_model
from draftmesh.cli.batch_output import OutputRow, Response, RowError
from draftmesh.cli.measure import Target, connect
from draftmesh.cli.server import Server, ServerSettings, serving
from draftmesh.errors import DraftmeshError
from draftmesh.shared.error_body import error_from_response
from draftmesh.shared.service import raise_open_files_limit
from draftmesh.shared.settings import checked
from draftmesh.shared.tasks import repeating

_PATIENCE_S = 60.0
_FAULT_TRIES = 3
_REPORT_S = 10.0
_SHOWN_REASONS = 3
_NO_DEADLINE = ClientTimeout(total=None, sock_connect=10)  # An answer comes whole, and the server has its own.


class _Usage(msgspec.Struct):
    completion_tokens: int = 0
    output_tokens: int = 0


class _Answer(msgspec.Struct):
    usage: _Usage | None = None


def batch(
    requests: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    concurrency: int = 128,
    encoding: str = "utf-8",
    settings: Annotated[ServerSettings, Parameter(name="*")] = ServerSettings(),  # noqa: B008
) -> None:
    """Answer a file of requests. Run it again to finish a batch that was stopped, and to retry its errors.

    Parameters
    ----------
    requests
        JSON Lines in OpenAI's batch format. --model replaces the model of each.
    output
        The file of answers, in the order in which they finish.
    concurrency
        Requests in flight at once.
    encoding
        The encoding of the file, such as cp1252 or utf-16.
    """
    settings = checked(settings)
    settings.check()
    if concurrency < 1:
        raise DraftmeshError(f"--concurrency must be at least 1, not {concurrency}.")
    if output.suffix == ".gz":
        raise DraftmeshError("--output is plain text, so that it can be resumed; compress it afterwards.")
    raise_open_files_limit()
    with open_batch(requests, output, encoding, settings.model) as rows:
        if rows.done == rows.total:
            if model := _model_without_starting(settings):
                rows.require_model(model)
            print(f"{output} has all {rows.total:,} rows already.")
            return
        with serving(settings) as server:
            rows.require_model(model := asyncio.run(served_model(server, _PATIENCE_S)))
            if count := rows.answers_of_unknown_origin:
                print(
                    f"Answers that an earlier release wrote, whose weights cannot be checked: {count:,}.",
                    file=sys.stderr,
                )
            run = _Run(rows, server, model)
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


def _model_without_starting(settings: ServerSettings) -> ServedModel | None:
    """A finished batch is not worth loading a model for, or waiting for a server that has gone."""
    if not settings.url:
        return model_on_disk(settings)
    with suppress(DraftmeshError):
        return asyncio.run(served_model(Server(settings.url, settings.api_key), patience_s=0))
    return None


class _Run:
    def __init__(self, rows: Batch, server: Server, model: ServedModel) -> None:
        self._rows, self._server, self._model = rows, server, model
        self.errors: Counter[str] = Counter()
        """The number of failed rows for each error code."""
        self._first_failures: dict[str, str] = {}
        self._tokens = 0
        self._started_s = self._reported_s = time.monotonic()

    def status(self) -> str:
        speed = self._tokens / (time.monotonic() - self._started_s)
        return (
            f"{self._rows.done:,} of {self._rows.total:,} rows, {self.errors.total():,} failed, {speed:,.1f} tokens/s"
        )

    def reasons(self) -> Iterator[str]:
        for code, count in self.errors.most_common(_SHOWN_REASONS):
            yield f"{count:,} failed with {code}. The first: {self._first_failures[code]}"

    async def finish(self, concurrency: int) -> None:
        columns = progress.BarColumn(), progress.TextColumn("{task.description}"), progress.TimeRemainingColumn()
        bar = progress.Progress(
            *columns, console=Console(stderr=True), transient=True, auto_refresh=False, disable=not sys.stderr.isatty()
        )
        task, jobs = bar.add_task("", total=self._rows.total), self._rows.start()

        async def report() -> None:
            bar.update(task, completed=self._rows.done, description=self.status(), refresh=True)
            if bar.disable and time.monotonic() - self._reported_s > _REPORT_S:
                self._reported_s = time.monotonic()
                print(self.status(), file=sys.stderr)

        try:
            with bar:
                async with (
                    connect(self._server.url, api_key=self._server.api_key) as target,
                    repeating("progress", report, 1.0),
                    asyncio.TaskGroup() as group,
                ):
                    for _ in range(min(concurrency, self._rows.total)):
                        group.create_task(self._work(target, jobs))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _work(self, target: Target, jobs: Iterator[Job]) -> None:
        for job in jobs:
            if job.problem:
                row = OutputRow(job.id, job.custom_id, None, RowError("invalid_line", job.problem))
            else:
                row = await self._send(target, job)
            row.origin = self._model.origin(job.model)
            self._rows.write(row)
            if row.error:
                self.errors[row.error.code] += 1
                place = "" if job.problem else f"{row.custom_id!r:.80}: "  # A problem names its line.
                self._first_failures.setdefault(row.error.code, place + row.error.message[:500])

    async def _send(self, target: Target, job: Job) -> OutputRow:
        """A server that stays away, or refuses the key, ends the run: that is no row's fault."""
        pause_s, waited_s, faults = 0.25, 0.0, 0
        while True:
            try:
                async with target.client.post(
                    target.url + job.url,
                    data=job.body,
                    headers={"Content-Type": "application/json"},
                    timeout=_NO_DEADLINE,
                ) as response:
                    status, body, request_id = (
                        response.status,
                        await response.read(),
                        response.headers.get("x-request-id", ""),
                    )
                problem = str(error_from_response(status, body)) if status != 200 else ""
            except (ClientError, TimeoutError) as error:
                status, problem = 503, f"{target.url} does not answer: {str(error).rstrip('.')}."
            faults += status in (500, 504)
            if status in (401, 403) or (status in (502, 503) and waited_s >= _PATIENCE_S):
                raise DraftmeshError(problem)
            if status not in (429, 500, 502, 503, 504) or faults == _FAULT_TRIES:
                if waited_s:
                    await self._require_same_model(job)
                return self._row(job, status, request_id, body)
            await asyncio.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s * (status != 429), min(2 * pause_s, 4.0)

    async def _require_same_model(self, job: Job) -> None:
        """A server that was away may have been restarted with other weights."""
        now = (await served_model(self._server, _PATIENCE_S)).origin(job.model)
        if not now.is_same_model(before := self._model.origin(job.model)):
            raise DraftmeshError(f"The server had {before}, and came back with {now}; give it the former again.")

    def _row(self, job: Job, status: int, request_id: str, body: bytes) -> OutputRow:
        try:
            response = Response(status, request_id, msgspec.Raw(msgspec.json.format(body, indent=-1)))
        except msgspec.DecodeError:
            return OutputRow(job.id, job.custom_id, None, RowError("invalid_answer", f"HTTP {status}, without JSON."))
        if status != 200:
            error = error_from_response(status, body)
            return OutputRow(job.id, job.custom_id, response, RowError(error.code or f"http_{status}", str(error)))
        with suppress(msgspec.DecodeError):
            usage = msgspec.json.decode(body, type=_Answer).usage or _Usage()
            self._tokens += usage.completion_tokens or usage.output_tokens
        return OutputRow(job.id, job.custom_id, response, None)
