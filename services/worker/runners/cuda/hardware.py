"""What the kernels need to know about the GPU."""

import functools
from typing import Any

import torch


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """Returns the shared memory that one program may use. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return 1 << 30
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the field.
    return int(properties.shared_memory_per_block_optin)
