"""Recent responses, which `previous_response_id` and `item_reference` refer to."""

import hashlib
from collections.abc import Sequence

from cachetools import TTLCache

MAX_BYTES = 64 << 20
MAX_AGE_S = 24 * 3600
_DIGEST_BYTES = 16
_ENTRY_BYTES = 512  # What a cache entry takes beside its value.


class ResponseMemory:
    """One tenant's memory, which lives only in this process. When it is full, the least recently used entries go.

    An item is stored under the digest of its JSON, and an id maps to the digests of its items. So the turns of a
    conversation share their items, although each turn can be continued without the ones before it.
    """

    def __init__(self) -> None:
        self._entries: TTLCache[str | bytes, bytes] = TTLCache(MAX_BYTES, MAX_AGE_S, getsizeof=_size_bytes)

    def put(self, name: str, items: Sequence[bytes]) -> None:
        """`name` is the id of an item, or of a response whose input and output are `items`."""
        digests = [hashlib.sha256(item).digest()[:_DIGEST_BYTES] for item in items]
        for digest, item in zip(digests, items, strict=True):
            self._entries[digest] = item
        self._entries[name] = b"".join(digests)

    def get(self, name: str) -> list[bytes] | None:
        """Returns None if `name` is unknown, or if any of its items has been forgotten."""
        try:
            digests = self._entries[name]
            return [self._entries[digests[i : i + _DIGEST_BYTES]] for i in range(0, len(digests), _DIGEST_BYTES)]
        except KeyError:
            return None


def _size_bytes(value: bytes) -> int:
    return _ENTRY_BYTES + len(value)
