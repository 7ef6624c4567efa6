"""Taking examples from the engine's steps."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.cython_ext.sampling.logits import likeliest_tokens, log_normaliser
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.output import SequenceOutput, StepOutput
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.training.examples import TOP_TOKENS, Example, normalized

MAX_EXAMPLE_ROWS = 2048
"""A request that has this many rows goes on in a new example."""
_MAX_REJECTED = 8  # In one step. The later nodes of a large tree are too unlikely to teach a head much.
_MAX_BYTES = 256 << 20
_LEAST_LOGPROB = -9999.0
_QUOTING_SOURCES = {SOURCES.index("prompt"), SOURCES.index("prediction")}


class Owner(NamedTuple):
    tenant: str
    generation: str
    """The tenant's generation in the store when the request arrived. Deleting a head starts a new one."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """What to record of one request."""

    owner: Owner
    start: int
    """The position of the first token whose row is wanted."""
    id: int
    held_out: bool
    keeps_prompt: bool
    """If not, the examples have neither `prompt_ids` nor the rejected nodes that were drafted from the prompt."""


@dataclass(slots=True)
class _Rows:
    """An example in the making. Its rows are in the order in which they were verified.

    A forward pass evicts numpy's code from the caches, which makes each call cost as much as copying a row. So the
    engine's thread only appends to these lists, and `example` does the rest.
    """

    order: Order
    prompt_ids: NDArray[np.int32]
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    accepted: list[bool] = field(default_factory=list)
    states: list[list[Floats]] = field(default_factory=list)  # [step][layer][row, hidden size]
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    last_accepted: int = -1
    size_bytes: int = 0

    def add(self, token: int, parent: int, *, accepted: bool) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.accepted.append(accepted)
        if accepted:
            self.last_accepted = len(self.tokens) - 1
        return len(self.tokens) - 1

    def add_likeliest(self, output: SequenceOutput, rows: list[int]) -> None:
        logits, device_ids = output.top_tokens()
        if device_ids is not None:
            # A device that samples reports only these logits, so the probabilities are normalized among them.
            top, top_ids = logits[rows, :TOP_TOKENS], device_ids[rows, :TOP_TOKENS]
            self.top_ids += np.where(np.isfinite(top), top_ids, top_ids[:, :1]).tolist()
            self.top_logprobs += (top - np.logaddexp.reduce(top, axis=1, keepdims=True)).tolist()
            return
        for row in rows:
            ids = likeliest_tokens(own := logits[row], TOP_TOKENS)
            normaliser = log_normaliser(own, own.item(ids[0]))
            self.top_ids.append(ids)
            self.top_logprobs.append([own.item(token) - normaliser for token in ids])

    def example(self) -> Example:
        accepted = np.array(self.accepted)
        order = np.argsort(~accepted, kind="stable")
        new_index = np.append(np.argsort(order), -1).astype(np.int32)  # The last entry maps a parent of -1 to itself.
        states = np.stack([normalized(np.concatenate(layer)) for layer in zip(*self.states, strict=True)], axis=1)
        return Example(
            tokens=np.array(self.tokens, np.int32)[order],
            parents=new_index[self.parents][order],
            accepted=accepted[order],
            states=states[order],
            top_ids=np.array(self.top_ids, np.int32)[order],
            top_logprobs=np.maximum(np.array(self.top_logprobs, np.float32), _LEAST_LOGPROB)[order],
            prompt_ids=self.prompt_ids,
            id=self.order.id,
            held_out=self.order.held_out,
        )


class Recorder:
    """Copies the rows of some requests from each step's output. Only `take` may be called off the engine's thread.

    Running requests hold about `max_bytes` at most, and so do finished ones. The engine never waits: if nobody takes
    the finished examples, further ones are dropped.
    """

    def __init__(
        self, layers: tuple[int, ...], order_for: Callable[[Sequence], Order | None], max_bytes: int = _MAX_BYTES
    ) -> None:
        self.path_rows = 0
        """How many accepted rows have been recorded."""
        self.seconds = 0.0
        """How much of the engine's time the recording has taken."""
        self._layers = layers
        self._order_for = order_for
        self._max_bytes = max_bytes
        self._running: dict[Sequence, _Rows] = {}
        self._finished: deque[_Rows] = deque()
        self._running_bytes = 0
        self._finished_bytes = self._taken_bytes = 0  # Two totals, so that each has only one thread that writes it.

    def open(self, sequence: Sequence) -> None:
        if order := self._order_for(sequence):
            sequence.unrecorded = order.start
            self._start_example(sequence, order)

    def note(
        self, sequence: Sequence, batch: Batch, output: StepOutput, index: int, sources: list[int], path: list[int]
    ) -> None:
        """Records sequence number `index` of a verified batch. Its nodes came from `sources`; `path` was accepted."""
        if sequence not in self._running:
            return
        started = time.perf_counter()
        rows, outputs = self._running[sequence], batch.output_rows[batch.output_spans[index]]
        nodes_start = len(outputs) - len(sources)
        chosen = [place for place in range(nodes_start) if batch.positions[outputs[place]] >= sequence.unrecorded]
        for place in chosen:
            rows.add(batch.tokens[outputs[place]], rows.last_accepted, accepted=True)
        self.path_rows += len(chosen) + len(path)
        sequence.unrecorded += len(chosen) + len(path)

        # This maps a row of the batch to its row in the example.
        recorded = {outputs[nodes_start - 1]: rows.last_accepted} if sources else {}
        rejected = 0
        for node, source in enumerate(sources):
            row, accepted = outputs[nodes_start + node], node in path
            is_private = not rows.order.keeps_prompt and (source in _QUOTING_SOURCES or source & PREDICTED)
            if accepted or (rejected < _MAX_REJECTED and batch.parents[row] in recorded and not is_private):
                recorded[row] = rows.add(batch.tokens[row], recorded[batch.parents[row]], accepted=accepted)
                rejected += not accepted
                chosen.append(nodes_start + node)

        if chosen:
            wanted = [outputs[place] for place in chosen]
            rows.states.append([output.hidden(wanted, layer) for layer in self._layers])
            rows.add_likeliest(output.sequences[index], chosen)
            size_bytes = rows.states[-1][0].nbytes * len(self._layers)
            rows.size_bytes += size_bytes
            self._running_bytes += size_bytes
            if len(rows.tokens) >= MAX_EXAMPLE_ROWS or self._running_bytes > self._max_bytes:
                self.close(sequence)
                self._start_example(sequence, rows.order)
        self.seconds += time.perf_counter() - started

    def close(self, sequence: Sequence) -> None:
        if rows := self._running.pop(sequence, None):
            self._running_bytes -= rows.size_bytes
            if rows.last_accepted >= 0 and self._finished_bytes - self._taken_bytes <= self._max_bytes:
                self._finished_bytes += rows.size_bytes
                self._finished.append(rows)

    def take(self) -> Iterator[tuple[Owner, Example]]:
        """Yields the examples that are finished now, and forgets them. Only one thread may call this at a time."""
        for _ in range(len(self._finished)):
            rows = self._finished.popleft()
            self._taken_bytes += rows.size_bytes
            example = rows.example()
            if np.isfinite(example.states).all() and np.isfinite(example.top_logprobs).all():
                yield rows.order.owner, example

    def _start_example(self, sequence: Sequence, order: Order) -> None:
        prompt = sequence.tokens[: sequence.unrecorded if order.keeps_prompt else 0]
        self._running[sequence] = _Rows(order, np.array(prompt, np.int32))
