"""Packing whole texts into the passes of an encoder."""

from array import array

import numpy as np
from numpy.typing import ArrayLike

from draftmesh.services.worker.embedding.encoder import Encoder, EncoderLimits
from draftmesh.services.worker.embedding.encoder_weights import open_encoder_weights
from draftmesh.services.worker.embedding.job import Ids, Job
from draftmesh.services.worker.embedding.projections import Projections, read_projections
from draftmesh.services.worker.embedding.runner import EmbeddingRunner, Piece
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, Floats
from draftmesh.services.worker.runners.cpu.embedding_support import encoder_batch, longest_input
from draftmesh.services.worker.runners.cpu.fingerprint import kernels_fingerprint
from draftmesh.services.worker.runners.cpu.loading import instruction_set_for
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.base import ModelFiles

# A BERT's first token has one activation that is hundreds of times the others, so 8 bits lose most of the rest, and
# its row is always refined. The other rows' errors average out, except in a text as short as this.
_SHORT_TOKENS = 16


class EncoderRunner(EmbeddingRunner):
    def __init__(self, files: ModelFiles, config: EncoderConfig, settings: EngineSettings) -> None:
        spec, instruction_set = files.encoder, instruction_set_for(settings)
        self.max_length = min(longest_input(files, settings), config.max_length)
        self.vocab_size, self.token_types = config.vocab_size, config.type_vocab_size
        self._sizes = encoder_batch(settings)
        self._position_offset, self._pools_last = config.position_offset, spec.pooling == "last"
        rows = max(self._sizes.tokens, self.max_length)
        limits = EncoderLimits(rows=rows, texts=min(self._sizes.sequences, rows), length=self.max_length)
        weight_files, names = open_encoder_weights(files, config)
        layers = read_projections(spec, weight_files, config.hidden_size)
        self._encoder = Encoder(config, spec.pooling, weight_files, names, limits, settings, instruction_set)
        self._projections = Projections(self._encoder.pooled, layers, instruction_set)
        self.width = self._projections.width
        self.fingerprint = kernels_fingerprint(instruction_set, weight_files, settings)
        self._texts: list[Ids] = []
        self._rows = 0

    def add(self, job: Job) -> Piece | None:
        tokens = job.tokens(job.taken)
        first, end = self._rows, self._rows + len(tokens)
        if self._texts and (end > self._sizes.tokens or len(self._texts) == self._sizes.sequences):
            return None
        self._encoder.type_ids[first:end] = np.arange(len(tokens)) >= job.second_segment(job.taken)
        self._encoder.position_ids[first:end] = self._position_ids(tokens)
        self._encoder.refined[first:end] = len(tokens) <= _SHORT_TOKENS
        self._encoder.refined[first] = True
        self._texts.append(tokens)
        self._rows = end
        return Piece(job, len(tokens), True)

    def run(self) -> Floats:
        texts, self._texts, self._rows = self._texts, [], 0
        batch = _packed(texts, outputs_last=self._pools_last)
        self._encoder.run(batch)
        return self._projections.run(batch)

    def _position_ids(self, tokens: Ids) -> ArrayLike:
        if not self._position_offset:
            return np.arange(len(tokens))
        # RoBERTa counts from its padding token's id, and does not count that token, even in the middle of a text.
        padding = self._position_offset - 1
        counted = tokens != padding
        return np.where(counted, np.cumsum(counted) + padding, padding)


def _packed(texts: list[Ids], *, outputs_last: bool) -> Batch:
    """Returns what `Batch.add` would make of texts in consecutive pages, without its loop over the tokens."""
    lengths = np.array([len(text) for text in texts])
    starts, page_counts = np.append(0, np.cumsum(lengths)), -(-lengths // PAGE_SIZE)
    first_pages = np.cumsum(page_counts) - page_counts
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    batch = Batch(int(page_counts.max()))
    batch.tokens = _integers(np.concatenate(texts))
    batch.positions = _integers(positions)
    batch.slots = _integers(np.repeat(first_pages * PAGE_SIZE, lengths) + positions)
    batch.parents = _integers(np.full(starts[-1], -1))
    batch.starts = _integers(starts)
    batch.pages = _integers(first_pages[:, None] + np.arange(batch.pages_stride))
    batch.output_rows = _integers(starts[1:] - 1 if outputs_last else starts[:-1])
    return batch


def _integers(values: ArrayLike) -> "array[int]":
    return array("i", np.asarray(values, np.int32).tobytes())
