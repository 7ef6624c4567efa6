"""One run of `draftmesh train`: collect examples, train a head, judge it and publish it."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import msgspec
from threadpoolctl import threadpool_limits

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.engine.engine import Engine, load_engine
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.select import open_servable_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.training.candidate import Comparison, Workspace, count_tokens, layers_of, train_candidate
from draftmesh.services.worker.training.evaluation import tokens_per_step
from draftmesh.services.worker.training.example_store import ExampleStore, folder_name
from draftmesh.services.worker.training.examples import Example, read_examples, split
from draftmesh.services.worker.training.trainer import LEAST_ROWS, Progress, training_seconds
from draftmesh.shared.model_files.identity import weights_id
from draftmesh.shared.model_files.template_file import read_chat_template
from draftmesh.shared.store.files import lock_folder, os_errors, replace_file
from draftmesh.training.collecting import Collector, Counts
from draftmesh.training.destinations import open_destination
from draftmesh.training.own_prompts import own_prompts
from draftmesh.training.passages import Passage, PassageEncoder, distinct
from draftmesh.training.progress import duration, showing
from draftmesh.training.reading import Reader
from draftmesh.training.schedule import Schedule
from draftmesh.training.settings import TrainSettings

NODES = 5
_CPU_REQUESTS = 32  # From about 24 rows on, a pass on a CPU takes time in proportion to its rows.
_HISTORY_NODES = 1024
_TIMED_TOKENS = 100_000
_USABLE_SHARE_OF_DISK = 0.85  # The rest is for prompts, likeliest tokens, and the requests that are still running.


@dataclass(frozen=True, kw_only=True)
class Result:
    comparison: Comparison
    held_out_answers: int
    tokens_per_step: float
    tokens_per_step_without: float
    published: str | None
    """A sentence that says where the head went, or None if it was no better than the one there."""
    kept_in: Path | None
    """The folder of the examples, if they are still there."""


class _Chosen(msgspec.Struct, frozen=True):
    """Kept from the end of the collection to the end of the run, so that a stopped training has the same examples."""

    ids: list[int]
    """The passages that the run took from its input, in order."""
    tokens: int | None
    """The run's --tokens."""


