"""`draftmesh ingest` and `draftmesh ingest-server`. What they need is imported late, to keep other commands quick."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from draftmesh.cli.watching import Watcher
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings
from draftmesh.services.ingest.sources import STDIN, InputSettings, Source, saved
from draftmesh.services.ingest.unreadable import naming_all_unreadable
from draftmesh.shared.corpus_api import CorpusInfo, Sharing
from draftmesh.shared.settings import checked

_DEFAULT_INPUT = InputSettings()


@dataclass(frozen=True, kw_only=True)
class IngestCommandSettings(BuildSettings):
    model: str = ""
    """A Hugging Face id, a GGUF file or a model's folder, as given to the workers. Not needed with --url."""


def ingest(
    *paths: Annotated[str, Parameter(allow_leading_hyphen=True)],
    name: str | None = None,
    output: Path | None = None,
    settings: Annotated[IngestCommandSettings, Parameter(name="*")] = IngestCommandSettings(),
    reading: Annotated[InputSettings, Parameter(name="*")] = _DEFAULT_INPUT,
    append: bool = False,
    watch: bool = False,
    shared: bool | None = None,
    tenant: str = "",
    url: str | None = None,
    api_key: str | None = None,
    dry_run: bool = False,
    json: bool = False,
) -> None:
    """Build a corpus and publish it, replacing one of the same name.

    Parameters
    ----------
    paths
        Files (text, JSON, CSV, Parquet, PDF, Word, RTF, HTML, gzipped or not), folders, globs, or - for standard input.
    name
        The corpus's name.
    output
        Write the snapshot to this file, for the Python API or an engine's plug-in, and publish nothing.
    append
        Add to the corpus of that name instead of replacing it.
    watch
        Go on running, and build it again whenever its files change.
    shared
        Let every tenant draft from it, and so probe its text. An append leaves that as it was.
    tenant
        Whose corpus it is; the operator's by default. Not with --url.
    url
        Upload to this gateway or ingest service, whose store and limits then apply.
    api_key
        The key for --url. It decides whose corpus this is.
    dry_run
        List the files that would be read and those left out, and publish nothing.
    json
        Print the result as JSON.
    """
    import structlog

    if unknown := next((path for path in paths if path.startswith("-") and path != STDIN), None):
        raise DraftmeshError(f"Unknown option {unknown}; see --help, or write a file of that name as ./{unknown}.")
    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the result.
    if dry_run:
        for source in find_and_report_sources(paths, reading, [settings.data_path], whole=True):
            print(os.fsencode(source.label).decode(errors="replace"))
        return
    if not (settings.model or url):
        raise DraftmeshError("Name the --model that the corpus is for, or a server's --url.")
    settings = checked(settings)
    if output and (append or shared or tenant or url):
        raise DraftmeshError("--output writes a file, so --append, --shared, --tenant and --url do not apply.")
    if not output and name is None:
        raise DraftmeshError("Give the corpus a --name to publish it under, or an --output file.")
    if watch and append:
        raise DraftmeshError("--watch replaces the corpus at each change, so it cannot go with --append.")

    def build(shared: Sharing) -> None:
        if output:
            corpus = _write_corpus(paths, output, settings, reading)
        else:
            corpus = publish_corpus(
                paths,
                name or "",
                settings,
                reading,
                append=append,
                shared=shared,
                tenant=tenant,
                url=url,
                api_key=api_key,
            )
        _report(corpus, f"Wrote {output}" if output else f"Published {corpus.id!r}", json)

    watcher = Watcher(paths, reading, private_paths([settings.data_path])) if watch else None
    build(shared)
    if watcher:
        watcher.follow(str(output or name), lambda: build("keep"))


