"""`draftmesh replay`: what speculation would gain on a log of requests, worked out with a tokenizer alone."""

import sys
from array import array
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import msgspec
import structlog
from cyclopts import Parameter
from rich.console import Console
from rich.table import Column, Table
from tokenizers import Tokenizer

from draftmesh.corpus_files.building import find_and_report_sources, write_snapshot
from draftmesh.corpus_files.names import named_paths
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.logs import Content
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.services.ingest.sources import InputSettings, Source
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.settings import DraftSettings, Positive, checked
from draftmesh.simulator.forecast import Forecast, forecast
from draftmesh.simulator.replay import Request
from draftmesh.simulator.request_log import Served, read_exchanges
from draftmesh.simulator.under_load import Load, assumed_cost, replay_under_load, typical_cost

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(InputSettings, DraftSettings):
    model: str
    """A Hugging Face id, a GGUF file or a model's folder. Only its tokenizer is used, unless --speed is given."""
    served_model_name: str | None = None
    """The model whose rows to take from a request log of several; --model by default."""
    draft_tokens: Annotated[int, msgspec.Meta(ge=0, le=255)] = 16
    """Nodes in each draft, root not counted. Drafts of 4, 8, 16, 32 and 64 nodes are replayed as well."""
    fixed_draft: bool = False
    """Freeze the drafter's learning."""
    encoding: str = "utf-8"
    """The encoding of the log and the corpus, such as cp1252 or utf-16."""
    max_corpus_tokens: Positive = BuildSettings.max_corpus_tokens
    """Refuse a corpus with more tokens."""
    limit: Positive | None = None
    """Replay at most this many requests."""
    prompt_field: str | None = None
    """The key or dotted path of a row's prompt or messages, if the log's shape is not a known one."""
    output_field: str | None = None
    """The key or dotted path of a row's answer. Without --corpus, --field sets it too."""
    concurrency: Positive | None = None
    """Also replay as a worker runs this many requests at once; by default as many as a --request-log shows."""
    free_rows: Positive = 4
    """How many rows cost about as much as one, under load and without --speed: 4 on a CPU, 150 on a GPU."""
    speed: bool = False
    """Load the model, measure what its steps cost on this machine, and predict the speed-up."""
    device: str | None = None
    """The device that --speed measures, such as cpu or cuda:1."""
    quantize: Literal["q8_0", "q4_0"] | None = None
    """The type that --speed rounds safetensors weights to."""
    threads: Positive | None = None
    """The number of threads that --speed runs the model on."""


