"""Running an `Embedding` or a `Reranking`: encode its texts slice by slice, while workers compute the earlier ones."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
from aiohttp import ClientSession
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.generation.embedding import MAX_INPUTS, MAX_TOKENS, Embedding, Reranking
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.prompt.pairs import PairEncoder
from draftmesh.services.gateway.prompt.texts import Row, TextEncoder
from draftmesh.services.gateway.prompt.worker_requests import require_in_vocabulary
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.tally import Tally
from draftmesh.shared.wire import EmbedRequest, EmbedResponse

Values = NDArray[np.float32]

_INLINE_CHARS = 1024  # Encoding fewer characters than this takes less time than handing them to a thread.
_FIRST_SLICE_CHARS, _SLICE_CHARS = 16 << 10, 128 << 10
"""The first slice is small, so that the worker starts soon. Each further one doubles, up to the second size."""
_SLICES_PER_WORKER = 2
"""A worker computes one slice while the next waits in its queue."""
_CAPACITY_WAIT_S, _CAPACITY_POLL_S = 10.0, 0.1


@dataclass(frozen=True)
class Embedded:
    values: Values
    """Vectors of the shape [inputs, dimensions], or scores of the shape [documents]."""
    tally: Tally
    truncated: bool = False
    """Whether an input of an `Embedding` was cut."""


class Embedder:
    """Serves one embedding or reranking model. Building it reads the tokenizer, which blocks."""

    def __init__(self, name: str, files: ModelFiles, pool: Pool, metrics: Metrics, stats: TenantStats) -> None:
        self.texts = TextEncoder(files)
        self.spec, self.tokenizer = self.texts.spec, self.texts.tokenizer
        self._pairs = PairEncoder.of(files, self.texts) if files.task == "rerank" else None
        self._name, self._pool, self._metrics, self._stats = name, pool, metrics, stats

    async def embed(self, embedding: Embedding, client: ClientSession, arrived_s: float) -> Embedded:
        _check_count(embedding.inputs, embedding.param)
        dimensions = embedding.dimensions or self.spec.dimensions
        if not 0 < dimensions <= self.spec.width:
            message = f"`dimensions` is {dimensions}, but the model's vectors have {self.spec.width}."
            raise DraftmeshError(message, param="dimensions")
        limit, vocab_size = self._limit(embedding.max_tokens), self._pool.vocab_size()

        def encode(places: range) -> list[Row]:
            rows = self.texts.rows(embedding, places, limit)
            if not isinstance(embedding.inputs[0], str):
                require_in_vocabulary((max(row.ids) for row in rows), vocab_size, embedding.param)
            return rows

        sizes = [len(each) for each in embedding.inputs]
        result = await self._run(encode, sizes, embedding, embedding.param, client, arrived_s)
        vectors = result.values[:, :dimensions]
        if self.spec.normalize if embedding.normalize is None else embedding.normalize:
            vectors = _normalized(vectors)
        return Embedded(vectors, result.tally, result.truncated)

    async def rerank(self, reranking: Reranking, client: ClientSession, arrived_s: float) -> Embedded:
        assert self._pairs, "`read_request` checks the model's task."
        _check_count(reranking.documents, "documents")
        encode = partial(self._pairs.rows, reranking, limit=(limit := self._limit(reranking.max_tokens)))
        # A long query is cut to about as many characters as this, and must not make each document a slice of its own.
        shared_chars = min(len(reranking.query), _INLINE_CHARS + 4 * limit) + len(reranking.instruction or "")
        sizes = [shared_chars + len(document) for document in reranking.documents]
        result = await self._run(encode, sizes, reranking, "documents", client, arrived_s)
        scores = result.values[:, 0]
        if self.spec.score_activation == "sigmoid" and not reranking.raw_scores:
            scores = np.exp(-np.logaddexp(0, -scores.astype(np.float64))).astype(np.float32)
        return Embedded(scores, result.tally)

    def _limit(self, asked: int | None) -> int:
        limit = min(self.spec.max_length, self._pool.max_model_len())
        if asked is not None and asked > limit:
            message = f"`truncate_prompt_tokens` is {asked}, but the model takes at most {limit}; -1 stands for that."
            raise DraftmeshError(message, param="truncate_prompt_tokens")
        return limit if asked is None else asked

    async def _run(
        self,
        encode: Callable[[range], list[Row]],
        sizes: Sequence[int],
        request: Embedding | Reranking,
        param: str,
        client: ClientSession,
        arrived_s: float,
    ) -> Embedded:
        """Encoding never waits for a worker, so that a bad input is refused soon, wherever it stands."""
        tally, truncated = Tally(requests=1), False
        slots = asyncio.Semaphore(_SLICES_PER_WORKER * len(self._pool.require_ready()))
        calls: list[asyncio.Task[EmbedResponse]] = []

        async def call(body: bytes, *, may_wait: bool) -> EmbedResponse:
            async with slots:
                return await self._call(client, body, request.priority, may_wait=may_wait)

        try:
            async with asyncio.TaskGroup() as group:
                for places in _slices(sizes):
                    is_short = len(sizes) + sum(sizes[places.start : places.stop]) < _INLINE_CHARS
                    rows = encode(places) if is_short else await asyncio.to_thread(encode, places)
                    tally.prompt_tokens += sum(len(row.ids) for row in rows)
                    truncated |= any(row.is_cut for row in rows)
                    if tally.prompt_tokens > MAX_TOKENS:
                        message = f"The request has more than {MAX_TOKENS} tokens in all; split `{param}`."
                        raise DraftmeshError(message, param=param)
                    calls.append(group.create_task(call(_request_body(rows, request), may_wait=bool(calls))))
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
        answers = [task.result() for task in calls]
        values = np.frombuffer(b"".join(answer.values for answer in answers), "<f4")
        if values.size != len(sizes) * self.spec.width:
            message = f"The worker of {self._name!r} makes other vectors; give it and the gateway the same --model."
            raise DraftmeshError(message, status=502)
        if not np.isfinite(values).all():
            raise DraftmeshError(f"The model {self._name!r} computed a value that is not finite.", status=500)
        tally.request_seconds = time.monotonic() - arrived_s
        self._stats.add(request.tenant, self._name, tally)
        self._metrics.count_embedding(tally.prompt_tokens, answers[0].queued_s, tally.request_seconds)
        return Embedded(values.reshape(len(sizes), self.spec.width), tally, truncated)

    async def _call(self, client: ClientSession, body: bytes, priority: int, *, may_wait: bool) -> EmbedResponse:
        """Only a request's first slice is turned away by full workers, since refusing a later one wastes work."""
        deadline_s = time.monotonic() + _CAPACITY_WAIT_S
        while True:
            try:
                answer = await self._pool.call(client, "/embed", body, priority)
                return msgspec.msgpack.decode(answer, type=EmbedResponse)
            except DraftmeshError as refusal:
                if not (may_wait and refusal.status == 429 and time.monotonic() < deadline_s):
                    raise
            await asyncio.sleep(_CAPACITY_POLL_S)


def _check_count(inputs: Sized, param: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise DraftmeshError(f"`{param}` has {len(inputs)} entries, and must have 1 to {MAX_INPUTS}.", param=param)


def _slices(sizes: Sequence[int]) -> Iterator[range]:
    start, chars, room = 0, 0, _FIRST_SLICE_CHARS
    for end, size in enumerate(sizes, start=1):
        if (chars := chars + size) >= room or end == len(sizes):
            yield range(start, end)
            start, chars, room = end, 0, min(2 * room, _SLICE_CHARS)


def _request_body(rows: list[Row], asked: Embedding | Reranking) -> bytes:
    segments = [row.second_segment for row in rows if row.second_segment is not None]
    request = EmbedRequest(
        inputs=[row.ids for row in rows], second_segments=segments, tenant=asked.tenant, priority=asked.priority
    )
    return msgspec.msgpack.encode(request)


def _normalized(vectors: Values) -> Values:
    """Each row is summed by itself, so that a vector's bits do not depend on its batch."""
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    normalized: Values = vectors / np.maximum(lengths, 1e-12).astype(np.float32)
    return normalized
