from array import array
from collections.abc import Sequence

from typing_extensions import Buffer

def root_key(name: str, seed: str = "") -> int:
    """Where the chains of a model, or of a LoRA adapter, start."""

def block_keys(
    token_ids: Sequence[int] | Buffer, root: int, block_size: int, cache_salt: str | None = None
) -> array[int]:
    """A uint64 for each whole block of a prompt."""
