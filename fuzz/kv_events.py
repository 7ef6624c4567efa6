"""The KV-event decoder must agree with the oracle on every payload."""

import random
from collections.abc import Callable
from pathlib import Path

import msgpack
import numpy as np

from draftmesh.cli.kv_decode import normalised
from tests.cython_ext import kv_events_reference as reference


def seeds(folder: Path) -> list[bytes]:
    return reference.PAYLOADS


def mutated(data: bytes, rng: random.Random, scramble: Callable[[bytes], bytes]) -> bytes:
    """Changes one value in the decoded batch and encodes it again, so that the msgpack framing stays valid."""

    def changed(value: object) -> object:
        if isinstance(value, list | dict) and value and rng.random() < 0.9:
            place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value[place] = changed(value[place])
            return value
        if isinstance(value, bytes):
            return scramble(value)
        scrambled = scramble(msgpack.packb(value))
        try:
            return msgpack.unpackb(scrambled)
        except ValueError:
            return scrambled

    try:
        batch = msgpack.unpackb(data)
        batch[1] = changed(batch[1])
        return msgpack.packb(batch)
    except (ValueError, TypeError, LookupError):  # The input was not a valid batch.
        return scramble(data)


def check(data: bytes) -> bool:
    # The payload is copied into an array because `bytes` ends in a spare zero, which would hide a read of one byte too
    # many.
    decoded = normalised(np.frombuffer(data, np.uint8).copy())
    expected = reference.decode(data)
    assert expected is None or repr(decoded) == repr(expected), (decoded, expected)  # As text, NaN equals NaN.
    return "events" in decoded
