"""What the kernels need to know about the card."""

import functools

import torch


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """The shared memory that one program may have. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return 1 << 30
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)
