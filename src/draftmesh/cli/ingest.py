"""`draftmesh ingest` and `draftmesh ingest-server`. What they need is imported late, to keep other commands quick."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from draftmesh.services.ingest.finding import READ_AS_TEXT, SKIPPED
from draftmesh.services.ingest.reading import InputSettings, Source, find_sources
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings
from draftmesh.services.ingest.sources import STDIN, saved
from draftmesh.shared.corpus_api import CorpusInfo
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.settings import checked

_DEFAULT_INPUT = InputSettings()


def ingest(
    *paths: Annotated[str, Parameter(allow_leading_hyphen=True)],
    name: str,
    settings: Annotated[BuildSettings, Parameter(name="*")],
    reading: Annotated[InputSettings, Parameter(name="*")] = _DEFAULT_INPUT,
    append: bool = False,
    tenant: str = "",
    url: str | None = None,
    api_key: str | None = None,
    json: bool = False,
) -> None:
    """Build a corpus and publish it, replacing one of the same name.

    Parameters
    ----------
    paths
        Files (JSON Lines, JSON, CSV, Parquet or text, gzipped or not), folders, globs, or - for standard input.
    name
        The corpus's name.
    append
        Add to the corpus of that name instead of replacing it.
    tenant
        Whose corpus it is. Without one it is the operator's, which everybody drafts from. Not with --url.
    url
        Upload to this gateway or ingest service, whose store and limits then apply.
    api_key
        The key for --url. It decides whose corpus this is.
    json
        Print the result as JSON.
    """
    import structlog

    if unknown := next((path for path in paths if path.startswith("-") and path != STDIN), None):
        raise DraftmeshError(f"Unknown option {unknown}; see --help, or write a file of that name as ./{unknown}.")
    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the result.
    corpus = publish_corpus(
        paths, name, checked(settings), reading, append=append, tenant=tenant, url=url, api_key=api_key
    )
    if json:
        print(msgspec.json.encode(corpus).decode())
    else:
        documents = _counted(corpus.documents, "document")
        print(f"Published {name!r}: {documents}, {corpus.tokens:,} tokens, {corpus.snapshot_bytes:,} bytes.")
    if corpus.pending_workers:
        print(f"Workers yet to load it: {corpus.pending_workers}. Their logs have the cause.", file=sys.stderr)


def ingest_server(*, settings: Annotated[IngestSettings, Parameter(name="*")]) -> None:
    """Run the service that builds and publishes uploaded corpora."""
    from draftmesh.services.ingest.app import create_app
    from draftmesh.shared.service import run_service

    settings = checked(settings)
    run_service("ingest", settings, lambda: create_app(settings))


def publish_corpus(
    paths: Iterable[str | Path],
    name: str,
    settings: BuildSettings,
    reading: InputSettings = _DEFAULT_INPUT,
    *,
    append: bool = False,
    tenant: str = "",
    url: str | None = None,
    api_key: str | None = None,
) -> CorpusInfo:
    """Publishes the files as the corpus `name`, by default the operator's. Blocks, so call it outside an event loop."""
    from draftmesh.services.ingest.publishing import publish_directly, scratch_folder
    from draftmesh.shared.store import CorpusKey

    key = CorpusKey(model_name=settings.model_name, tenant=tenant, name=name)
    sources = announced_sources(paths, reading)
    with _progress_bar(name, sources) as progress, ExitStack() as stack:
        if url:
            from draftmesh.services.ingest.uploads import send

            return send(sources, key, url, progress, append=append, api_key=api_key)
        if append:  # One that is overtaken by another reads its input again.
            scratch = stack.enter_context(scratch_folder(settings.data_path))
            sources = [saved(each, scratch / str(n)) if each.is_pipe else each for n, each in enumerate(sources)]
        return CorpusInfo.of(publish_directly(sources, key, settings, progress, append=append))


def announced_sources(paths: Iterable[str | Path], reading: InputSettings) -> list[Source]:
    """Tells the user what was left out of folders, before the slow part begins."""
    counts: Counter[str] = Counter()
    sources = find_sources(paths, reading, counts)
    if skipped := counts[SKIPPED]:
        print(f"Skipped {_counted(skipped, 'path')}: binary files, .git and links to no file.", file=sys.stderr)
    if as_text := counts[READ_AS_TEXT]:
        files = _counted(as_text, "JSON or CSV file")
        print(f'Reading {files} without "text" as plain text; --field picks another key or column.', file=sys.stderr)
    return sources


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextmanager
def _progress_bar(name: str, sources: list[Source]) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("Ingesting {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(name, total=sum(source.stored_bytes for source in sources) or None)
        yield lambda read_bytes: bar.advance(task, read_bytes)
