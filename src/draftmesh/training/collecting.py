"""Running passages through the engine, many at once, and keeping their rows as examples."""

import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.engine.engine import Engine
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.training.examples import Example
from draftmesh.services.worker.training.recorder import Order, Owner, Recorder
from draftmesh.shared.wire import Failure, Frame, GenerateRequest, Sampling
from draftmesh.training.passages import Passage

_ANSWER_TOKENS = 384
_SAMPLING = Sampling(temperature=0.7)
_NOBODY = Owner("", "")


@dataclass
class Counts:
    """Tokens of answers, including those of requests that are still running."""

    training: int = 0
    held_out: int = 0

    def add(self, tokens: int, *, held_out: bool) -> None:
        if held_out:
            self.held_out += tokens
        else:
            self.training += tokens


class _EnoughError(Exception):
    pass


class Collector:
    def __init__(
        self,
        load_engine: Callable[[], Engine],
        layers: tuple[int, ...],
        counts: Counts,
        keep: Callable[[list[Example]], None],
        is_enough: Callable[[], bool],
    ) -> None:
        """`is_enough` is asked after each step, which adds to `counts`. `keep` is called on a thread of its own."""
        self.too_long = 0
        """How many passages were left out, since their prompts fill the model's context."""
        self._load_engine = load_engine
        self._counts = counts
        self._keep = keep
        self._is_enough = is_enough
        self._orders: dict[Sequence, Order] = {}
        self._counted: dict[Sequence, int] = {}
        """For each running passage, the position up to which its rows are in `counts`."""
        self._recorder = Recorder(layers, self._orders.get)
        self._writer = ThreadPoolExecutor(1, "examples")
        self._writing: Future[None] | None = None

    @cached_property
    def _engine(self) -> Engine:
        """The model is loaded only if there is work for it."""
        engine = self._load_engine()
        engine.recorder = self._recorder
        return engine

    @property
    def new_tokens(self) -> int:
        return self._recorder.path_rows

    def collect(self, passages: Iterable[Passage]) -> None:
        """Ends with the passages, or when there is enough. However it ends, the rows so far are kept."""
        try:
            with suppress(_EnoughError):
                for passage in passages:
                    self._add(passage)
                    while self._is_saturated():
                        self._step()
                while self._orders:
                    self._step()
        finally:
            self._writer.shutdown()
            for sequence in self._orders:
                self._write()  # The recorder holds only so many finished examples.
                self._recorder.close(sequence)
            self._write()
            vars(self).pop("_engine", None)  # Training needs the model's memory.
        if self._writing:
            self._writing.result()

    def generate(self, requests: list[GenerateRequest]) -> list[list[int]]:
        """Runs requests that are not recorded beside the passages. Only the iterator of `collect` may call this."""
        frames: list[list[Frame]] = [[] for _ in requests]
        sequences = [self._engine.admit(request, own.append) for request, own in zip(requests, frames, strict=True)]
        for sequence in sequences:
            self._engine.add(sequence)
        while not all(own and _is_last(own[-1]) for own in frames):
            self._step()
        return [sequence.tokens[len(sequence.request.prompt_ids) :].tolist() for sequence in sequences]

    def _add(self, passage: Passage) -> None:
        prompt, room = passage.prompt_ids, self._engine.runner.capacity.max_model_len - len(passage.prompt_ids)
        if room < 2:
            self.too_long += 1
            return
        request = partial(GenerateRequest, speculation=False)  # With the cores saturated, drafts gain nothing.
        if passage.answer_ids is None:
            seed, max_tokens = passage.id >> 1, min(room, _ANSWER_TOKENS)
            own = request(prompt_ids=prompt, max_tokens=max_tokens, sampling=_SAMPLING, seed=seed)
        else:
            own = request(prompt_ids=prompt + passage.answer_ids[:room], max_tokens=0)
        sequence = self._engine.admit(own, lambda frame: None)
        self._orders[sequence] = Order(
            owner=_NOBODY, start=len(prompt), id=passage.id, held_out=passage.held_out, keeps_prompt=True
        )
        self._counted[sequence] = len(prompt)
        self._engine.add(sequence)

    def _is_saturated(self) -> bool:
        scheduler, sizes = self._engine.scheduler, self._engine.sizes
        sequences = [*scheduler.running, *scheduler.waiting]
        return len(sequences) >= sizes.sequences or sum(each.uncached for each in sequences) >= sizes.tokens

    def _step(self) -> None:
        engine = self._engine
        failures = engine.counts.failures
        with _deferring_ctrl_c():
            engine.step()
        if engine.counts.failures > failures:
            raise DraftmeshError("The model failed, for the reason above.", status=500)
        unfinished = {*engine.scheduler.running, *engine.scheduler.waiting}
        for sequence, order in list(self._orders.items()):
            self._counts.add(sequence.unrecorded - self._counted[sequence], held_out=order.held_out)
            self._counted[sequence] = sequence.unrecorded
            if sequence not in unfinished:
                del self._orders[sequence], self._counted[sequence]
        if self._writing:
            self._writing.result()  # A slow disk then slows the collection down, and loses nothing.
        self._writing = self._writer.submit(self._write)
        if self._is_enough():
            raise _EnoughError

    def _write(self) -> None:
        if examples := [example for _, example in self._recorder.take()]:
            self._keep(examples)


def _is_last(frame: Frame) -> bool:
    return isinstance(frame, Failure) or frame.finish_reason is not None


@contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """An exception in the middle of a step could leave an example half recorded."""
    received = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)
