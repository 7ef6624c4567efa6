"""`draftmesh replay`: what speculation would gain on a log of requests, worked out with a tokenizer alone."""

from array import array
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec
from cyclopts import Parameter
from rich.console import Console
from rich.table import Column, Table
from tokenizers import Tokenizer

from draftmesh.cli.forecast import Forecast, forecast
from draftmesh.cli.request_log import Content, read_exchanges
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.replay import Request
from draftmesh.services.ingest.building import BuildJob, build_snapshot
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.services.ingest.sources import InputSettings, Source
from draftmesh.shared.model_files import open_model
from draftmesh.shared.settings import DraftSettings, Positive, checked
from draftmesh.shared.store.base import CorpusKey

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(InputSettings, DraftSettings):
    model: str
    """A Hugging Face id, a GGUF file or a model's folder. Only its tokenizer is used."""
    draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=255)] = 16
    """Nodes in each draft, root not counted. 4, 8, 16, 32 and 64 are replayed as well."""
    fixed_draft: bool = False
    """Freeze the drafter's learning."""
    encoding: str = "utf-8"
    """The encoding of the log and the corpus, such as cp1252 or utf-16."""
    max_corpus_tokens: Positive = BuildSettings.max_corpus_tokens
    """Refuse a corpus with more tokens."""
    limit: Positive | None = None
    """Replay at most this many requests."""


def replay(
    requests: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    *,
    corpus: list[Path] | None = None,
    plot: Path | None = None,
    json: bool = False,
    settings: Annotated[ReplaySettings, Parameter(name="*")],
) -> None:
    """Predict the gain of speculation from a log of requests, without running the model.

    Parameters
    ----------
    requests
        Rows with "prompt" and "output", as text or token ids, or chats with "messages".
    corpus
        A file, folder or glob to draft from. Repeat it for several.
    plot
        Also draw the results in this .png, .svg or .pdf file.
    json
        Print the results as JSON.
    """
    settings = checked(settings)
    if plot:
        _check_plot(plot)
    sources = [find_sources([path], settings) for path in corpus or ()]
    model = open_model(settings.model)
    with Console(stderr=True).status("Reading the log", refresh_per_second=1) as status:
        log = _read_log(requests, model.tokenizer(control_tokens=False), settings)
        status.update("Indexing the corpus")
        result = forecast(log, [_build(files, model.path, settings) for files in sources], settings, status.update)
    if json:
        print(msgspec.json.encode(result).decode())
    else:
        _print_table(result)
    if plot:
        from draftmesh.cli.plot import save_plot

        save_plot(result, _summary(result), plot)


def _check_plot(path: Path) -> None:
    """Checks the path and matplotlib before the slow replay."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise DraftmeshError(f"--plot takes a file that ends in .png, .svg or .pdf, not {path}.")
    if not path.parent.is_dir():
        raise DraftmeshError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not find_spec("matplotlib"):
        raise DraftmeshError("--plot needs matplotlib; run `pip install 'draftmesh[plot]'`.")


def _read_log(path: Path, tokenizer: Tokenizer, settings: ReplaySettings) -> list[Request]:
    def ids(content: Content) -> "array[int]":
        if isinstance(content, str):
            return array("i", tokenizer.encode(content, add_special_tokens=False).ids)
        return array("i", content)

    exchanges = read_exchanges(path, max(tokenizer.get_vocab().values()) + 1, settings.encoding)
    log = [Request(ids(prompt), ids(output)) for prompt, output in islice(exchanges, settings.limit)]
    if not any(request.output_ids for request in log):
        raise DraftmeshError(f"{path} holds no request with an output.")
    return log


def _build(sources: list[Source], model_path: Path, settings: ReplaySettings) -> Corpus:
    """The snapshot that `ingest` would publish. Its mapping outlives its file."""
    with TemporaryDirectory() as scratch:
        job = BuildJob(
            key=CorpusKey(model_name=settings.model, name="replay"),
            sources=sources,
            model_path=str(model_path),
            max_tokens=settings.max_corpus_tokens,
            snapshot=str(Path(scratch, "snapshot")),
        )
        build_snapshot(job)
        return Corpus.open(job.snapshot)


def _summary(result: Forecast) -> str:
    summary = f"{result.tokens_per_step:.2f} tokens per step with {result.draft_tokens} draft tokens"
    if not result.corpus_tokens:
        return summary
    alone = next(run for run in result.series(corpus=False) if run.draft_tokens == result.draft_tokens)
    return f"{summary}, against {alone.tokens_per_step:.2f} without the corpus"


def _print_table(result: Forecast) -> None:
    corpus = f"{result.corpus_tokens:,}" if result.corpus_tokens else "none"
    print(f"Requests: {result.requests:,}. Output tokens: {result.output_tokens:,}. Corpus tokens: {corpus}.\n")
    sources = [name for name in result.runs[0].by_source if result.corpus_tokens or name != "corpus"]
    for with_corpus in (False, True):
        if runs := result.series(corpus=with_corpus):
            headers = ["Budget", "Tokens/step", *sources, "Draft us"]
            table = Table(*(Column(header, justify="right") for header in headers), box=None)
            for run in runs:
                table.add_row(
                    str(run.draft_tokens),
                    f"{run.tokens_per_step:.2f}",
                    *(f"{run.by_source[name]:.2f}" for name in sources),
                    f"{run.draft_us:.0f}",
                    style="bold" if run.draft_tokens == result.draft_tokens else None,
                )
            if result.corpus_tokens:
                print("With the corpus" if with_corpus else "Without the corpus")
            Console().print(table)
            print()
    print(f"{result.policy}: {_summary(result)}.")
