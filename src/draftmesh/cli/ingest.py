"""`draftmesh ingest` and `draftmesh ingest-server`. What they need is imported late, to keep other commands quick."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from cyclopts import Parameter

from draftmesh.services.ingest.reading import Source, find_sources
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings
from draftmesh.shared.settings import checked

if TYPE_CHECKING:
    from draftmesh.services.ingest.publishing import CorpusInfo


def ingest(
    *paths: str,
    name: str,
    settings: Annotated[BuildSettings, Parameter(name="*")],
    url: str | None = None,
    json: bool = False,
) -> None:
    """Build a corpus and publish it, replacing one of the same name.

    Parameters
    ----------
    paths
        JSON Lines files (.jsonl), whose rows are strings or objects with "text", and plain text files.
    name
        The corpus's name.
    url
        Upload to this gateway or ingest service, whose store and limits then apply.
    json
        Print the result as JSON.
    """
    import structlog

    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the result.
    corpus = publish_corpus(paths, name, checked(settings), url=url)
    if json:
        print(msgspec.json.encode(corpus).decode())
    else:
        documents = f"{corpus.documents:,} document{'s' * (corpus.documents != 1)}"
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
    paths: Iterable[str | Path], name: str, settings: BuildSettings, *, url: str | None = None
) -> "CorpusInfo":
    """Publishes the files as the operator's corpus `name`. Blocks, so call it outside an event loop."""
    from draftmesh.services.ingest.publishing import CorpusInfo, publish_directly
    from draftmesh.shared.store import CorpusKey

    key = CorpusKey(model_name=settings.model_name, name=name)
    sources = find_sources(paths)
    with _progress_bar(name, sources) as progress:
        if url:
            from draftmesh.services.ingest.uploads import send

            return send(sources, key, url, progress)
        return CorpusInfo.of(publish_directly(sources, key, settings, progress))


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
        task = bar.add_task(name, total=sum(source.size_bytes for source in sources))
        yield lambda read_bytes: bar.advance(task, read_bytes)
