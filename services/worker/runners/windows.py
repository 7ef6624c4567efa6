"""Which layers of a transformers model attend to a sliding window.

Only the mask is reliable: some models do not pass the window to their attention function, and config keys vary.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

_PROBE = "draftmesh-window-probe"


def _window_as_mask(*, local_size: int | None = None, **_: Any) -> Tensor:
    return torch.full((1, 1, 1, 1), local_size or 0)


def _note_window(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    module.mask_window = None if attention_mask is None else int(attention_mask.flatten()[0]) or None
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1]), None


transformers.AttentionInterface.register(_PROBE, _note_window)
transformers.AttentionMaskInterface.register(_PROBE, _window_as_mask)


def note_windows(network: Any) -> None:
    """Sets `mask_window` on each attention module.

    The caller must set the network's attention function afterwards, because this leaves the probe in its place.
    """
    network.set_attn_implementation(_PROBE)
    with torch.inference_mode():
        network(torch.tensor([[1]], device=network.device), use_cache=False)


def windowed(attention: Callable[..., tuple[Tensor, None]]) -> Callable[..., tuple[Tensor, None]]:
    return lambda module, *tensors, **options: attention(
        module, *tensors, **options | {"sliding_window": module.mask_window}
    )
