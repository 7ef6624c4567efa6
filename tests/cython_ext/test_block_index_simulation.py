"""The index against a simulated engine, compared after every step."""

import random
from itertools import takewhile

import msgpack
import pytest

from draftmesh.cython_ext.kv.block_index import BlockIndex
from draftmesh.cython_ext.kv.events import decode_batch
from tests.cython_ext.block_reference import RadixCache, reference_keys

WEIGHTS = {"GPU": 1.0, "CPU_PINNED": 0.8, "DISK": 0.5}


def steps(cache, rng, mediums, any_order, count):
    """Yields events, with the prompts so far. A small vocabulary makes pages that differ only in lookahead."""
    longest = max(4 * cache.page_size, 5 * cache.block_size)
    prompts = [(salt, []) for salt in (None, "a", "b")]
    for _ in range(count):
        medium = rng.choice(mediums)
        if not cache.tiers or rng.random() < 0.55:
            salt, tokens = rng.choice(prompts)
            if rng.random() < 0.7:
                tokens = tokens[: rng.randrange(0, longest, rng.choice([1, cache.page_size, cache.block_size]))]
                tokens += rng.choices([7, 300, 70000], k=rng.randint(0, longest + 1 - len(tokens)))
                prompts.append((salt, tokens))
            yield cache.insert(salt, tokens, medium, rng.choice([1, 3, 1000])), prompts
        elif any_order:
            pages = rng.sample(list(cache.tiers), min(len(cache.tiers), rng.choice([1, 4, 1 + len(cache.tiers) // 4])))
            yield cache.evict(pages, medium), prompts
        else:
            events = []
            for _ in range(rng.randint(1, 1 + 20 // cache.page_size)):
                events += cache.evict([page for page in cache.leaves() if rng.random() < 0.4], medium)
            yield events, prompts


def apply(index, source, events):
    index.apply(source, decode_batch(msgpack.packb([0.0, events])))


def true_score(held, salt, tokens, block_size, page_size):
    """A page is loaded whole, so a block within one counts as the last block within that page does."""
    keys = dict(enumerate(reference_keys(tokens, "m", block_size, salt=salt)))
    last = (max(i, (i * block_size // page_size + 1) * page_size // block_size - 1) for i in keys)
    return sum(takewhile(bool, (held.get(keys.get(i)) for i in last)))


@pytest.mark.parametrize("any_order", [False, True], ids=["leaves", "any-order"])
@pytest.mark.parametrize("mediums", [["GPU"], list(WEIGHTS)], ids=["gpu", "tiers"])
@pytest.mark.parametrize("bigram", [False, True], ids=["flat", "bigram"])
@pytest.mark.parametrize(("page_size", "block_size"), [(1, 16), (16, 16), (24, 16), (64, 16), (1, 1), (3, 7)])
def test_exactly_the_true_blocks_are_held(page_size, block_size, bigram, mediums, any_order):
    rng = random.Random(f"{page_size} {block_size} {bigram} {mediums} {any_order}")
    cache, index = RadixCache(page_size, bigram, block_size), BlockIndex(block_size)
    source = index.add_source("pod", 0, "m")
    for events, prompts in steps(cache, rng, mediums, any_order, 150):
        apply(index, source, events)
        held = cache.true_blocks(WEIGHTS)
        assert index.keys(source) == sorted(held)
        assert (index.blocks, index.pages) == (len(held), len(cache.tiers))
        for salt, tokens in rng.sample(prompts, 3):
            score = true_score(held, salt, tokens, block_size, page_size)
            assert index.score("m", tokens, cache_salt=salt) == ({"pod": pytest.approx(score)} if score else {})
    assert index.admissions > 30
    assert not index.skips
    assert not index.errors
    for medium in mediums:
        apply(index, source, cache.evict(list(cache.tiers), medium))
    assert (index.keys(source), index.used_bytes) == ([], 0)


@pytest.mark.parametrize("max_bytes", [1, 1500, 2200, 3500])
@pytest.mark.parametrize("page_size", [1, 16, 24, 64])
def test_a_full_index_invents_nothing(page_size, max_bytes):
    rng = random.Random(page_size * max_bytes)
    cache, index = RadixCache(page_size, True, 4), BlockIndex(4, max_bytes=max_bytes)
    source = index.add_source("pod", 0, "m", count_duplicates=True)
    for events, prompts in steps(cache, rng, list(WEIGHTS), True, 200):
        apply(index, source, events)
        held = cache.true_blocks(WEIGHTS)
        assert set(index.keys(source)) <= set(held)
        assert index.used_bytes <= max_bytes
        salt, tokens = rng.choice(prompts)
        assert (
            index.score("m", tokens, cache_salt=salt).get("pod", 0)
            <= true_score(held, salt, tokens, 4, page_size) + 1e-9
        )
    assert index.skips["memory_cap"]
    assert index.admissions or max_bytes < 2000
    index.clear(source)
    assert index.used_bytes == 0
