"""The torch device that a worker runs on, and its memory."""

import torch

from draftmesh.errors import DraftmeshError

_HEADROOM = 0.08  # This share of a GPU's memory is left free for kernel code, CUDA graphs and the allocator's waste.


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).device
    except Exception as error:  # Each of torch's backends raises a type of its own.
        raise DraftmeshError(f"Cannot use --device {name}: {first_line(error)}") from None


def spare_gb(device: torch.device, reserved_bytes: int = 0) -> float | None:
    """Returns the GiB that a GPU has free for the KV cache, or None on other devices.

    `reserved_bytes` will be allocated later, so they do not count as free.
    """
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0.0, free - reserved_bytes - _HEADROOM * total) / 2**30
