"""Choosing the device and the model path."""

import ctypes
from importlib.util import find_spec

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.runners.base import Model
from draftmesh.services.worker.runners.cpu.loading import load_cpu_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()


def default_device() -> str:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # No NVIDIA driver, so there is no need to import torch and ask.
        return "cpu"
    if not find_spec("torch"):
        log.warning("using the CPU, because the GPU needs torch; install draftmesh as 'draftmesh[worker]'")
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(files: ModelFiles, settings: EngineSettings) -> Model:
    if files.gguf_tensors is not None or settings.quantize:
        if settings.implementation == "generic" or settings.device not in (None, "cpu"):
            subject = "--quantize" if settings.quantize else "A GGUF file"
            flag = "--implementation generic" if settings.implementation == "generic" else f"--device {settings.device}"
            raise DraftmeshError(f"{subject} needs the fast path on a CPU; leave {flag} out.")
        return load_cpu_model(files, settings)
    device = settings.device or default_device()
    reason = "--implementation generic was given."
    if settings.implementation != "generic":
        try:
            return _load_fast_model(files, settings, device)
        except UnsupportedModelError as error:
            if settings.implementation == "fast":
                raise
            reason = str(error)
    if missing := next((package for package in ("torch", "transformers") if not find_spec(package)), None):
        raise DraftmeshError(f"{reason} The generic path needs {missing}; install draftmesh as 'draftmesh[worker]'.")
    log.info("using the generic model path, which is exact only up to rounding", reason=reason)
    # torch and transformers take seconds to import and hundreds of megabytes. The CPU kernels need neither.
    from draftmesh.services.worker.runners.generic import load_generic_model

    return load_generic_model(files.path, settings, device)


def _load_fast_model(files: ModelFiles, settings: EngineSettings, device: str) -> Model:
    if device == "cpu":
        return load_cpu_model(files, settings)
    if device.partition(":")[0] != "cuda":
        raise UnsupportedModelError(f"The fast path has no kernels for the device {device!r}.")
    if settings.implementation != "fast":
        raise UnsupportedModelError("The CUDA kernels are experimental; --implementation fast turns them on.")
    try:
        from draftmesh.services.worker.runners.cuda.loading import load_cuda_model
    except ModuleNotFoundError as error:
        raise UnsupportedModelError(f"The CUDA kernels need {error.name}; install a CUDA build of torch.") from None
    return load_cuda_model(files, settings, device)
