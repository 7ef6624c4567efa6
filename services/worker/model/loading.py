"""Choosing the device and the model path."""

import ctypes
from pathlib import Path

import structlog

from draftmesh.services.worker.model.base import Model, UnsupportedModelError
from draftmesh.services.worker.model.cpu import load_cpu_model
from draftmesh.services.worker.settings import EngineSettings

log = structlog.get_logger()


def default_device() -> str:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # No NVIDIA driver, so there is no need to import torch and ask.
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(folder: Path, settings: EngineSettings) -> Model:
    device = settings.device or default_device()
    if settings.implementation != "generic":
        try:
            return _load_fast_model(folder, settings, device)
        except UnsupportedModelError as error:
            if settings.implementation == "fast":
                raise
            log.info("using the generic model path, which is exact only up to rounding", reason=str(error))
    # torch and transformers take seconds to import and hundreds of megabytes. The CPU kernels need neither.
    from draftmesh.services.worker.model.generic import load_generic_model

    return load_generic_model(folder, settings, device)


def _load_fast_model(folder: Path, settings: EngineSettings, device: str) -> Model:
    if device == "cpu":
        return load_cpu_model(folder, settings)
    if device.partition(":")[0] != "cuda":
        raise UnsupportedModelError(f"The fast path has no kernels for the device {device!r}.")
    if settings.implementation != "fast":
        raise UnsupportedModelError("The CUDA kernels are experimental; --implementation fast turns them on.")
    try:
        from draftmesh.services.worker.model.cuda.loading import load_cuda_model
    except ModuleNotFoundError as error:
        raise UnsupportedModelError(f"The CUDA kernels need {error.name}; install a CUDA build of torch.") from None
    return load_cuda_model(folder, settings, device)
