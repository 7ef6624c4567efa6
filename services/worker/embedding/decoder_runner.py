"""Qwen3's embedding and reranking models, which are decoders that are pooled by their last token."""

from dataclasses import dataclass, field, replace

import numpy as np

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.projections import Projection, Projections, read_projections
from draftmesh.services.worker.embedding.runner import EmbeddingRunner, Piece
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, Floats, pages_for
from draftmesh.services.worker.runners.cpu.embedding_support import longest_input
from draftmesh.services.worker.runners.cpu.fingerprint import kernels_fingerprint
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels
from draftmesh.services.worker.runners.cpu.loading import instruction_set_for
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.services.worker.weights.gguf import GgufWeights
from draftmesh.services.worker.weights.safetensors import SafetensorsWeights
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_task import LogitHead


@dataclass
class _Cached:
    """What the KV cache holds for a job."""

    shared_pages: int
    """The pages of the prefix that all of its inputs share, such as a reranker's instruction and query."""
    pages: list[int] = field(default_factory=list)
    tokens: int = 0
    is_in_mid_input: bool = False


class DecoderRunner(EmbeddingRunner):
    """A long input is cut into chunks, so it holds up no other request. It takes all of its pages at its start."""

    token_types = 1

    def __init__(self, files: ModelFiles, config: DecoderConfig, settings: EngineSettings) -> None:
        spec, instruction_set, length = files.encoder, instruction_set_for(settings), longest_input(files, settings)
        settings = replace(settings, max_model_len=settings.max_model_len and min(length, config.length_limit(length)))
        is_gguf = files.gguf_tensors is not None
        weight_files = GgufWeights(files) if is_gguf else SafetensorsWeights(files.weight_paths, _causal_model_name)
        if isinstance(spec.head, LogitHead):
            layers = [_logit_difference(spec.head, config, weight_files)]
        else:
            layers = read_projections(spec, weight_files, config.hidden_size)
        quantized = bool(settings.quantize or weight_files.quantized_formats)
        self._kernels = CpuKernels(config, weight_files, settings, instruction_set, quantized=quantized)
        decoder = Decoder(config, weight_files, self._kernels, settings.quantized_type, has_logits=False)
        self._projections = Projections(decoder.forward(), layers, instruction_set)
        self.max_length = min(length, self._kernels.capacity.max_model_len)
        self.vocab_size, self.width = config.vocab_size, self._projections.width
        self.fingerprint = kernels_fingerprint(instruction_set, weight_files, settings)
        self._sizes = settings.batch()
        # The free list is a stack, so that memory which is already committed is reused first.
        self._free = list(reversed(range(self._kernels.capacity.pages)))
        self._cached: dict[Job, _Cached] = {}
        self._chunks: list[tuple[list[int], int, list[int], bool]] = []  # The pages, the cached tokens, ids, is last.
        self._rows = 0
        self._free_after_pass: list[int] = []

    def add(self, job: Job) -> Piece | None:
        if self._rows == self._sizes.tokens or len(self._chunks) == self._sizes.sequences:
            return None
        if job not in self._cached:
            self._cached[job] = _Cached(job.common_prefix() // PAGE_SIZE)
        if self._reserve(job):
            return self._add_chunk(job)
        # The job stays first in line, while those that hold the pages finish their inputs.
        holder = next((other for other, cached in self._cached.items() if cached.is_in_mid_input), None)
        return None if holder is None else self._add_chunk(holder)

    def run(self) -> Floats:
        chunks, self._chunks, self._rows = self._chunks, [], 0
        self._free += reversed(self._free_after_pass)
        self._free_after_pass = []
        batch = Batch(max(len(pages) for pages, *_ in chunks))
        for pages, cached, tokens, is_last in chunks:
            batch.add(pages, cached, tokens, outputs=int(is_last))
        self._kernels.run(batch)
        return self._projections.run(batch)

    def release(self, job: Job) -> None:
        if cached := self._cached.pop(job, None):
            self._free += reversed(cached.pages)

    def _reserve(self, job: Job) -> bool:
        """Gives a job the pages for its next input, if there are enough."""
        own = self._cached[job]
        missing = pages_for(len(job.tokens(job.taken))) - len(own.pages)
        if missing > len(self._free) and not self._chunks:  # No chunk reads a shared prefix now, so they can go.
            for other in self._cached.values():
                if other is not own and not other.is_in_mid_input:
                    self._free += reversed(other.pages)
                    other.pages, other.tokens = [], 0
        if missing > len(self._free):
            return False
        own.pages += [self._free.pop() for _ in range(missing)]
        return True

    def _add_chunk(self, job: Job) -> Piece:
        own, tokens = self._cached[job], job.tokens(job.taken)
        chunk = tokens[own.tokens : own.tokens + self._sizes.tokens - self._rows]
        is_last = own.tokens + len(chunk) == len(tokens)
        self._chunks.append((own.pages, own.tokens, chunk.tolist(), is_last))
        self._rows += len(chunk)
        own.tokens, own.is_in_mid_input = own.tokens + len(chunk), not is_last
        if is_last:
            # The next input may read the prefix in this same pass, since a layer stores all keys before it attends.
            self._free_after_pass += own.pages[own.shared_pages :]
            own.pages, own.tokens = own.pages[: own.shared_pages], own.shared_pages * PAGE_SIZE
        return Piece(job, len(chunk), is_last)


def _causal_model_name(stored: str) -> str:
    """An embedding model is saved without the language model around it, so its names lack that prefix."""
    return f"model.{stored}" if stored.startswith(("embed_tokens.", "layers.", "norm.")) else stored


def _logit_difference(head: LogitHead, config: DecoderConfig, weight_files: WeightFiles) -> Projection:
    token_ids = [head.true_token_id] if head.false_token_id is None else [head.true_token_id, head.false_token_id]
    if not 0 <= min(token_ids) <= max(token_ids) < config.vocab_size:
        raise DraftmeshError(f"The reranker is scored by the tokens {token_ids}, but it has only {config.vocab_size}.")
    if not config.tie_word_embeddings and "lm_head.weight" not in weight_files:
        raise DraftmeshError("The reranker is scored by its logits, but its weights lack lm_head.weight.")
    output = Loader.for_reading(config, weight_files).output_weight()
    return Projection(output.take(np.array(token_ids)).values().astype(np.float32)).as_score()
