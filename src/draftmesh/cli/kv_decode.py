"""`draftmesh kv-decode`: KV-event payloads as JSON. This defines what the decoder accepts, and the output.

A batch is the array `[ts, events, dp_rank]`: a time in Unix seconds, an array, and an integer that may be nil or left
out.

An event is an array that begins with its tag, or a map with the tag under `type`. One batch may mix the two. Keys may
come in any order and integers in any width. Unknown keys and further elements are ignored, in the batch too. An
optional field that is nil counts as absent, and of a repeated key the last counts.

The tags `BlockStored`, `BlockRemoved` and `AllBlocksCleared` become the `type`s `stored`, `removed` and `cleared`, and
any other `unknown`. The JSON leaves out an absent field, except `parent`. In the table, the numbers are a field's
slots in a stored and a removed event's array, and a star marks a required field.

    Map key              Stored  Removed  Type                                   In the JSON
    block_hashes         1*      1*       One hash per page                      hashes
    parent_block_hash    2                A hash, 0 too. Nil starts a prompt     parent
    token_ids            3*               Tokens, or pairs of them               tokens and bigram
    block_size           4*               Integer: positions in a page           block_size
    lora_id              5                Integer                                lora_id
    medium               6       2        String: the tier                       medium
    lora_name            7                String                                 lora_name
    cache_salt           7                String; in the slot, a map of this key cache_salt
    extra_keys           8                For each page, nil or an array of keys extra_keys, bytes as {"hex": "..."}
    group_idx            9       3        Integer                                group_idx
    kv_cache_spec_kind   10               String                                 spec_kind
    ownership, locality  In maps only     String                                 The same names

A hash becomes an unsigned 64-bit number, as in llm-d: an integer modulo 2^64, or a byte string's last eight bytes,
big-endian. With EAGLE, SGLang sends overlapping pairs of tokens. N pairs give N + 1 tokens, of which the last is
lookahead, and the index drops it. `extra_keys` may nest 8 arrays deep, and hold 1,048,576 values in a batch.

A fault gives `{"error": kind}` in place of the batch or of one event, and the exit code is still 0.

    Kind           Replaces   Cause
    bad_msgpack    The batch  The payload is not exactly one msgpack value
    bad_batch      The batch  It is not an array of two or more elements, or one of the first three has the wrong type
    bad_event      The event  It is neither an array nor a map, or its tag is not a UTF-8 string
    missing_field  The event  A required field is not there
    bad_pair       The event  Among pairs, an element is not an array of two or more
    bad_token      The event  A token is not an integer from 0 to 2^32 - 1
    bad_hash       The event  A hash is neither an integer nor a non-empty byte string
    bad_field      The event  Another field has the wrong type, is negative, or passes a limit
"""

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
