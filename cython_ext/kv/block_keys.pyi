from array import array
from collections.abc import Sequence

from typing_extensions import Buffer

def root_key(name: str, seed: str = "") -> int:
    """Returns the key that is the parent of every first block of a model or a LoRA adapter."""

def block_keys(
    token_ids: Sequence[int] | Buffer, root: int, block_size: int, cache_salt: str | None = None
) -> array[int]:
    """Returns the uint64 key of each whole block of a prompt."""
