import random
import struct
from collections import Counter

import msgpack
import pytest

from draftmesh.cli.kv_decode import normalised
from draftmesh.cython_ext.kv.events import decode_batch
from tests.cython_ext import kv_events_reference as reference
from tests.cython_ext.kv_events_reference import PAYLOADS, STORED_SLOTS, VECTORS
from tests.harness.usage import traced

CLEARED = ["AllBlocksCleared"]
KEYS = [*STORED_SLOTS, "cache_salt", "ownership", "locality", "session_id", 7]
ODD_VALUES = [None, True, 0, 1, -1, -33, 127, 128, 2**16, 2**32 - 1, 2**32, 2**63, 2**64 - 1, -(2**63), 1.5, "", "GPU"]
ODD_VALUES += ["é" * 20, "BlockStored", "BlockRemoved", b"", b"\x01", bytes(range(32)), msgpack.ExtType(3, b"abcd")]
ODD_VALUES += [[], [1], [1, 2], [[1, 2]], [None, ["salt", ["image", 3]]], {}, {"cache_salt": "s"}, {"cache_salt": 1}]


def packed(value, rng):
    """`value` in msgpack, with each integer and length in any width that holds it."""

    def header(number, forms):
        for lead, code in rng.sample(forms, len(forms)):
            low = -(1 << 8 * struct.calcsize(code) - 1) if code.islower() else 0
            if low <= number < low + (1 << 8 * struct.calcsize(code)):
                return struct.pack(f">B{code}", lead, number)
        raise AssertionError(number)

    plain = rng.random() < 0.6
    if type(value) is list:
        head = msgpack.Packer().pack_array_header(len(value)) if plain else header(len(value), [(220, "H"), (221, "I")])
        return head + b"".join(packed(item, rng) for item in value)
    if type(value) is dict:
        head = msgpack.Packer().pack_map_header(len(value)) if plain else header(len(value), [(222, "H"), (223, "I")])
        return head + b"".join(packed(part, rng) for pair in rng.sample([*value.items()], len(value)) for part in pair)
    if type(value) is int and not plain:
        return header(value, list(enumerate("BHIQbhiq", 0xCC)))
    if type(value) is str and not plain:
        return header(len(value.encode()), list(enumerate("BHI", 0xD9))) + value.encode()
    if type(value) is bytes and not plain:
        return header(len(value), list(enumerate("BHI", 0xC4))) + value
    return msgpack.packb(value)


def with_other_values(value, rng):
    if rng.random() < 0.02:
        return rng.choice(ODD_VALUES)
    if type(value) is list:
        kept = [with_other_values(item, rng) for item in value if rng.random() > 0.01]
        return kept + rng.choices(ODD_VALUES, k=rng.randint(1, 5) * (rng.random() < 0.05))
    if type(value) is dict:
        kept = {key: with_other_values(item, rng) for key, item in value.items() if rng.random() > 0.03}
        return kept | {rng.choice(KEYS): rng.choice(ODD_VALUES)}
    return value


def with_other_bytes(payload, rng):
    at = rng.randrange(len(payload))
    return payload[:at] + rng.randbytes(rng.choice([0, 1, 1, 1])) + payload[at + rng.choice([0, 1, 1, 1, 9]) :]


def events_of(*raw_events):
    """The normalised events of a batch of these, each already in msgpack."""
    head = b"\x92\x00" + msgpack.Packer().pack_array_header(len(raw_events))
    return normalised(head + b"".join(raw_events))["events"]


def stored(**fields):
    return msgpack.packb({"type": "BlockStored", "block_hashes": [7], "token_ids": [1], "block_size": 1} | fields)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_vectors(vector):
    payload = bytes.fromhex(vector["payload_hex"])
    assert normalised(payload) == reference.decode(payload) == vector["expect"]


def test_mutated_payloads_decode_as_the_oracle_does():
    rng = random.Random(0)
    batches = [msgpack.unpackb(data) for data, case in zip(PAYLOADS, VECTORS, strict=True) if "ts" in case["expect"]]
    outcomes = Counter()
    for _ in range(6000):
        payload = packed(with_other_values(rng.choice(batches), rng), rng)
        if rng.random() < 0.4:
            payload = with_other_bytes(payload, rng)
        decoded, expected = normalised(payload), reference.decode(payload)
        if expected is not None:
            assert repr(decoded) == repr(expected), payload.hex()  # As text, NaN equals NaN.
            outcomes.update(part.get("type") or part["error"] for part in decoded.get("events", [decoded]))
    assert len(outcomes) == 12, "four types of event and eight kinds of error"
    assert min(outcomes.values()) >= 20, outcomes


def test_a_payload_cut_anywhere_or_followed_by_more_is_not_msgpack():
    for payload, vector in zip(PAYLOADS, VECTORS, strict=True):
        if vector["expect"].get("error") != "bad_msgpack":
            for broken in [*(payload[:size] for size in range(len(payload))), payload + b"\xc0"]:
                assert normalised(broken) == {"error": "bad_msgpack"}


@pytest.mark.parametrize("header", ["dd", "df", "db", "c6", "c9"])
@pytest.mark.parametrize("before", [b"", b"\x92\x00", b"\x92\x00\x91", b"\x92\x00\x91\x92\xacBlockRemoved"])
def test_a_declared_length_allocates_nothing(before, header):
    decoded, peak = traced(lambda: normalised(before + bytes.fromhex(header + "ffffffff") * 9))
    assert decoded == {"error": "bad_msgpack"}
    assert peak < 100_000


def test_nesting_of_any_depth_is_skipped_or_costs_only_its_event():
    deep = b"\x91" * 1_000_000 + b"\xc0"
    ignored, read = (stored(**{key: "DEEP"}).replace(b"\xa4DEEP", deep) for key in ("new", "extra_keys"))
    assert events_of(ignored, read, deep) == [*events_of(stored()), {"error": "bad_field"}, {"error": "bad_event"}]


def test_extra_keys_have_a_budget_for_the_batch():
    half = stored(extra_keys=[None] * 2**19)
    events = events_of(half, half, stored(extra_keys=[None]), stored())
    assert [event.get("error") for event in events] == [None, None, "bad_field", None]


def test_text_must_be_utf8_only_where_it_is_read():
    events = [stored(medium="??"), stored(type="??"), stored(session_id="??")]
    decoded = events_of(*(event.replace(b"??", b"\xff\xfe") for event in events))
    assert [event.get("error") for event in decoded] == ["bad_field", "bad_event", None]


def test_tokens_and_hashes_take_only_their_typed_buffers():
    count = 100_000
    pairs = [[token, token + 1] for token in range(count)]
    payload = b"\x92\x00\x91" + stored(token_ids=pairs, block_hashes=list(range(-count, 0)))
    batch, peak = traced(lambda: decode_batch(payload))
    (event,) = batch.events
    assert (event.tokens.typecode, event.hashes.typecode) == ("I", "Q")
    assert event.tokens.tolist() == list(range(count + 1))
    assert peak < 12.1 * count


def test_a_flood_of_faulty_events_takes_a_pointer_each():
    payload = msgpack.packb([0, [[]] * 100_000 + [CLEARED]])
    batch, peak = traced(lambda: decode_batch(payload))
    assert len(batch.events) == 100_001
    assert peak < 10 * len(payload)
