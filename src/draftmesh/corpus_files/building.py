"""Building a corpus from local files, with warnings and progress on standard error.

The builder and the store are imported late, so that commands which never build start quickly.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.services.ingest.sources import InputSettings, Source, saved
from draftmesh.services.ingest.unreadable import naming_all_unreadable
from draftmesh.shared.corpus_api import CorpusInfo, Sharing

_DEFAULT_INPUT = InputSettings()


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
        if append:  # An append is retried if another one finishes first, and a pipe cannot be read twice.
            scratch = stack.enter_context(scratch_folder(settings.data_path))
            sources = [saved(each, scratch / str(n)) if each.is_pipe else each for n, each in enumerate(sources)]
        return CorpusInfo.of(
            publish_directly(
                sources, key, settings, progress, append=append, shared=shared, from_up=from_up, warn=_warn
            )
        )


def write_snapshot(sources: list[Source], output: Path, model: str, max_tokens: int) -> CorpusInfo:
    """Writes to `output` the snapshot that `publish_corpus` would put in the store."""
    from draftmesh.services.ingest.building import BuildJob, build_snapshot
    from draftmesh.shared.store.base import CorpusKey

    key = CorpusKey(model_name=model, name="snapshot")
    job = BuildJob(key=key, sources=sources, model_path=model, max_tokens=max_tokens, snapshot=str(output))
    with naming_all_unreadable(sources), _progress_bar(output.name, sources) as progress:
        return CorpusInfo.of(build_snapshot(job, progress, _warn))


def refuse_key_without_url(api_key: str | None, url: str | None) -> None:
    if api_key is not None and not url:
        raise DraftmeshError(
            "--api-key (or DRAFTMESH_API_KEY) needs --url: only a server knows whose key it is. "
            "To work on the store directly, leave the key out and name any --tenant."
        )


def private_paths(known: Iterable[str | Path]) -> list[str | Path]:
    """Adds the file of API keys to the paths that must never be read into a corpus."""
    return [*known, *filter(None, [os.environ.get("DRAFTMESH_API_KEYS_FILE")])]


def find_and_report_sources(
    paths: Iterable[str | Path], reading: InputSettings, private: Iterable[str | Path] = (), *, whole: bool = False
) -> list[Source]:
    """Finds the files to read, and tells the user which were left out, before the slow build begins."""
    findings = Findings()
    sources = find_sources(paths, reading, findings, private=private_paths(private))
    for problem in findings.unreadable:
        print(f"Skipped (unreadable): {problem}", file=sys.stderr)
    for line in findings.skipped_lines(whole=whole):
        print(f"{line}.", file=sys.stderr)
    if as_text := findings.read_as_text:
        files = counted(as_text, "JSON or CSV file")
        print(f'Reading {files} without "text" as plain text; --field picks another key or column.', file=sys.stderr)
    return sources


def _warn(sentence: str) -> None:
    print(f"Warning: {sentence}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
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
