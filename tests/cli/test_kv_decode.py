import json
import subprocess
import sys

import msgpack
import pytest

from tests.cython_ext.kv_events_reference import VECTORS

EMPTY = {"ts": 5.0, "dp_rank": None, "events": []}
BAD = {"error": "bad_msgpack"}


def kv_decode(data):
    done = subprocess.run([sys.executable, "-m", "draftmesh", "kv-decode"], input=data, capture_output=True, check=True)
    assert done.stderr == b""
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_vector():
    lines = "".join(vector["payload_hex"] + "\n" for vector in VECTORS)
    assert kv_decode(lines.encode()) == [vector["expect"] for vector in VECTORS]


def test_every_line_gets_one_line():
    answers = [
        (b"\xef\xbb\xbf920590\r\n", EMPTY),
        (b"\n", BAD),
        (b"not hex\n", BAD),
        (b"92059\n", BAD),
        (b"\xff\xfe\x00\xe2\n", BAD),
        (b"92\x0c\xe2\x80\xa805\n", BAD),
        (b" 92 05 90\t\n", EMPTY),
        (msgpack.packb([float("nan"), []]).hex().upper().encode() + b"\n", EMPTY | {"ts": None}),
        (b"920590", EMPTY),
    ]
    assert kv_decode(b"".join(line for line, _ in answers)) == [answer for _, answer in answers]


@pytest.mark.parametrize(("data", "answers"), [(b"", []), (b"\xef", [BAD])])
def test_the_shortest_inputs(data, answers):
    assert kv_decode(data) == answers
