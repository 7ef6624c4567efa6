"""The KV-event decoder must agree with the oracle on every payload."""

from pathlib import Path

import numpy as np

from draftmesh.cli.kv_decode import normalised
from tests.cython_ext import kv_events_reference as reference


def seeds(folder: Path) -> list[bytes]:
    return reference.PAYLOADS


def check(data: bytes) -> bool:
    # `bytes` ends in a spare zero, which would hide a read of one byte too many.
    decoded = normalised(np.frombuffer(data, np.uint8).copy())
    expected = reference.decode(data)
    assert expected is None or repr(decoded) == repr(expected), (decoded, expected)  # As text, NaN equals NaN.
    return "events" in decoded
