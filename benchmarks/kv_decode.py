"""Decoding KV events, against `msgpack.unpackb` plus flattening: python -m benchmarks.kv_decode

The two take turns on the same payload. The baseline checks nothing, and the garbage collector is off, which favours it.

On a shared Zen 4 core, bigram events decode 5.9 times as fast for one large event, and 4.7 for one page an event. Flat
events decode 3.9 and 2.1 times as fast.
"""

import random
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import cyclopts
import msgpack

from draftmesh.cython_ext.kv.events import decode_batch

VOCAB = 151_936
PAGE = 16
# Events in a batch, and pages in an event.
LAYOUTS = {"one merged event": (1, 256), "16 pages an event": (16, 16), "one page an event": (256, 1)}


def payload_of(events: int, pages: int, bigram: bool, rng: random.Random) -> bytes:
    def event() -> list[object]:
        tokens = [rng.randrange(VOCAB) for _ in range(pages * PAGE + bigram)]
        parent, *hashes = (rng.getrandbits(64) - 2**63 for _ in range(pages + 1))
        return ["BlockStored", hashes, parent, list(pairwise(tokens)) if bigram else tokens, PAGE, None, "GPU"]

    return msgpack.packb([1750000000.0, [event() for _ in range(events)], 0])


def baseline(payload: bytes) -> list[list[int]]:
    listings = (event[3] for event in msgpack.unpackb(payload)[1])
    return [[ids[0][0], *[pair[1] for pair in ids]] if isinstance(ids[0], list) else ids for ids in listings]


def cpu_seconds(decode: Callable[[bytes], object], payloads: list[bytes]) -> float:
    return sum(timeit.timeit(partial(decode, payload), timer=time.process_time, number=1) for payload in payloads)


def main(*, rounds: int = 21, batches: int = 32) -> None:
    """Each round decodes `batches` different payloads, so that the processor cannot learn their integer widths."""
    rng = random.Random(0)
    print(f"{'':28}{'baseline':>9}{'ours':>7}  ns per token; medians of {rounds} rounds")
    for bigram in (True, False):
        for name, (events, pages) in LAYOUTS.items():
            payloads = [payload_of(events, pages, bigram, rng) for _ in range(batches)]
            assert [event.tokens.tolist() for event in decode_batch(payloads[0]).events] == baseline(payloads[0])
            times = [(cpu_seconds(baseline, payloads), cpu_seconds(decode_batch, payloads)) for _ in range(rounds)]
            scale = 1e9 / (batches * events * pages * PAGE)
            theirs, ours = (statistics.median(column) * scale for column in zip(*times, strict=True))
            ratio = statistics.median(slow / fast for slow, fast in times)
            print(f"{'bigram' if bigram else 'flat':8}{name:20}{theirs:9.1f}{ours:7.1f}{ratio:7.1f}x")


if __name__ == "__main__":
    cyclopts.run(main)