def replay(
    requests: Annotated[list[Path], Parameter(allow_leading_hyphen=True)],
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
        Logs: rows with "prompt" and "output", chats, LiteLLM's, or a batch's input and output.
    corpus
        A file, folder or glob to draft from. Repeat it for several.
    plot
        Also draw the results in this .png, .svg or .pdf file.
    json
        Print the results as JSON.
    """
    settings = checked(settings)
    if unknown := next((path for path in map(str, requests) if path.startswith("--")), None):
        raise DraftmeshError(f"Unknown option {unknown}; see --help.")
    if not corpus:
        settings = replace(settings, output_field=settings.output_field or settings.field)
    if plot:
        _check_plot(plot)
    sources = [find_and_report_sources(paths, settings) for paths in named_paths(tuple(corpus or ())).values()]
    model = _open_model(settings)
    with Console(stderr=True).status("Reading the log", refresh_per_second=1):
        log, served = _read_log(requests, model.tokenizer(control_tokens=False), settings)
    corpora = [_build(files, model.path, settings) for files in sources]
    with Console(stderr=True).status("Replaying", refresh_per_second=1) as status:
        result = forecast(log, corpora, settings, status.update)
    if settings.concurrency or settings.speed or any(served):  # A spinner's thread would disturb the timing here.
        if not settings.concurrency and (untimed := served.count(None)):
            print(f"Requests without times, taken to have run one at a time: {untimed:,}.", file=sys.stderr)
        load = _under_load(log, served, corpora, model, settings)
        result = replace(result, load=load, tokens_per_step=load.tokens_per_step)
    if json:
        print(msgspec.json.encode(result).decode())
    else:
        _print_table(result)
    if plot:
        from draftmesh.simulator.plot import save_plot

        save_plot(result, _summary(result), plot)


def _engine_settings(settings: ReplaySettings) -> EngineSettings:
    return EngineSettings(device=settings.device, quantize=settings.quantize, threads=settings.threads, mtp=False)


def _open_model(settings: ReplaySettings) -> ModelFiles:
    if not settings.speed:
        return open_model(settings.model)
    from draftmesh.services.worker.runners.select import open_servable_model

    return open_servable_model(settings.model, _engine_settings(settings))


def _under_load(
    log: list[Request], served: list[Served | None], corpora: list[Corpus], files: ModelFiles, settings: ReplaySettings
) -> Load:
    engine = _engine_settings(settings)
    cost, max_rows = assumed_cost(settings.free_rows), max(engine.batch().tokens, 8 * settings.free_rows)
    if settings.speed:
        from draftmesh.services.worker.runners.select import load_model

        structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))  # stdout is for the result.
        model = load_model(files, engine)
        cost, max_rows = typical_cost(model), model.default_batch.tokens
    concurrency = settings.concurrency or (served if any(served) else 1)
    return replay_under_load(log, corpora, settings, concurrency, cost, max_rows=max_rows, is_measured=settings.speed)


def _check_plot(path: Path) -> None:
    """Checks the path and matplotlib before the slow replay."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise DraftmeshError(f"--plot takes a file that ends in .png, .svg or .pdf, not {path}.")
    if not path.parent.is_dir():
        raise DraftmeshError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not find_spec("matplotlib"):
        raise DraftmeshError("--plot needs matplotlib; run `pip install 'draftmesh[plot]'`.")


def _read_log(
    paths: list[Path], tokenizer: Tokenizer, settings: ReplaySettings
) -> tuple[list[Request], list[Served | None]]:
    def ids(content: Content) -> "array[int]":
        if isinstance(content, str):
            return array("i", tokenizer.encode(content, add_special_tokens=False).ids)
        return array("i", content)

    exchanges = read_exchanges(
        paths,
        max(tokenizer.get_vocab().values()) + 1,
        settings.encoding,
        prompt_field=settings.prompt_field,
        output_field=settings.output_field,
        model=settings.model,
        served_model_name=settings.served_model_name,
    )
    rows = [(Request(ids(each.prompt), ids(each.output)), each.served) for each in islice(exchanges, settings.limit)]
    log = [request for request, _ in rows]
    if not any(request.output_ids for request in log):
        raise DraftmeshError(f"{paths[0]} holds no request with an output.")
    return log, [served for _, served in rows]


def _build(sources: list[Source], model_path: Path, settings: ReplaySettings) -> Corpus:
    """Builds the corpus in a temporary file. The corpus is memory-mapped, so it outlives that file."""
    with TemporaryDirectory() as scratch:
        write_snapshot(sources, snapshot := Path(scratch, "corpus"), str(model_path), settings.max_corpus_tokens)
        return Corpus.open(snapshot)


def _summary(result: Forecast) -> str:
    chosen = [run for run in result.runs if run.draft_tokens == result.draft_tokens][-1]
    summary = f"{chosen.tokens_per_step:.2f} tokens per step with {result.draft_tokens} draft tokens"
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
    if load := result.load:
        print(f"{result.policy}, if drafts cost nothing: {_summary(result)}.")
        _print_load(load)
    else:
        print(f"{result.policy}: {_summary(result)}.")
        print(
            "That is a ceiling. The log does not say which requests ran together, so it assumes one at a time, and "
            "drafts that cost nothing. --concurrency predicts the gain under load, and --speed the gain in time.",
            file=sys.stderr,
        )


def _print_load(load: Load) -> None:
    served = load.served_tokens_per_step
    flight = f"As the log ran, with about {load.concurrency}" if served else f"With {load.concurrency}"
    costs = " on this machine" if load.decode_speedup else ", by --free-rows"
    print(f"{flight} in flight{costs}: {load.tokens_per_step:.2f} tokens per step.")
    if served:
        print(f"The log was served at {served:.2f} tokens per step.")
    if load.decode_speedup:
        print(f"Predicted decode speed-up: {load.decode_speedup:.2f}x")
