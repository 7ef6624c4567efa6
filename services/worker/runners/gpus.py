"""Which GPUs there are, and whether a worker takes one."""

import ctypes
import warnings
from importlib.metadata import version
from importlib.util import find_spec

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.runners.cpu.loading import runs_on_cpu_kernels
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()


def gpu_count() -> int:
    """Counts the GPUs by asking the driver, which works without torch and with a driver that is too old for torch."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def is_quantized(files: ModelFiles, settings: EngineSettings) -> bool:
    return files.gguf_tensors is not None or bool(settings.quantize)


def expects_gpu(files: ModelFiles, settings: EngineSettings) -> bool:
    """Whether `device_for` is likely to choose a GPU. It does not import torch, whose memory is never given back."""
    if settings.device:
        return settings.device.startswith("cuda")
    if is_quantized(files, settings) and settings.implementation != "fast":
        return False
    return bool(gpu_count() and find_spec("torch") and not version("torch").endswith("+cpu"))


def device_for(files: ModelFiles, settings: EngineSettings) -> str:
    if settings.device or not gpu_count():
        return settings.device or "cpu"
    if is_quantized(files, settings) and settings.implementation != "fast":
        log.info("using the CPU; --implementation fast runs quantized weights on the GPU, with experimental kernels")
        return "cpu"
    if find_spec("torch"):
        import torch

        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            is_usable = torch.cuda.is_available()
        if is_usable and settings.implementation == "auto" and (reason := _why_only_on_cpu(files)):
            log.warning("using the CPU, because the generic path cannot run this model on the GPU", reason=reason)
            return "cpu"
        if is_usable:
            return "cuda"
        if torch.version.cuda:
            cause = "".join(f" {str(each.message).partition('. ')[0]}." for each in complaints[:1])
            raise DraftmeshError(
                f"There is a GPU, but torch for CUDA {torch.version.cuda} cannot use it.{cause} "
                "Update NVIDIA's driver, install torch for an older CUDA, or give --device cpu."
            )
    log.warning(
        "using the CPU, because the GPU needs a CUDA build of torch; "
        "install draftmesh as 'draftmesh[worker]', or take the image `worker-cuda`"
    )
    return "cpu"


def _why_only_on_cpu(files: ModelFiles) -> str | None:
    """Returns the reason why the generic path cannot run a model that the CPU kernels can, or None."""
    if not runs_on_cpu_kernels(files):
        return None
    if not find_spec("transformers"):
        return "It needs transformers; install draftmesh as 'draftmesh[worker]'."
    from draftmesh.services.worker.runners.generic import require_generic_support

    try:
        require_generic_support(files.path)
    except UnsupportedModelError as error:
        return str(error)
    return None


def devices_of(workers: int, files: ModelFiles, settings: EngineSettings) -> list[str | None]:
    """Returns the --device for each of several workers on this machine."""
    if workers < 2 or not (device := device_for(files, settings)).startswith("cuda"):
        return [settings.device] * workers
    gpus = [f"cuda:{index}" for index in range(gpu_count() or 1)] if device == "cuda" else [device]
    if workers > len(gpus) and not settings.kv_cache_gb:
        raise DraftmeshError(
            f"{workers} workers would share {', '.join(gpus)}, and the first worker on a GPU takes all of its memory; "
            "lower --workers, or give each a --kv-cache-gb."
        )
    return [gpus[index % len(gpus)] for index in range(workers)]
