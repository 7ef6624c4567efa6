"""Sending a batch's requests to a server, with retries, and writing each answer as it comes."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from aiohttp import ClientError, ClientSession, ClientTimeout
from rich import progress
from rich.console import Console

from draftmesh.batch.model import Models, Wanted, models_of_server
from draftmesh.batch.output import Origin, OutputRow, Response, RowError
from draftmesh.batch.rows import Batch, Job
from draftmesh.client.http import Server, client_of
from draftmesh.errors import DraftmeshError
from draftmesh.shared.error_body import error_from_response
from draftmesh.shared.priority import LOWEST_PRIORITY
from draftmesh.shared.tasks import repeating

PATIENCE_S = 60.0
_FAULT_TRIES = 3
_REPORT_S = 10.0
_SHOWN_REASONS = 3
# An answer is not streamed, so it may take long to start. The server enforces its own deadline.
_NO_DEADLINE = ClientTimeout(total=None, sock_connect=10)


class _Usage(msgspec.Struct):
    completion_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0


class _Answer(msgspec.Struct):
    usage: _Usage | None = None


class BatchRun:
    def __init__(self, rows: Batch, server: Server, models: Models, priority: int | None = None) -> None:
        self._rows, self._server, self._priority = rows, server, priority
        self._models = dict.fromkeys(rows.wanted, models)
        """For each model that rows want, the server's list from which its origin is taken."""
        self._unconfirmed = {each for each in rows.wanted if not models.origin(each).weights_id}
        """A gateway may learn a model's weights only by loading it, so these are asked for after their first answer."""
        self._confirming = asyncio.Lock()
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
                    client_of(*self._server) as (client, url),
                    repeating("progress", report, 1.0),
                    asyncio.TaskGroup() as group,
                ):
                    for _ in range(min(concurrency, self._rows.total)):
                        group.create_task(self._work(client, url, jobs))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _work(self, client: ClientSession, url: str, jobs: Iterator[Job]) -> None:
        for job in jobs:
            if job.problem:
                row = OutputRow(job.id, job.custom_id, None, RowError("invalid_line", job.problem))
            else:
                row = await self._send(client, url, job)
                if not row.error and job.wanted in self._unconfirmed:
                    await self._confirm(job.wanted)
            row.origin = Origin() if job.problem else self._models[job.wanted].origin(job.wanted)
            self._rows.write(row)
            if row.error:
                self.errors[row.error.code] += 1
                place = "" if job.problem else f"{row.custom_id!r:.80}: "  # `problem` has a line number.
                self._first_failures.setdefault(row.error.code, place + row.error.message[:500])

    async def _send(self, client: ClientSession, url: str, job: Job) -> OutputRow:
        """Sends one request, with retries.

        If the server stays down or refuses the key, this ends the run, because no row is at fault.
        """
        pause_s, waited_s, faults, data = 0.25, 0.0, 0, self._prioritized(job)
        while True:
            try:
                async with client.post(
                    url + job.url,
                    data=data,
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
                status, problem = 503, f"{url} does not answer: {str(error).rstrip('.')}."
            faults += status in (500, 504)
            if status in (401, 403) or (status in (502, 503) and waited_s >= PATIENCE_S):
                raise DraftmeshError(problem)
            if status not in (429, 500, 502, 503, 504) or faults == _FAULT_TRIES:
                if waited_s:
                    await self._require_same_model(job)
                return self._row(job, status, request_id, body)
            await asyncio.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s * (status != 429), min(2 * pause_s, 4.0)

    def _prioritized(self, job: Job) -> bytes:
        """Returns the body to send. The job's id does not depend on it, so a run may resume with another priority.

        Other servers get none by default, since vLLM may refuse one, and SGLang reads it the other way round.
        """
        priority, card = self._priority, self._models[job.wanted].card(job.wanted)
        if priority is None and not (card and card.is_draftmesh):
            return job.body
        fields = msgspec.json.decode(job.body, type=dict[str, msgspec.Raw])
        if any(bytes(fields.get(name, b"null")) not in (b"null", b'"auto"') for name in ("priority", "service_tier")):
            return job.body
        return msgspec.json.encode({**fields, "priority": LOWEST_PRIORITY if priority is None else priority})

    async def _confirm(self, wanted: Wanted) -> None:
        async with self._confirming:
            if wanted in self._unconfirmed:
                self._rows.require_models(models := await models_of_server(self._server, [wanted], PATIENCE_S))
                self._models[wanted] = models
                self._unconfirmed.remove(wanted)

    async def _require_same_model(self, job: Job) -> None:
        """Checks the model after an outage, since the server may have restarted with other weights."""
        now = (await models_of_server(self._server, [job.wanted], PATIENCE_S)).origin(job.wanted)
        if not now.is_same_model(before := self._models[job.wanted].origin(job.wanted)):
            raise DraftmeshError(
                f"The server had {before}, and came back with {now}; restart it with the earlier model."
            )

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
            generated = usage.completion_tokens or usage.output_tokens
            self._tokens += generated if job.wanted.task == "generate" else usage.total_tokens
        return OutputRow(job.id, job.custom_id, response, None)
