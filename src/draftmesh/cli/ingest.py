"""`draftmesh ingest` and `draftmesh ingest-server`. Their services are imported late, to keep other commands quick."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from draftmesh.corpus_files.building import (
    counted,
    find_and_report_sources,
    private_paths,
    publish_corpus,
    write_snapshot,
)
from draftmesh.corpus_files.watching import Watcher
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings
from draftmesh.services.ingest.sources import STDIN, InputSettings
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
        The name to publish the corpus under.
    output
        Write the snapshot to this file, for the Python API or a plug-in, and publish nothing.
    append
        Add to the corpus of that name instead of replacing it.
    watch
        Keep running, and rebuild the corpus whenever its files change.
    shared
        Let every tenant draft from the corpus, and so probe its text. By default --append keeps the sharing as it is.
    tenant
        The tenant who owns the corpus; the operator by default. Not with --url.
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
        documents = counted(corpus.documents, "document")
        print(f"{done}: {documents}, {corpus.tokens:,} tokens, {corpus.snapshot_bytes:,} bytes.", flush=True)
    if corpus.pending_workers:
        print(
            f"Workers that have not loaded it yet: {corpus.pending_workers}. Their logs have the cause.",
            file=sys.stderr,
        )


def ingest_server(*, settings: Annotated[IngestSettings | None, Parameter(name="*")] = None) -> None:
    """Run the service that builds and publishes uploaded corpora."""
    from draftmesh.services.ingest.app import create_app
    from draftmesh.shared.service import run_service

    settings = checked(settings or IngestSettings())
    run_service("ingest", settings, lambda: create_app(settings))


def _write_corpus(paths: Iterable[str], output: Path, settings: BuildSettings, reading: InputSettings) -> CorpusInfo:
    sources = find_and_report_sources(paths, reading, [settings.data_path])
    if not output.parent.is_dir() or output.is_dir():
        raise DraftmeshError(f"--output must name a file in a folder that exists, not {output}.")
    if output.exists() and any(not each.is_pipe and output.samefile(each.path) for each in sources):
        raise DraftmeshError(f"--output would overwrite {output}, which is one of the inputs.")
    return write_snapshot(sources, output, settings.model, settings.max_corpus_tokens)
