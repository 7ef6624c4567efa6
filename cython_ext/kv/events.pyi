from array import array
from typing import final

from typing_extensions import Buffer

from draftmesh.errors import DraftmeshError

class BatchError(DraftmeshError):
    kind: str  # "bad_msgpack" or "bad_batch"
    def __init__(self, kind: str, message: str) -> None: ...

@final
class Stored:
    hashes: array[int]  # uint64
    tokens: array[int]  # uint32; N bigrams give N + 1
    bigram: bool
    block_size: int
    parent: int | None
    lora_id: int | None
    group_idx: int | None
    medium: str | None
    lora_name: str | None
    cache_salt: str | None
    spec_kind: str | None
    ownership: str | None
    locality: str | None
    extra_keys: list[list[object] | None] | None

@final
class Removed:
    hashes: array[int]  # uint64
    group_idx: int | None
    medium: str | None
    ownership: str | None
    locality: str | None

@final
class Cleared: ...

@final
class Unknown:
    tag: str

@final
class Malformed:
    kind: str  # "bad_event", "missing_field", "bad_pair", "bad_token", "bad_hash" or "bad_field"

@final
class Batch:
    ts: float
    dp_rank: int | None
    events: list[Stored | Removed | Cleared | Unknown | Malformed]

def decode_batch(payload: Buffer) -> Batch: ...
