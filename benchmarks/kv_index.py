"""Block keys, event rate, memory and scoring of the block index, on Linux: python -m benchmarks.kv_index

On a shared Zen 4 core, the keys of 4,096 tokens take 36 µs, and a block takes 114 bytes with 1M blocks over 100 pods.
Scoring 4,096 tokens takes 35 µs if one pod holds them and 147 if all do; with cold CPU caches, 150 and 953.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

import cyclopts
import msgpack
import numpy as np

from draftmesh.cython_ext.kv.block_index import BlockIndex, Source
from draftmesh.cython_ext.kv.block_keys import block_keys, root_key
from draftmesh.cython_ext.kv.events import decode_batch
from tests.cython_ext.block_reference import reference_keys

BLOCK = 16
PROMPT_TOKENS = 4096
PROMPT_BLOCKS = PROMPT_TOKENS // BLOCK
VOCABULARY = 150_000


def prompt(seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(VOCABULARY, size=PROMPT_TOKENS + 1).tolist()  # Bigrams need 1 more.


def page_hashes(seed: int, page_size: int) -> list[int]:
    return np.random.default_rng([seed, 1]).integers(2**63, size=PROMPT_TOKENS // page_size).tolist()


def stores(seed: int, page_size: int, bigram: bool = False, event_tokens: int = PROMPT_TOKENS) -> bytes:
    tokens, hashes, pages = prompt(seed), page_hashes(seed, page_size), event_tokens // page_size
    positions = [tokens[i : i + 2] for i in range(PROMPT_TOKENS)] if bigram else tokens
    events = [
        {
            "type": "BlockStored",
            "block_hashes": hashes[i : i + pages],
            "parent_block_hash": hashes[i - 1] if i else None,
            "token_ids": positions[i * page_size : (i + pages) * page_size],
            "block_size": page_size,
            "medium": "GPU",
        }
        for i in range(0, len(hashes), pages)
    ]
    return msgpack.packb([0.0, events, 0])


def removal(seed: int, page_size: int) -> bytes:
    return msgpack.packb([0.0, [{"type": "BlockRemoved", "block_hashes": page_hashes(seed, page_size)[::-1]}], 0])


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def times_us(call: Callable[[], object], count: int, before: Callable[[], object] = lambda: None) -> Iterator[float]:
    for _ in range(count):
        before()
        start = time.perf_counter()
        call()
        yield (time.perf_counter() - start) * 1e6


def feed(index: BlockIndex, sources: list[Source], payloads: list[bytes]) -> float:
    """Applies the payloads to the sources in turn, and returns the blocks per CPU-second."""
    start = time.process_time()
    for i, payload in enumerate(payloads):
        index.apply(sources[i % len(sources)], decode_batch(payload))
    return len(payloads) * PROMPT_BLOCKS / (time.process_time() - start)


def report_keys() -> None:
    tokens = prompt(0)[:-1]
    if list(block_keys(tokens, root_key("m"), BLOCK)) != reference_keys(tokens, "m", BLOCK):
        raise RuntimeError("The keys differ from the reference's.")
    ours = statistics.median(times_us(lambda: block_keys(tokens, root_key("m"), BLOCK), 500))
    python = statistics.median(times_us(lambda: reference_keys(tokens, "m", BLOCK), 30))
    print(f"Keys of a list of {PROMPT_TOKENS:,} tokens: {ours:.0f} µs; cbor2 {python:.0f} µs; {python / ours:.0f}x")


def score_with_sets(held: list[set[int]], tokens: list[int]) -> list[int]:
    keys = block_keys(tokens, root_key("m"), BLOCK)
    return [len(list(takewhile(pod.__contains__, keys))) for pod in held]


def report_scoring(index: BlockIndex, held: list[set[int]], seed: int) -> None:
    tokens = prompt(seed)[:-1]
    sweep = np.zeros(128 << 20, np.uint8)  # Writing it empties the CPU's caches.
    warm = statistics.median(times_us(lambda: index.score("m", tokens), 500))
    cold = statistics.median(times_us(lambda: index.score("m", tokens), 30, lambda: np.add(sweep, 1, out=sweep)))
    holders = sum(score == PROMPT_BLOCKS for score in index.score("m", tokens).values())
    sets = statistics.median(times_us(lambda: score_with_sets(held, tokens), 50))
    print(f"Scoring a prompt that {holders} hold: {warm:.0f} µs, {cold:.0f} with cold caches; Python sets {sets:.0f}")


def report_large_index(pods: int, blocks: int, page_size: int) -> None:
    """Fills each pod with prompt 0 and prompts of its own, and then replaces the latter one by one."""
    own = (-(-blocks // (pods * PROMPT_BLOCKS)) - 1) * pods
    payloads = [stores(0, page_size)] * pods + [stores(1 + i, page_size) for i in range(own)]
    churn = []
    for start in range(1, own, pods):
        churn += [removal(start + i, page_size) for i in range(pods)]
        churn += [stores(own + start + i, page_size) for i in range(pods)]
    before = resident_bytes()
    index = BlockIndex(BLOCK, max_bytes=1 << 40)
    sources = [index.add_source(f"pod-{i}", 0, "m") for i in range(pods)]
    for name, batches in ("Filling", payloads), ("Removing and storing", churn):
        rate = feed(index, sources, batches)
        print(
            f"{name}: {rate:,.0f} blocks per CPU-second; {index.blocks:,} blocks over {pods} pods; "
            f"{(resident_bytes() - before) / index.blocks:.0f} resident and "
            f"{index.used_bytes / index.blocks:.0f} counted bytes a block"
        )
    held = [set(index.keys(source)) for source in sources]
    report_scoring(index, held, 2 * own)
    report_scoring(index, held, 0)


def report_shapes() -> None:
    print("| Page size | Shape | Tokens an event | Decode and apply, blocks per CPU-second | msgpack.unpackb alone |")
    print("|---" * 5 + "|")
    for page_size, event_tokens in (16, PROMPT_TOKENS), (16, 16), (64, PROMPT_TOKENS), (1, PROMPT_TOKENS):
        for bigram in False, True:
            payloads = [stores(seed, page_size, bigram, event_tokens) for seed in range(200)]
            index = BlockIndex(BLOCK)
            rate = feed(index, [index.add_source(f"pod-{i}", 0, "m") for i in range(5)], payloads)
            start = time.process_time()
            for payload in payloads:
                msgpack.unpackb(payload)
            unpacked = index.blocks / (time.process_time() - start)
            print(
                f"| {page_size} | {'bigram' if bigram else 'flat'} | {event_tokens} | {rate:,.0f} | {unpacked:,.0f} |"
            )


def main(*, pods: int = 100, blocks: int = 1_000_000, page_size: int = 16) -> None:
    """`page_size` is the large index's page size, and must divide 4,096."""
    report_large_index(pods, blocks, page_size)  # This runs first, since freed memory would hide its growth.
    report_keys()
    report_shapes()


if __name__ == "__main__":
    cyclopts.run(main)
