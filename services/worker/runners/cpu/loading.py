"""Checking that the CPU kernels can run a model, and loading it."""

from collections.abc import Collection

import structlog

from draftmesh.cython_ext.cpu.program import (
    COLUMNS,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    MAX_STATE_DIM,
    MAX_TAPS,
    instruction_sets,
    supported_instruction_sets,
)
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import LAST_LAYER, Decoder, head_layers
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.models.mtp import MtpHead, mtp_config
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.cpu.experts import ExpertCountingKernels, ExpertCountingRunner
from draftmesh.services.worker.runners.cpu.fingerprint import kernels_fingerprint
from draftmesh.services.worker.runners.cpu.kernels import CpuKernels
from draftmesh.services.worker.runners.cpu.runner import CpuRunner
from draftmesh.services.worker.runners.cpu.weights import packing_ahead
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec, GatedDeltaSpec
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()

_HEAD_DIM_STEP = 16  # A head must be a whole number of the widest SIMD vectors.


def cpu_config(files: ModelFiles) -> DecoderConfig:
    """Returns the model's configuration, or raises if the CPU kernels cannot run it. No weights are read."""
    config = read_config(files.config)
    require_shapes(config)
    return config


def runs_on_cpu_kernels(files: ModelFiles) -> bool:
    try:
        cpu_config(files)
    except UnsupportedModelError:
        return False
    return True


def instruction_set_for(settings: EngineSettings) -> str:
    supported, compiled = supported_instruction_sets(), instruction_sets()
    instruction_set = settings.instruction_set or (compiled or supported)[0]
    if instruction_set not in supported:
        raise DraftmeshError(
            f"This processor lacks --instruction-set {instruction_set}; it has {', '.join(supported)}."
        )
    if instruction_set not in compiled:
        raise DraftmeshError(f"`make run` compiled no kernels for {instruction_set}; `make build` compiles them all.")
    return instruction_set


def load_cpu_model(files: ModelFiles, settings: EngineSettings, hidden_layers: Collection[int] = ()) -> Runner:
    config = cpu_config(files)
    instruction_set = instruction_set_for(settings)
    weight_files, quantize = open_weights(files), settings.quantized_type
    is_quantized = bool(quantize or weight_files.quantized_formats)
    kernels = ExpertCountingKernels(config, weight_files, settings, instruction_set, quantized=is_quantized)
    wants_head = settings.mtp and settings.takes_guesses and not settings.draft_model
    head_config = mtp_config(config, weight_files) if wants_head and config.hidden_size % COLUMNS == 0 else None
    if head_config:
        hidden_layers = {*hidden_layers, LAST_LAYER}
    with packing_ahead(settings.thread_count):
        decoder = Decoder(
            config, weight_files, kernels, quantize, hidden_layers=hidden_layers, output_layers=head_layers(config)
        )
    rope = "/longrope" if config.rope.is_long(kernels.capacity.max_model_len) else ""
    fingerprint = kernels_fingerprint(instruction_set, weight_files, settings) + rope
    runner = ExpertCountingRunner(decoder, kernels, fingerprint)
    runner.head_layers = head_layers(config)
    if head_config:
        try:
            head_kernels = CpuKernels(
                head_config, weight_files, settings.for_proposer(), instruction_set, quantized=is_quantized
            )
            head = MtpHead(Loader(head_config, weight_files, head_kernels, quantize), decoder.embedding)
            runner.mtp_head = CpuRunner(head, head_kernels, fingerprint)
        except DraftmeshError as error:  # The output does not depend on the head, so the model is served without it.
            log.warning("drafting without the model's MTP head", reason=str(error))
    return runner


def require_shapes(config: DecoderConfig) -> None:
    def require(what: str, size: int, step: int, most: int) -> None:
        if size > most or size % step:
            raise UnsupportedModelError(
                f"The fast path needs {what} that is a multiple of {step} up to {most}, not {size}."
            )

    for layer, spec in enumerate(config.mixers()):
        if isinstance(spec, AttentionSpec):
            require("a head size", spec.head_dim, _HEAD_DIM_STEP, MAX_HEAD_DIM)
        elif not 2 <= spec.taps <= MAX_TAPS:
            raise UnsupportedModelError(f"The fast path convolves over 2 to {MAX_TAPS} tokens, not {spec.taps}.")
        if isinstance(spec, GatedDeltaSpec):
            for size in (spec.key_dim, spec.value_dim):
                require("a gated-delta head size", size, COLUMNS, MAX_STATE_DIM)
            require("a number of value heads", spec.value_heads, spec.key_heads, spec.key_heads * MAX_STATE_DIM)
        if (experts := config.experts(layer)) and not 0 < experts.active <= experts.count <= MAX_EXPERTS:
            raise UnsupportedModelError(f"The fast path cannot choose {experts.active} of {experts.count} experts.")
