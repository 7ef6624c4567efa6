"""Choosing the device and the model path."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.errors import FailedCheckError, UnsupportedModelError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.base import Runner
from draftmesh.services.worker.runners.cpu.draft_runner import DraftRunner
from draftmesh.services.worker.runners.cpu.embedding_support import embedding_config
from draftmesh.services.worker.runners.cpu.loading import cpu_config, load_cpu_model, runs_on_cpu_kernels
from draftmesh.services.worker.runners.gpus import device_for, is_quantized
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.gguf import require_loadable_types
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()

_LEAST_ROUNDED_WIDTH = 256  # A narrower model's pass spends next to no time on reading weights.


def open_servable_model(name: str, settings: EngineSettings) -> ModelFiles:
    """Opens a model with its weights, but downloads none for a model that would be refused."""
    return open_model(name, weights=True, check=partial(require_servable, settings=settings))


def require_servable(files: ModelFiles, settings: EngineSettings) -> None:
    """Raises the errors that the services would raise for this model's configuration or tokenizer.

    No weights are read.
    """
    if files.task != "generate":
        _refuse_quantization(files, replace(settings, implementation="auto"))
        _ = embedding_config(files), files.tokenizer_fingerprint
        require_loadable_types(files)
        return
    require_runnable(files, settings)
    _ = files.tokenizer_fingerprint, files.end_token_ids, files.sampling_defaults, files.suppressed_token_ids


def require_runnable(files: ModelFiles, settings: EngineSettings) -> None:
    """Raises if the configuration shows that no path which `load_model` would try can run the model."""
    _refuse_quantization(files, settings)
    require_loadable_types(files)
    if is_quantized(files, settings):
        # The CUDA kernels take further shapes, and only the GPU can tell which.
        _ = cpu_config(files) if device_for(files, settings) == "cpu" else read_config(files.config)
        return
    reason = "--implementation generic was given."
    if settings.implementation != "generic":
        try:
            cpu_config(files)
            return
        except UnsupportedModelError as error:
            if settings.implementation == "fast" and device_for(files, settings) == "cpu":
                raise
            reason = str(error)
    _generic_path(reason).require_generic_support(files.path)


def load_model(files: ModelFiles, settings: EngineSettings, hidden_layers: Collection[int] = ()) -> Runner:
    """Loads the model on the device and path that suit it. Its outputs have the hidden states of `hidden_layers`."""
    _refuse_quantization(files, settings)
    if is_quantized(files, settings):
        return _load_quantized_model(files, settings, hidden_layers)
    device = device_for(files, settings)
    try:
        return _load_unquantized_model(files, settings, device, hidden_layers)
    except UnsupportedModelError as error:
        if device == "cpu" or settings.implementation == "generic" or not runs_on_cpu_kernels(files):
            raise
        if settings.device:
            raise UnsupportedModelError(f"{error} Give --device cpu.") from None
        log.warning("using the CPU", reason=str(error))
    return load_cpu_model(files, settings, hidden_layers)


def load_draft_model(files: ModelFiles, settings: EngineSettings) -> Runner:
    """Loads a draft model for a worker with these settings. On a CPU its weights are rounded to 4 bits."""
    settings = replace(settings.for_proposer(), quantize=settings.quantize if files.gguf_tensors is None else None)
    on_cpu_kernels = settings.implementation != "generic" and device_for(files, settings) == "cpu"
    if on_cpu_kernels and runs_on_cpu_kernels(files) and cpu_config(files).hidden_size >= _LEAST_ROUNDED_WIDTH:
        return DraftRunner(files, settings)
    return load_model(files, settings)


def _load_unquantized_model(
    files: ModelFiles, settings: EngineSettings, device: str, hidden_layers: Collection[int]
) -> Runner:
    reason = "--implementation generic was given."
    if settings.implementation != "generic":
        try:
            return _load_fast_model(files, settings, device, hidden_layers)
        except UnsupportedModelError as error:
            if settings.implementation == "fast" and not isinstance(error, FailedCheckError):
                raise
            reason = str(error)
    generic = _generic_path(reason)
    log.info("using the generic model path, which is exact only up to rounding", reason=reason)
    runner: Runner = generic.load_generic_model(files.path, settings, device, hidden_layers)
    return runner


def _generic_path(reason: str) -> ModuleType:
    """Imports the generic path on demand, since torch and transformers take seconds and hundreds of MB to load."""
    if missing := next((package for package in ("torch", "transformers") if not find_spec(package)), None):
        raise DraftmeshError(
            f"{reason} The generic path needs {missing}; install draftmesh as 'draftmesh[worker]'. "
            "In a container, take the image `worker`: with Compose, set IMAGE_TARGET=worker."
        )
    from draftmesh.services.worker.runners import generic

    return generic


def _load_quantized_model(files: ModelFiles, settings: EngineSettings, hidden_layers: Collection[int]) -> Runner:
    """The generic path cannot run quantized weights, so a GPU uses the CUDA kernels or falls back to the CPU."""
    if (device := device_for(files, settings)) != "cpu":
        try:
            return _load_fast_model(files, replace(settings, implementation="fast"), device, hidden_layers)
        except UnsupportedModelError as error:
            if settings.device and not isinstance(error, FailedCheckError):
                raise UnsupportedModelError(f"{error} Give --device cpu.") from None
            log.warning("using the CPU", reason=str(error))
    return load_cpu_model(files, settings, hidden_layers)


def _refuse_quantization(files: ModelFiles, settings: EngineSettings) -> None:
    if is_quantized(files, settings) and settings.implementation == "generic":
        subject = "--quantize" if settings.quantize else "A GGUF file"
        raise DraftmeshError(f"{subject} needs the fast path; leave --implementation generic out.")
    if settings.quantize and files.gguf_tensors is not None:
        raise DraftmeshError("--quantize applies to safetensors; a GGUF file is served in the types that it has.")
    scheme = files.config.get("quantization_config")
    if isinstance(scheme, dict) and (method := scheme.get("quant_method")) in (
        "fp8",
        "fbgemm_fp8",
        "compressed-tensors",
    ):
        raise DraftmeshError(
            f"This model is quantized as {method}, which is not supported; "
            "use the unquantized one, with --quantize q8_0 if it is too large, or a GGUF file."
        )


def _load_fast_model(
    files: ModelFiles, settings: EngineSettings, device: str, hidden_layers: Collection[int]
) -> Runner:
    if device == "cpu":
        return load_cpu_model(files, settings, hidden_layers)
    if device.partition(":")[0] != "cuda":
        raise UnsupportedModelError(f"The fast path has no kernels for the device {device!r}.")
    if settings.implementation != "fast":
        raise UnsupportedModelError("The CUDA kernels are experimental; --implementation fast turns them on.")
    try:
        from draftmesh.services.worker.runners.cuda.loading import load_cuda_model
    except ModuleNotFoundError as error:
        raise UnsupportedModelError(f"The CUDA kernels need {error.name}; install a CUDA build of torch.") from None
    return load_cuda_model(files, settings, device, hidden_layers)