class Run:
    """Opening a run checks all that can be checked quickly."""

    def __init__(self, model: str, paths: Sequence[str], settings: TrainSettings, started_s: float) -> None:
        self._settings, self._started_s = settings, started_s
        self._destination = open_destination(settings, model)
        self._reader = Reader(paths, replace(settings, tenant=self._destination.tenant), model) if paths else None
        self._engine_settings = EngineSettings(
            device=settings.device, implementation="fast", quantize=settings.quantize, threads=settings.threads
        )
        template = read_chat_template(settings.chat_template) if settings.chat_template else None
        files = self._files = open_servable_model(model, self._engine_settings)
        if files.task != "generate":
            raise DraftmeshError(f"{model} generates no text, so there is nothing for a head to draft.")
        files.given_chat_template = template
        self._layers = layers_of(files)
        weights = weights_id(files, settings.quantize, settings.data_path)
        self._folder = self._destination.folder / folder_name("run", weights, self._layers, own_prompts=not paths)
        self._chosen_path = self._folder / "chosen.json"
        self._encoder = PassageEncoder(files)

    def finish(self) -> Result:
        try:
            with os_errors(f"use {self._folder}"), self._lock():
                return self._finish()
        except DraftmeshError:
            self._destination.require_not_deleted()  # Files that have vanished are then only a symptom.
            raise

    def _lock(self) -> BinaryIO:
        try:
            return lock_folder(self._folder, timeout_s=0)
        except TimeoutError:
            raise DraftmeshError("Another `draftmesh train` is making this head; wait for it to end.") from None

    def _finish(self) -> Result:
        schedule, workspace = self._schedule(), Workspace(self._folder)
        training, held_out = split(self._examples(schedule))
        self._destination.copy_incumbent(workspace.incumbent)
        with showing("Training") as show:

            def report(progress: Progress) -> None:
                show(progress.done, f"loss {progress.loss:.2f}, {duration(progress.seconds_left)} left")

            seconds = max(schedule.training_s, 0)
            head, comparison = train_candidate(
                self._files, self._engine_settings, training, held_out, workspace, seconds, report
            )
        if (recorded := self._destination.uncopied_hit_rate) is not None:
            comparison = msgspec.structs.replace(comparison, incumbent_hit_rate=recorded)
        with_head, without = (tokens_per_step(each, held_out, training, NODES) for each in (head, None))
        published = self._destination.publish(workspace.candidate) if comparison.is_better else None
        workspace.clear()
        self._chosen_path.unlink(missing_ok=True)
        if discards := bool(published) and not self._destination.keeps_examples:
            self._destination.discard_examples()
        return Result(
            comparison=comparison,
            held_out_answers=len({example.id for example in held_out}),
            tokens_per_step=with_head,
            tokens_per_step_without=without,
            published=published,
            kept_in=None if discards else self._destination.folder,
        )

    def _schedule(self) -> Schedule:
        settings, token_bytes = self._settings, 2 * len(self._layers) * read_config(self._files.config).hidden_size + 80
        with threadpool_limits(self._engine_settings.thread_count):
            training_s = training_seconds(self._files, _TIMED_TOKENS)
        return Schedule(
            started_s=self._started_s,
            seconds=60 * settings.minutes,
            training_s_per_token=training_s / _TIMED_TOKENS,
            least_tokens=LEAST_ROWS,
            wanted_tokens=settings.tokens,
            most_tokens=max(1, int(_USABLE_SHARE_OF_DISK * settings.examples_gb * 2**30 / token_bytes)),
        )

    def _examples(self, schedule: Schedule) -> list[Example]:
        """Returns the examples of this run's input. The folder may also hold those of other inputs."""
        stored = read_examples(self._folder)
        passages = self._reader.passages(self._encoder) if self._reader else None
        chosen = self._read_chosen()
        if passages and chosen:
            start = list(islice(passages, len(chosen)))
            passages, chosen = chain(start, passages), chosen if [each.id for each in start] == chosen else []
        if chosen:
            _say("Going on with the training that was stopped.")
        else:
            try:
                chosen = self._collect(stored, passages, schedule)
            finally:
                for why, count in (+self._reader.left_out).items() if self._reader else ():
                    _say(f"{why}: {count:,}.")
            stored = read_examples(self._folder)
        wanted = set(chosen)
        examples = [example for example in stored if example.id in wanted]
        self._require_enough(examples, schedule)
        replace_file(self._chosen_path, msgspec.json.encode(_Chosen(chosen, self._settings.tokens)), durable=False)
        return examples

    def _collect(self, stored: list[Example], passages: Iterator[Passage] | None, schedule: Schedule) -> list[int]:
        """Runs the passages that have no examples yet. Returns the ids of all that were taken, earlier or now."""
        settings, counts, since_s = self._settings, Counts(), time.monotonic()
        done: dict[int, list[Example]] = {}
        for example in stored:
            done.setdefault(example.id, []).append(example)
        chosen: list[int] = []

        def is_enough() -> bool:
            share = schedule.collected_share(counts, since_s)
            show(share, f"{counts.training:,} tokens, and {counts.held_out:,} held out")
            return share >= 1

        def unanswered(passages: Iterator[Passage]) -> Iterator[Passage]:
            for passage in passages:
                # Examples that exist cost no time to collect, so only --tokens leaves any of them out.
                if (settings.tokens or passage.id not in done) and is_enough():
                    return
                chosen.append(passage.id)
                for example in done.get(passage.id, ()):
                    counts.add(example.path_rows, held_out=example.held_out)
                if passage.id not in done:
                    yield passage

        store = ExampleStore("run", int(settings.examples_gb * 2**30))
        keep = partial(store.add, self._folder, settings.tenant)
        collector = Collector(self._load_engine, self._layers, counts, keep, is_enough)
        if not passages:
            earlier = (Passage(prompt_ids=[], answer_ids=None, id=each, held_out=False) for each in done)
            passages = distinct(chain(earlier, own_prompts(self._encoder, collector.generate, seed=len(done))))
        with showing("Collecting") as show:
            collector.collect(unanswered(passages))
        new = collector.new_tokens
        earlier_tokens = counts.training + counts.held_out - new
        also = f", and had {earlier_tokens:,} from earlier runs" * (earlier_tokens > 0)
        _say(f"Collected {new:,} tokens in {duration(time.monotonic() - since_s)}{also}.")
        if collector.too_long:
            _say(f"Prompts left out, since they fill the model's context: {collector.too_long:,}.")
        return chosen

    def _load_engine(self) -> Engine:
        # Without drafts and waiting clients, there is no use in measuring what a step costs, or in an MTP head.
        settings = replace(self._engine_settings, fixed_draft=True, mtp=False, history_nodes=_HISTORY_NODES)
        if settings.device == "cpu":
            settings = replace(settings, max_running=_CPU_REQUESTS)
        engine = load_engine(self._files, settings)
        if not engine.runner.head_layers:
            raise DraftmeshError(f"The kernels for {settings.device} cannot run this model; give --device cpu.")
        return engine

    def _read_chosen(self) -> list[int]:
        with suppress(OSError, ValueError):
            chosen = msgspec.json.decode(self._chosen_path.read_bytes(), type=_Chosen)
            return chosen.ids if chosen.tokens == self._settings.tokens else []
        return []

    def _require_enough(self, examples: list[Example], schedule: Schedule) -> None:
        training, held_out = map(count_tokens, split(examples))
        if training >= LEAST_ROWS and held_out:
            return
        remedy = "Give more text, or leave the files out so that the model writes its own prompts."
        if schedule.is_late or not self._reader:
            remedy = "The same command goes on from here, and more --minutes or --examples-gb let it go further."
        raise DraftmeshError(
            f"There are {training:,} tokens to train on and {held_out:,} to judge by, "
            f"but a head needs {LEAST_ROWS:,} and at least one. {remedy}"
        )


def _say(sentence: str) -> None:
    print(sentence, file=sys.stderr)
