"""The main memory that a worker will take for a model, from headers alone, and the cache that a budget buys.

`python -m benchmarks.footprint` holds these estimates against real workers.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.cache_plan import USUAL_CACHE_BYTES, CacheShape
from draftmesh.services.worker.runners.cpu.cache import CacheLayout
from draftmesh.services.worker.runners.cpu.embedding_support import (
    QUEUE_BYTES,
    embedding_config,
    encoder_buffer_bytes,
    longest_input,
)
from draftmesh.services.worker.runners.cpu.loading import cpu_config, runs_on_cpu_kernels
from draftmesh.services.worker.runners.gpus import expects_gpu
from draftmesh.services.worker.settings import PROPOSER_SLOT_TOKENS, PROPOSER_SLOTS, EngineSettings
from draftmesh.services.worker.weights.sizes import TensorSize, tensor_sizes
from draftmesh.shared.memory import GIB, MemoryBudget, in_gib
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec
from draftmesh.shared.model_files.base import ModelFiles

Settings = TypeVar("Settings", bound=EngineSettings)

_MIB = 1 << 20
_PROCESS_BYTES = 130 * _MIB  # The interpreter and the libraries.
_TORCH_BYTES, _CUDA_BYTES = 650 * _MIB, 2 * GIB
_TOKENIZER_TOKEN_BYTES = 500
_GRAMMAR_TOKEN_BYTES = 900  # The grammars' token trie, and the drafter's table for each token.
_HISTORY_NODE_BYTES = 57
_SHORT_CONTEXT = 8192  # A model may pass the budget's target for this many tokens, since fewer are of little use.
_LEAST_CONTEXT = 512
_SPARE_TOKENS = 2048
_MOST_CONTEXTS = 128  # A default cache holds at most this many requests of the model's greatest length.


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    total_bytes: int
    """The most main memory that the worker takes, with its cache full."""
    cache_bytes: int
    """The part of it that is the KV cache. It is 0 on a GPU, and for an encoder."""
    context: int | None
    """The longest request in tokens. It is None on a GPU, where only the loaded worker knows."""

    def applied_to(self, settings: Settings) -> Settings:
        """Returns the settings that hold a worker to this plan."""
        return replace(settings, planned_cache_gb=self.cache_bytes / GIB) if self.cache_bytes else settings


@dataclass(frozen=True, kw_only=True)
class Footprint:
    settings: EngineSettings
    weight_bytes: int = 0
    """The weights as the worker holds them, after widening or --quantize. Those on a GPU do not count."""
    draft_bytes: int = 0
    """A draft model or head, with its own cache and buffers."""
    overhead_bytes: int
    """The process, the buffers of a pass, the tokenizer and the drafter's history."""
    uncertain_bytes: int = 0
    """The part of the three figures above that the worker may never need. No model is refused because of it."""
    cache: CacheShape | None = None
    """None on a GPU, and for an encoder."""
    keeps_prefixes: bool = True
    """If not, the cache needs room only for the longest input and a few others."""
    context_token_bytes: int = 0
    """What each token of the longest request takes outside the cache."""
    fixed_context: int | None = None
    """The longest input of an encoder."""
    on_gpu: bool = False
    """Without --kv-cache-gb, such a worker takes all of its GPU's free memory."""

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.draft_bytes + self.overhead_bytes

    def plan(self, budget: MemoryBudget, name: str = "The model") -> MemoryPlan:
        """Sizes the cache to the budget's target. Raises, with the figures, if the model cannot fit its limit.

        To give a model only a share of a budget, lower the target. --kv-cache-gb wins over both target and limit.
        """
        if not (shape := self.cache):
            self._require_room(budget, name, self.fixed_bytes, "")
            return MemoryPlan(total_bytes=self.fixed_bytes, cache_bytes=0, context=self.fixed_context)
        shape.require_length(self.settings)
        if self.settings.kv_cache_gb:
            self._require_room(budget, name, self.fixed_bytes, "")
            return self._with_cache(shape, int(self.settings.kv_cache_gb * GIB))
        asked = self.settings.max_model_len
        least, short, whole = (
            self._for_context(shape, asked or min(tokens, shape.model_limit))
            for tokens in (_LEAST_CONTEXT, _SHORT_CONTEXT, shape.model_limit)
        )
        self._require_room(budget, name, least.total_bytes, f", and the rest for a context of {least.context:,} tokens")
        # The larger a model is, the more it costs to compute a prefix again, and the more users it tends to have.
        ample = max(USUAL_CACHE_BYTES, self.weight_bytes)
        ample = min(ample, _MOST_CONTEXTS * self._for_context(shape, shape.model_limit).cache_bytes)
        if not self.keeps_prefixes:
            ample = whole.cache_bytes + _SPARE_TOKENS * shape.token_bytes
        # What is left under the limit is shared evenly with the rest of the machine, which would otherwise swap.
        stretched = min(short.total_bytes, (least.total_bytes + budget.limit_bytes) // 2)
        room_bytes = max(budget.target_bytes, stretched)
        sizes = range(least.cache_bytes, max(whole.cache_bytes, least.cache_bytes, ample) + 1)
        fitting = bisect_left(sizes, True, key=lambda size: self._with_cache(shape, size).total_bytes > room_bytes)
        sized = self._with_cache(shape, sizes[max(0, fitting - 1)])
        return sized if (sized.context or 0) >= (least.context or 0) else least

    def _with_cache(self, shape: CacheShape, cache_bytes: int) -> MemoryPlan:
        context = shape.divide(cache_bytes, self.settings).max_model_len
        total_bytes = self.fixed_bytes + cache_bytes + context * self.context_token_bytes
        return MemoryPlan(total_bytes=total_bytes, cache_bytes=cache_bytes, context=context)

    def _for_context(self, shape: CacheShape, tokens: int) -> MemoryPlan:
        """Returns the plan with the smallest cache that holds a request of this length."""
        settings = replace(self.settings, max_model_len=self.settings.max_model_len and tokens)
        size = bisect_left(range(1 << 56), tokens, key=lambda size: shape.divide(size, settings).max_model_len)
        return self._with_cache(shape, size)

    def _require_room(self, budget: MemoryBudget, name: str, needed_bytes: int, for_cache: str) -> None:
        if needed_bytes - self.uncertain_bytes <= budget.limit_bytes:
            return
        parts = {"weights": self.weight_bytes, "drafting": self.draft_bytes, "the process": self.overhead_bytes}
        figures = ", ".join(f"{in_gib(size)} for {part}" for part, size in parts.items() if size)
        can_shorten = self.settings.max_model_len and self.fixed_bytes < budget.limit_bytes
        remedy = "Lower --max-model-len" if can_shorten else "Choose a smaller model or quantization"
        other = "raise --memory-gb" if budget.source == "--memory-gb" else "give a larger --memory-gb to try anyway"
        raise DraftmeshError(
            f"{name} needs {in_gib(needed_bytes)} of memory ({figures}{for_cache}), but {budget.source} leaves it "
            f"{in_gib(budget.limit_bytes)}. {remedy}, or {other}."
        )


def footprint_of(files: ModelFiles, settings: EngineSettings, draft: ModelFiles | None = None) -> Footprint:
    """Reads no weights and no tokenizer, and imports no torch. `draft` holds the files of --draft-model."""
    if files.task != "generate":
        return _of_encoder(files, settings)
    vocabulary_bytes = (_TOKENIZER_TOKEN_BYTES + _GRAMMAR_TOKEN_BYTES) * _stated_size(files, "vocab_size")
    history_bytes = _HISTORY_NODE_BYTES * settings.history_nodes
    if expects_gpu(files, settings):
        model = Footprint(settings=settings, overhead_bytes=_CUDA_BYTES, uncertain_bytes=_CUDA_BYTES // 2, on_gpu=True)
    else:
        model = _of_decoder(files, settings)
        model = replace(model, draft_bytes=_draft_bytes(draft, settings)) if draft else model
    # A proposer's cache fills only under many requests at once.
    slots_bytes = min(model.draft_bytes // 2, _slots_bytes(GIB, settings))
    return replace(
        model,
        overhead_bytes=model.overhead_bytes + _PROCESS_BYTES + vocabulary_bytes + history_bytes,
        uncertain_bytes=model.uncertain_bytes + vocabulary_bytes + history_bytes + slots_bytes,
    )


def _of_decoder(files: ModelFiles, settings: EngineSettings, *, has_logits: bool = True) -> Footprint:
    """Leaves the process out."""
    tensors = tensor_sizes(files)
    if _is_generic(files, settings):
        return _on_generic_path(files, settings, tensors)
    config, quantize = cpu_config(files), settings.quantized_type
    is_quantized = bool(quantize) or not all(tensor.is_float for tensor in tensors)
    layout = CacheLayout(config, settings, np.int16 if is_quantized else np.float32)
    buffer_bytes = _buffer_bytes(config, layout, settings.batch().tokens)
    buffer_bytes += 4 * settings.batch().tokens * config.vocab_size * has_logits
    mtp_bytes = sum(tensor.quantized_bytes(quantize) for tensor in tensors if tensor.is_mtp)
    if mtp_bytes:
        # The head has its own copy of the output matrix's commonest tokens, which are at most a quarter.
        mtp_bytes += sum([tensor.quantized_bytes(quantize) for tensor in tensors if tensor.is_vocabulary][:1]) // 4
        mtp_bytes += _slots_bytes(layout.shape.token_bytes // max(1, len(layout.full)), settings)
    return Footprint(
        settings=settings,
        weight_bytes=sum(tensor.quantized_bytes(quantize) for tensor in tensors if not tensor.is_mtp),
        draft_bytes=mtp_bytes if settings.mtp and settings.takes_guesses else 0,
        overhead_bytes=buffer_bytes,
        uncertain_bytes=buffer_bytes + (0 if quantize else sum(tensor.narrowable_bytes for tensor in tensors)),
        cache=layout.shape,
        context_token_bytes=4 * config.head_dim,  # The table of rotations.
    )


def _is_generic(files: ModelFiles, settings: EngineSettings) -> bool:
    return files.gguf_tensors is None and (settings.implementation == "generic" or not runs_on_cpu_kernels(files))


def _buffer_bytes(config: DecoderConfig, layout: CacheLayout, rows: int) -> int:
    """Estimates the float32 activations of a full batch, without its logits. All layers share their buffers."""
    mixers, mlps, experts = [0], [0], [0]
    for layer, spec in enumerate(config.mixers()):
        if isinstance(spec, AttentionSpec):
            mixers.append((3 * config.num_attention_heads + 2 * spec.kv_heads) * spec.head_dim)
        else:
            mixers.append(4 * spec.channels)
        mlps.append(3 * config.mlp_size(layer))
        if chosen := config.experts(layer):
            experts.append(2 * chosen.active * (config.hidden_size + chosen.intermediate_size))
    return 4 * rows * (8 * config.hidden_size + sum(layout.nodes.values()) + max(mixers) + max(mlps) + max(experts))


def _on_generic_path(files: ModelFiles, settings: EngineSettings, tensors: list[TensorSize]) -> Footprint:
    """Everything is float32 there. Only transformers knows the cache's true shape, so the usual keys stand for it."""
    size = partial(_stated_size, files)
    # For a key that is missing, a 7B model's value is safer than a small one, which would leave the cache too small.
    heads, layers = size("num_attention_heads", "n_head", default=32), size("num_hidden_layers", "n_layer", default=32)
    head_dim = size("qk_head_dim", "head_dim", default=max(1, size("hidden_size", "n_embd", default=4096) // heads))
    token_bytes = 8 * layers * size("num_key_value_heads", default=heads) * head_dim
    weight_bytes = sum(4 * tensor.elements for tensor in tensors)
    narrowed_bytes = 0 if settings.device in (None, "cpu") else weight_bytes // 2  # Apple's GPU keeps the files' type.
    column_bytes = 10 * settings.batch().tokens  # Logits and attention scores exist in a few copies at once.
    # The worker itself refuses a --max-model-len above the true limit, which may have another key.
    limit = max(size("max_position_embeddings", "n_positions", default=2048), settings.max_model_len or 0)
    return Footprint(
        settings=settings,
        weight_bytes=weight_bytes,
        overhead_bytes=_TORCH_BYTES + column_bytes * size("vocab_size"),
        uncertain_bytes=column_bytes * size("vocab_size") + narrowed_bytes,
        cache=CacheShape(token_bytes, limit),
        context_token_bytes=column_bytes * heads,
    )


def _draft_bytes(draft: ModelFiles, settings: EngineSettings) -> int:
    """On the CPU kernels, a draft's matrices have 4 bits. An embedding keeps its own, beside a rounded copy."""
    if draft.head_kind:
        heads = _stated_size(draft, "num_key_value_heads", default=8)
        token_bytes = 4 * heads * _stated_size(draft, "head_dim", default=128)
        return sum(tensor.rounded_bytes("Q4_0") for tensor in tensor_sizes(draft)) + _slots_bytes(token_bytes, settings)
    own = _of_decoder(draft, replace(settings.for_proposer(), quantize=None))
    assert own.cache
    bounded, weight_bytes = own.cache.bounded, own.weight_bytes
    token_bytes = own.cache.token_bytes + bounded.window_token_bytes + 2 * bounded.state_bytes // PROPOSER_SLOT_TOKENS
    if not _is_generic(draft, settings):
        tensors = [tensor for tensor in tensor_sizes(draft) if not tensor.is_mtp]
        tables = max((tensor.size_bytes for tensor in tensors if tensor.is_vocabulary), default=0)
        weight_bytes = tables + sum(tensor.rounded_bytes("Q4_0") for tensor in tensors)
        token_bytes //= 2 if all(tensor.is_float for tensor in tensors) else 1
    return weight_bytes + own.overhead_bytes + _slots_bytes(token_bytes, settings)


def _slots_bytes(token_bytes: int, settings: EngineSettings) -> int:
    """The part of a proposer's cache that requests can touch."""
    slots = min(PROPOSER_SLOTS, settings.batch().sequences)
    return min(int((settings.for_proposer().kv_cache_gb or 0) * GIB), slots * PROPOSER_SLOT_TOKENS * token_bytes)


def _of_encoder(files: ModelFiles, settings: EngineSettings) -> Footprint:
    """The tokenizer is read only for its fingerprint, but the allocator keeps much of what that takes."""
    config, length = embedding_config(files), longest_input(files, settings)
    if isinstance(config, DecoderConfig):
        model = _of_decoder(files, replace(settings, implementation="auto", max_model_len=None), has_logits=False)
        assert model.cache
        shape = replace(model.cache, model_limit=min(length, model.cache.model_limit))
        own = replace(settings, max_model_len=settings.max_model_len and shape.model_limit)
        model = replace(model, settings=own, cache=shape, keeps_prefixes=False)
    else:
        tensors, buffer_bytes = tensor_sizes(files), encoder_buffer_bytes(config, settings, length)
        model = Footprint(
            settings=settings,
            weight_bytes=sum(tensor.quantized_bytes(settings.quantized_type) for tensor in tensors),
            overhead_bytes=buffer_bytes,
            uncertain_bytes=buffer_bytes,
            fixed_context=length,
        )
    growth_bytes = _TOKENIZER_TOKEN_BYTES * config.vocab_size + QUEUE_BYTES
    return replace(
        model,
        overhead_bytes=model.overhead_bytes + _PROCESS_BYTES + growth_bytes,
        uncertain_bytes=model.uncertain_bytes + growth_bytes,
    )


def _stated_size(files: ModelFiles, *keys: str, default: int = 1) -> int:
    """Returns the first of these keys that holds a size, in a configuration that no family has checked."""
    nested = files.config.get("text_config")
    config = files.config | nested if isinstance(nested, dict) else files.config
    return next((config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0), default)
