"""Which GPUs there are, and whether a worker takes one."""

import ctypes
import warnings
from importlib.util import find_spec

import structlog

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files.base import ModelFiles

log = structlog.get_logger()


def card_count() -> int:
    """By the driver itself, which answers without torch, and also if it is too old for torch."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def is_quantized(files: ModelFiles, settings: EngineSettings) -> bool:
    return files.gguf_tensors is not None or bool(settings.quantize)


def device_for(files: ModelFiles, settings: EngineSettings) -> str:
    if settings.device or not card_count():
        return settings.device or "cpu"
    if is_quantized(files, settings) and settings.implementation != "fast":
        log.info("using the CPU; --implementation fast runs quantized weights on the GPU, with experimental kernels")
        return "cpu"
    if find_spec("torch"):
        import torch

        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            if torch.cuda.is_available():
                return "cuda"
        if torch.version.cuda:
            cause = "".join(f" {str(each.message).partition('. ')[0]}." for each in complaints[:1])
            raise DraftmeshError(
                f"There is a GPU, but torch for CUDA {torch.version.cuda} cannot use it.{cause} "
                "Update NVIDIA's driver, install torch for an older CUDA, or give --device cpu."
            )
    log.warning("using the CPU, because the GPU needs a CUDA build of torch; install draftmesh as 'draftmesh[worker]'")
    return "cpu"


def devices_of(workers: int, files: ModelFiles, settings: EngineSettings) -> list[str | None]:
    """The --device of each of several workers on this machine."""
    if workers < 2 or not (device := device_for(files, settings)).startswith("cuda"):
        return [settings.device] * workers
    cards = [f"cuda:{index}" for index in range(card_count() or 1)] if device == "cuda" else [device]
    if workers > len(cards) and not settings.kv_cache_gb:
        raise DraftmeshError(
            f"{workers} workers would share {', '.join(cards)}, and the first on a card takes all of its memory; "
            "lower --workers, or give each a --kv-cache-gb."
        )
    return [cards[index % len(cards)] for index in range(workers)]
