"""The format in `cli/kv_decode.py`, in plain Python over `msgpack`: the oracle for the decoder."""

import json
from pathlib import Path

import msgpack

VECTORS = [json.loads(line) for line in Path(__file__).with_name("kv_event_vectors.jsonl").read_text().splitlines()]
PAYLOADS = [bytes.fromhex(vector["payload_hex"]) for vector in VECTORS]

STORED_SLOTS = ["type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"]
STORED_SLOTS += ["lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"]
REMOVED_SLOTS = ["type", "block_hashes", "medium", "group_idx"]


class Fault(Exception):
    pass


def require(condition, kind):
    if not condition:
        raise Fault(kind)


def string_keyed(pairs):
    return {key: value for key, value in pairs if type(key) is str}


def decode(payload):
    """The normalised form, or None where `msgpack` gives up: very deep nesting, or an invalid timestamp extension."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(payload)
    try:
        unpacker.skip()
    except msgpack.StackError:
        return None
    except (msgpack.OutOfData, ValueError):
        return {"error": "bad_msgpack"}
    if unpacker.tell() != len(payload):
        return {"error": "bad_msgpack"}
    try:
        batch = msgpack.unpackb(
            payload,
            strict_map_key=False,
            object_pairs_hook=string_keyed,
            unicode_errors="surrogateescape",
            ext_hook=lambda code, data: object(),
        )
    except ValueError:
        return None
    if type(batch) is not list or len(batch) < 2:
        return {"error": "bad_batch"}
    ts, events, rank = [*batch, None][:3]
    if type(ts) not in (int, float) or type(events) is not list or not (rank is None or type(rank) is int):
        return {"error": "bad_batch"}
    return {"ts": float(ts), "dp_rank": rank, "events": [event_or_error(event) for event in events]}


def event_or_error(raw):
    try:
        require(type(raw) in (list, dict) and raw, "bad_event")
        tag = text(raw[0] if type(raw) is list else raw.get("type"), "bad_event")
        if tag == "BlockStored":
            return stored(raw)
        if tag == "BlockRemoved":
            return removed(raw)
        return {"type": "cleared"} if tag == "AllBlocksCleared" else {"type": "unknown", "tag": tag}
    except Fault as fault:
        return {"error": str(fault)}


def stored(fields):
    if type(fields) is list:
        fields = dict(zip(STORED_SLOTS, fields, strict=False))
        if type(fields.get("lora_name")) is dict:
            fields["cache_salt"] = fields.pop("lora_name").get("cache_salt")
    require(fields.keys() >= {"block_hashes", "token_ids", "block_size"}, "missing_field")
    parent = fields.get("parent_block_hash")
    return {
        "type": "stored",
        "hashes": hashes(fields),
        "parent": None if parent is None else reduced(parent),
        **tokens(array(fields["token_ids"])),
        "block_size": natural(fields["block_size"]),
        **options(fields, lora_id=natural, lora_name=text, cache_salt=text),
        **options(fields, medium=text, group_idx=natural, ownership=text, locality=text),
        **options({"spec_kind": fields.get("kv_cache_spec_kind")}, spec_kind=text),
        **options(fields, extra_keys=extra_keys),
    }


def removed(fields):
    if type(fields) is list:
        fields = dict(zip(REMOVED_SLOTS, fields, strict=False))
    require("block_hashes" in fields, "missing_field")
    return {
        "type": "removed",
        "hashes": hashes(fields),
        **options(fields, medium=text, group_idx=natural, ownership=text, locality=text),
    }


def options(fields, **checks):
    return {name: check(fields[name]) for name, check in checks.items() if fields.get(name) is not None}


def hashes(fields):
    return [reduced(value) for value in array(fields["block_hashes"])]


def reduced(value):
    require(type(value) is int or (type(value) is bytes and value), "bad_hash")
    return (value if type(value) is int else int.from_bytes(value, "big")) % 2**64


def tokens(elements):
    if not elements or type(elements[0]) is not list:
        return {"tokens": [token(element) for element in elements], "bigram": False}
    flat = []
    for pair in elements:
        require(type(pair) is list and len(pair) >= 2, "bad_pair")
        flat += [token(pair[1])] if flat else [token(pair[0]), token(pair[1])]
    return {"tokens": flat, "bigram": True}


def token(value):
    require(type(value) is int and 0 <= value < 2**32, "bad_token")
    return value


def array(value):
    require(type(value) is list, "bad_field")
    return value


def natural(value):
    require(type(value) is int and value >= 0, "bad_field")
    return value


def text(value, kind="bad_field"):
    require(type(value) is str and not any("\udc80" <= letter <= "\udcff" for letter in value), kind)
    return value


def extra_keys(pages):
    return [None if page is None else [extra_key(key, 3) for key in array(page)] for page in array(pages)]


def extra_key(value, depth):
    if type(value) is list:
        require(depth <= 8, "bad_field")
        return [extra_key(item, depth + 1) for item in value]
    if type(value) is bytes:
        return {"hex": value.hex()}
    return value if value is None or type(value) in (bool, int, float) else text(value)
