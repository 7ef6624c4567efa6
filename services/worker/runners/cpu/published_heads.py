"""Loading a published head onto the CPU kernels, beside the served model whose embedding and cache it may share."""

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftmesh.cython_ext.cpu.program import COLUMNS, FORMATS, Rows
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import Decoder
from draftmesh.services.worker.models.eagle3 import Eagle3Fusion, Eagle3Layer
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.models.gemma4_assistant import Gemma4Assistant
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.models.published_heads import HeadConfig, fit_head, read_head_config
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.batch import Batch, Floats
from draftmesh.services.worker.runners.cpu.cache import Cache
from draftmesh.services.worker.runners.cpu.clusters import ClusteredOutput
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels, Matrices
from draftmesh.services.worker.runners.cpu.loading import cpu_config, require_shapes
from draftmesh.services.worker.runners.cpu.runner import CpuRunner
from draftmesh.services.worker.runners.output import StepOutput
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.services.worker.weights.base import Weight, WeightFiles
from draftmesh.services.worker.weights.quantizing import in_four_bits
from draftmesh.services.worker.weights.safetensors import SafetensorsWeights
from draftmesh.services.worker.weights.widening import is_loadable
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.families.eagle3 import Eagle3Config, standard_name
from draftmesh.shared.model_files.families.gemma4_assistant import Gemma4AssistantConfig

CpuLoader = Loader[Rows, Matrices, Floats]

_ROUNDED_TO: str | None = "Q4_0"  # A guess need not be exact, and a pass takes as long as reading its weights.
_TOKEN_LISTS = ("d2t", "masked_embd_ordering")
# These serve only in training, or repeat what `d2t` says.
_UNUSED_BY_EAGLE3 = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")


class _HeadLoader(CpuLoader):
    def rounded(self, weight: Weight) -> Weight:
        return in_four_bits(weight) if self.quantize == "Q4_0" else super().rounded(weight)


@dataclass(frozen=True, kw_only=True)
class Eagle3Runners:
    fusion: Runner
    """Its `Batch.input_hidden` has the states of `target_layers` side by side, and its logits are the fused states."""
    layer: Runner
    target_layers: tuple[int, ...]
    token_ids: NDArray[np.int32] | None
    """The token of each of the layer's logits, if it scores only some."""
    embedded_tokens: int


class AssistantRunner(CpuRunner):
    """Every row of a batch is an output row, and its pages are those of the served model."""

    def __init__(self, load: CpuLoader, kernels: CpuKernels, config: Gemma4AssistantConfig, embedding: Matrices):
        network = Gemma4Assistant(load, config, embedding)
        super().__init__(network, kernels, "")
        self.embedded_tokens = embedding[0].outputs
        self.vocab_size = min(self.vocab_size, self.embedded_tokens)  # Timed passes are made of tokens below it.
        self._clusters = None
        if config.use_ordered_embeddings:
            ids = load.token_ids("masked_embedding.token_ordering", config.vocab_size).reshape(config.num_centroids, -1)
            matrix = load.rounded(load.output_weight())
            clusters = kernels.load_experts([matrix.take(cluster.astype(np.intp)) for cluster in ids], None)
            self._clusters = ClusteredOutput(
                clusters, ids, config.centroid_intermediate_top_k, network.normed, kernels.instruction_set
            )

    def guess(self, batch: Batch) -> tuple[StepOutput, Floats, NDArray[np.int32] | None]:
        """Returns the pass's output, its rows' logits, and their token ids if only some tokens are scored."""
        output = self.run(batch)
        logits = self._logits[: len(batch.tokens)]
        return (output, *self._clusters.score(logits)) if self._clusters else (output, logits, None)

    def time_pass(self, batch: Batch) -> float:
        started = time.perf_counter()
        self.guess(batch)
        return time.perf_counter() - started