def _report(corpus: CorpusInfo, done: str, json: bool) -> None:
    if json:
        print(msgspec.json.encode(corpus).decode(), flush=True)
    else:
        documents = _counted(corpus.documents, "document")
        print(f"{done}: {documents}, {corpus.tokens:,} tokens, {corpus.snapshot_bytes:,} bytes.", flush=True)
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
    shared: Sharing = None,
    from_up: bool = False,
    tenant: str = "",
    url: str | None = None,
    api_key: str | None = None,
    private: Iterable[str | Path] = (),
) -> CorpusInfo:
    """Publishes the files as the corpus `name`, by default the operator's. Blocks, so call it outside an event loop."""
    from draftmesh.services.ingest.publishing import publish_directly, scratch_folder
    from draftmesh.shared.store.base import CorpusKey

    refuse_key_without_url(api_key, url)
    key = CorpusKey(model_name=settings.model_name, tenant=tenant, name=name)
    sources = find_and_report_sources(paths, reading, [settings.data_path, *private])
    with naming_all_unreadable(sources), _progress_bar(name, sources) as progress, ExitStack() as stack:
        if url:
            from draftmesh.services.ingest.uploads import send

            return send(sources, key, url, progress, _warn, append=append, shared=shared, api_key=api_key)
        if append:  # One that is overtaken by another reads its input again.
            scratch = stack.enter_context(scratch_folder(settings.data_path))
            sources = [saved(each, scratch / str(n)) if each.is_pipe else each for n, each in enumerate(sources)]
        return CorpusInfo.of(
            publish_directly(
                sources, key, settings, progress, append=append, shared=shared, from_up=from_up, warn=_warn
            )
        )


def _write_corpus(paths: Iterable[str], output: Path, settings: BuildSettings, reading: InputSettings) -> CorpusInfo:
    from draftmesh.services.ingest.building import BuildJob, build_snapshot
    from draftmesh.shared.store.base import CorpusKey

    sources = find_and_report_sources(paths, reading, [settings.data_path])
    if not output.parent.is_dir() or output.is_dir():
        raise DraftmeshError(f"--output must name a file in a folder that exists, not {output}.")
    if output.exists() and any(not each.is_pipe and output.samefile(each.path) for each in sources):
        raise DraftmeshError(f"--output would overwrite {output}, which is one of the inputs.")
    key = CorpusKey(model_name=settings.model_name, name="snapshot")
    job = BuildJob(
        key=key, sources=sources, model_path=settings.model, max_tokens=settings.max_corpus_tokens, snapshot=str(output)
    )
    with naming_all_unreadable(sources), _progress_bar(output.name, sources) as progress:
        return CorpusInfo.of(build_snapshot(job, progress, _warn))


def refuse_key_without_url(api_key: str | None, url: str | None) -> None:
    if api_key is not None and not url:
        raise DraftmeshError(
            "--api-key (or DRAFTMESH_API_KEY) needs --url: only a server knows whose key it is. "
            "To work on the store directly, leave the key out and name any --tenant."
        )


def private_paths(known: Iterable[str | Path]) -> list[str | Path]:
    return [*known, *filter(None, [os.environ.get("DRAFTMESH_API_KEYS_FILE")])]


def find_and_report_sources(
    paths: Iterable[str | Path], reading: InputSettings, private: Iterable[str | Path] = (), *, whole: bool = False
) -> list[Source]:
    """Tells the user what was left out of folders, before the slow part begins."""
    findings = Findings()
    sources = find_sources(paths, reading, findings, private=private_paths(private))
    for problem in findings.unreadable:
        print(f"Skipped (unreadable): {problem}", file=sys.stderr)
    for line in findings.skipped_lines(whole=whole):
        print(f"{line}.", file=sys.stderr)
    if as_text := findings.read_as_text:
        files = _counted(as_text, "JSON or CSV file")
        print(f'Reading {files} without "text" as plain text; --field picks another key or column.', file=sys.stderr)
    return sources


def _warn(sentence: str) -> None:
    print(f"Warning: {sentence}", file=sys.stderr)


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
