"""`draftmesh kv-decode`: KV-event payloads as JSON. docs/reference/kv-events.md defines the output."""

import signal
import sys

import msgspec

from draftmesh.cython_ext.kv.events import BatchError, Cleared, Malformed, Removed, Stored, Unknown, decode_batch

_REMOVED_OPTIONS = ("medium", "group_idx", "ownership", "locality")
_STORED_OPTIONS = ("lora_id", "lora_name", "cache_salt", *_REMOVED_OPTIONS, "spec_kind", "extra_keys")


def kv_decode() -> None:
    """Read one KV-event payload per line of standard input, in hexadecimal, and print a line of JSON for each."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    for line in sys.stdin.buffer:
        try:
            payload = bytes.fromhex(line.decode("utf-8-sig"))
        except ValueError:
            payload = b""  # A line that is not hexadecimal gets the same error as a blank line.
        sys.stdout.buffer.write(msgspec.json.encode(normalised(payload)) + b"\n")
        sys.stdout.buffer.flush()


def normalised(payload: bytes) -> dict[str, object]:
    try:
        batch = decode_batch(payload)
    except BatchError as error:
        return {"error": error.kind}
    return {"ts": batch.ts, "dp_rank": batch.dp_rank, "events": [_event(event) for event in batch.events]}


def _event(event: Stored | Removed | Cleared | Unknown | Malformed) -> dict[str, object]:
    match event:
        case Stored():
            return {
                "type": "stored",
                "hashes": event.hashes.tolist(),
                "parent": event.parent,
                "tokens": event.tokens.tolist(),
                "bigram": event.bigram,
                "block_size": event.block_size,
                **_options(event, _STORED_OPTIONS),
            }
        case Removed():
            return {"type": "removed", "hashes": event.hashes.tolist(), **_options(event, _REMOVED_OPTIONS)}
        case Cleared():
            return {"type": "cleared"}
        case Unknown():
            return {"type": "unknown", "tag": event.tag}
        case Malformed():
            return {"error": event.kind}


def _options(event: Stored | Removed, names: tuple[str, ...]) -> dict[str, object]:
    return {name: _with_hex(value) for name in names if (value := getattr(event, name)) is not None}


def _with_hex(value: object) -> object:
    if isinstance(value, list):
        return [_with_hex(item) for item in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value