def cpu_head_config(files: ModelFiles, served: ModelFiles | None) -> HeadConfig:
    """Returns a head's configuration, fitted to `served`, or raises if the CPU kernels cannot run the two together.

    No weights are read.
    """
    config = read_head_config(files)
    if served:
        config = fit_head(config, cpu_config(served))
    require_shapes(config)
    served_size = config.target_hidden_size if isinstance(config, Eagle3Config) else config.backbone_hidden_size
    for size in (config.hidden_size, served_size):
        if size % COLUMNS:
            raise DraftmeshError(f"A head needs hidden sizes that are multiples of {COLUMNS}, not {size}.")
    for name, tensor in (files.gguf_tensors or {}).items():
        if not (tensor.type in ("I32", "I64", "F32") if name in _TOKEN_LISTS else is_loadable(tensor.type)):
            raise DraftmeshError(f"{files.path} stores {name} as {tensor.type}, which is not supported.")
    return config


def load_eagle3(
    files: ModelFiles, config: Eagle3Config, served_files: ModelFiles, served: Runner, settings: EngineSettings
) -> Eagle3Runners:
    weights = open_weights(files) if files.gguf_tensors else SafetensorsWeights(files.weight_paths, standard_name)
    load, kernels = _loader(config, weights, served, settings, None)
    size = config.hidden_size
    if "model.embed_tokens.weight" in load:
        embedding = load.matrix(load.read("model.embed_tokens.weight", config.vocab_size, size))
    elif size == config.target_hidden_size:
        embedding = _embedding_of(served)
    else:
        raise DraftmeshError("The head has no embedding, and that of the served model has another width.")
    token_ids = load.token_ids("d2t", config.draft_vocab_size) if "d2t" in load else None
    if token_ids is None and config.draft_vocab_size != config.vocab_size:
        raise DraftmeshError(f"The head scores {config.draft_vocab_size} tokens, but lacks d2t, which says which.")
    if "lm_head.weight" in load:
        output = load.read("lm_head.weight", config.draft_vocab_size, size)
    elif size == config.target_hidden_size and token_ids is None:
        output = _output_weight_of(served_files, kernels)
    else:
        raise DraftmeshError("The head lacks lm_head.weight, and the served model's output matrix does not fit it.")
    layer = CpuRunner(Eagle3Layer(load, config, embedding, output), kernels, "")
    layer.vocab_size = min(layer.vocab_size, embedding[0].outputs)  # Timed passes are made of tokens below it.
    load, kernels = _loader(config, weights, served, settings, kernels.cache)
    fusion = CpuRunner(Eagle3Fusion(load, config), kernels, "")
    for name in _UNUSED_BY_EAGLE3:
        load.discard(name)
    weights.check_all_read()
    return Eagle3Runners(
        fusion=fusion,
        layer=layer,
        target_layers=config.target_layers,
        token_ids=token_ids,
        embedded_tokens=embedding[0].outputs,
    )


def load_assistant(
    files: ModelFiles, config: Gemma4AssistantConfig, served: Runner, settings: EngineSettings
) -> AssistantRunner:
    weights = open_weights(files)
    load, kernels = _loader(config, weights, served, settings, _on_cpu(served).kernels.cache)
    runner = AssistantRunner(load, kernels, config, _embedding_of(served))
    load.discard("model.embed_tokens.weight")  # It goes unread if the file also has an output matrix.
    weights.check_all_read()
    return runner


def _loader(
    config: HeadConfig, weights: WeightFiles, served: Runner, settings: EngineSettings, borrowed: Cache | None
) -> tuple[CpuLoader, CpuKernels]:
    is_quantized = bool(_ROUNDED_TO or weights.quantized_formats.intersection(FORMATS))
    instruction_set = _on_cpu(served).kernels.instruction_set
    kernels = CpuKernels(config, weights, settings, instruction_set, quantized=is_quantized, borrowed=borrowed)
    return _HeadLoader(config, weights, kernels, _ROUNDED_TO), kernels


def _on_cpu(served: Runner) -> CpuRunner:
    if not isinstance(served, CpuRunner):
        raise DraftmeshError("A head needs the served model on the CPU's fast path.")
    return served


def _embedding_of(served: Runner) -> Matrices:
    network = _on_cpu(served).network
    assert isinstance(network, Decoder)
    embedding: Matrices = network.embedding
    return embedding


def _output_weight_of(served: ModelFiles, kernels: CpuKernels) -> Weight:
    return Loader(read_config(served.config), open_weights(served), kernels).output_weight()
