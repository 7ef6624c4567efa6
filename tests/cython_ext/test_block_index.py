import json
from pathlib import Path

import msgpack
import pytest

from draftmesh.cython_ext.kv.block_index import BlockIndex
from draftmesh.cython_ext.kv.events import decode_batch
from draftmesh.errors import DraftmeshError
from tests.cython_ext.block_reference import reference_keys

LINES = (Path(__file__).parent / "kv_event_vectors.jsonl").read_text().splitlines()
VECTORS = [vector for vector in map(json.loads, LINES) if "index" in vector]
OFFLOADS = list(map(json.loads, (Path(__file__).parent / "kv_scores.jsonl").read_text().splitlines()))
PROMPT = list(range(1, 11))


def stored(hashes, tokens, parent=None, page_size=2, **fields):
    required = {"block_hashes": hashes, "token_ids": tokens, "block_size": page_size}
    return {"type": "BlockStored", "parent_block_hash": parent} | required | fields


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes} | fields


class Pod:
    def __init__(self, index=None, name="pod", rank=0, model="m", **options):
        self.index = index or BlockIndex(2)
        self.source = self.index.add_source(name, rank, model, **options)

    def send(self, *events):
        self.index.apply(self.source, decode_batch(msgpack.packb([0.0, events])))
        return self

    def score(self, **options):
        return self.index.score("m", PROMPT, **options).get(self.source.pod, 0)


@pytest.mark.parametrize("case", OFFLOADS, ids=lambda case: case["id"])
def test_offloading_to_the_cpu(case):
    pod = Pod(BlockIndex(16)).send(*case["events"])
    assert pod.index.score("m", case["token_ids"]).get("pod", 0) == pytest.approx(case["expected"])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("gone", "score"), [("GPU", 1.6), ("CPU", 2)])
def test_one_hash_names_a_page_on_each_tier(order, gone, score):
    stores = stored([1, 2], PROMPT[:4], medium="GPU"), stored([2], PROMPT[:4], page_size=4, medium="CPU")
    pod = Pod().send(*stores[::order], removed(1, 2, medium=gone))
    assert (pod.score(), pod.index.skips) == (pytest.approx(score), {})
    assert pod.send(stored([3], PROMPT[4:6], parent=2)).score() == pytest.approx(score + 1)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_vector(vector):
    index = BlockIndex(vector["index"]["block_size"])
    source = index.add_source("pod", 0, "m")
    index.apply(source, decode_batch(bytes.fromhex(vector["payload_hex"])))
    assert index.keys(source) == vector["index"]["keys"]


def test_each_key_weighs_as_its_best_tier_until_the_first_miss():
    pod = Pod().send(stored([1, 2, 3, 4, 5], PROMPT), stored([2, 3], [], medium="CPU_PINNED"), removed(3, 4))
    assert (pod.score(), pod.source.blocks) == (2.8, 4)


@pytest.mark.parametrize(
    ("weights", "medium", "score"),
    [({}, "gpu", 1), ({}, "CPU", 0.8), ({}, "DISK", 0.5), ({"Disk": 0.1}, "DISK", 0.1), ({"cpu": 0.4}, "NEW", 0.25)],
)
def test_tier_weights(weights, medium, score):
    assert Pod(BlockIndex(2, tier_weights=weights)).send(stored([1], [1, 2], medium=medium)).score() == score


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 0}, "block size"),
        ({"block_size": 2**40}, "block size"),
        ({"max_bytes": 0}, "memory cap"),
        ({"tier_weights": {"disk": float("nan")}}, "above 0"),
        ({"tier_weights": {"disk": 0.8}}, "below cpu's"),
        ({"tier_weights": {str(i): 0.1 for i in range(13)}}, "At most 14"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(DraftmeshError, match=message):
        BlockIndex(**settings)


def test_a_removal_affects_only_its_medium_and_group():
    pod = Pod().send(stored([1], [1, 2], group_idx=0), stored([1], [1, 2], group_idx=1))
    assert pod.send(removed(1, medium="CPU"), removed(1, group_idx=2), removed(1, 99, group_idx=0)).score() == 1
    assert pod.send(removed(1, group_idx=1, locality="REMOTE"), removed(1, group_idx=1, ownership="x")).score() == 1
    assert pod.send(removed(1, group_idx=1)).score() == 0


def test_ranks_have_their_own_caches_and_a_pod_scores_as_its_best():
    index = BlockIndex(2)
    first = Pod(index, rank=0).send(stored([1], [1, 2]), stored([1], [], medium="CPU"))
    second = Pod(index, rank=1).send(stored([2], [3, 4], parent=1), stored([1, 2, 3], PROMPT[:6]))
    Pod(index, "other", model="n").send(stored([1], [1, 2]))
    assert (index.score("m", PROMPT), index.skips) == ({"pod": 3}, {"unknown_parent": 1})
    assert second.send({"type": "AllBlocksCleared"}).score() == 1
    index.drop(first.source)
    assert (index.score("m", PROMPT), index.score("n", PROMPT), index.blocks) == ({}, {"other": 1}, 1)
    with pytest.raises(ValueError, match="was dropped"):
        first.send(stored([1], [1, 2]))


@pytest.mark.parametrize(("count_duplicates", "removals"), [(False, 1), (True, 3)])
def test_duplicates(count_duplicates, removals):
    pod = Pod(count_duplicates=count_duplicates).send(*[stored([1], [1, 2])] * 3)
    assert [pod.send(removed(1)).score() for _ in range(removals)] == [1] * (removals - 1) + [0]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"parent": 0}, "unknown_parent"),
        ({"page_size": 1}, "length_mismatch"),
        ({"page_size": 0}, "length_mismatch"),
        ({"page_size": 2**63 + 2}, "length_mismatch"),
        ({"ownership": "kvcr"}, "ownership"),
        ({"locality": "REMOTE"}, "remote"),
        ({"kv_cache_spec_kind": "sliding_window"}, "spec_kind"),
        ({"lora_id": 3}, "unnamed_lora"),
        ({"extra_keys": [[["image", 0]], None]}, "extra_keys"),
        ({"extra_keys": [["salt", b"digest"], None]}, "extra_keys"),
    ],
)
def test_skipped_stores(fields, reason):
    index = Pod().send(stored([1, 2], [1, 2, 3, 4], **fields)).index
    assert (index.pages, index.skips) == (0, {reason: 1})


def test_a_chain_stops_at_a_page_with_another_extra_key():
    pod = Pod().send(stored([1, 2, 3], PROMPT[:6], extra_keys=[None, ["image"], None]), stored([4], [7, 8], parent=3))
    assert (pod.score(), pod.index.skips) == (1, {"extra_keys": 1, "unknown_parent": 1})


@pytest.mark.parametrize(("lora", "salt"), [(None, "s"), ("sql", None), ("sql", "s"), ("sql", "sql")])
def test_vllms_salt_and_adapter_reach_blocks_that_later_events_complete(lora, salt):
    pod = Pod(BlockIndex(4, seed="42")).send(
        stored([0], [1, 2], lora_name=lora, extra_keys=[[key for key in (lora, salt) if key]]),
        stored([1, 2, 3], PROMPT[2:8], parent=0, lora_name=lora, extra_keys=[lora and [lora]] * 3),
    )
    assert pod.index.keys(pod.source) == sorted(reference_keys(PROMPT, lora or "m", 4, "42", salt))
    assert (pod.score(lora_name=lora, cache_salt=salt), pod.score()) == (2, 0)


def test_a_partial_page_is_continued():
    pod = Pod(BlockIndex(4)).send(stored([1], [1, 2, 3], page_size=3), stored([2], PROMPT[3:9], 1, page_size=6))
    assert pod.score() == 2


def test_a_removed_page_is_no_parent_but_brings_its_blocks_back():
    pod = Pod(BlockIndex(4)).send(stored([1, 2], [1, 2, 3, 4]), removed(1))
    pod.send(stored([3], [5, 6], parent=1), stored([1], [], medium="CPU"))
    assert (pod.source.blocks, pod.index.skips) == (0, {"unknown_parent": 1})
    assert pod.send(stored([1], [1, 2])).score() == 1


def test_a_hash_with_new_contents_invents_nothing():
    pod = Pod(BlockIndex(4)).send(stored([1, 2], [1, 2, 3, 4]), stored([1, 3], [9, 9, 5, 6]))
    assert (pod.source.blocks, pod.index.skips) == (1, {"hash_conflict": 1})
    pod.send(removed(1), stored([1, 3], [9, 9, 5, 6]), removed(2))
    assert pod.index.keys(pod.source) == reference_keys([9, 9, 5, 6], "m", 4)
    assert pod.send(removed(1)).source.blocks == 0


def test_mediums_and_groups_are_bounded():
    pod = Pod().send(*(stored([1], [1, 2], group_idx=group) for group in range(33)))
    assert pod.send(*(removed(1, group_idx=group) for group in range(31))).score() == 1
    assert (pod.send(removed(1, group_idx=31)).score(), pod.index.skips) == (0, {"too_many_tiers": 1})


def test_evictions_make_room_in_a_full_index():
    pod = Pod(BlockIndex(2, max_bytes=4000)).send(*(stored([i], [i, i]) for i in range(100)))
    assert pod.send(stored([100], [1, 2])).score() == 0
    assert pod.send(removed(0), stored([101], [1, 2])).score() == 1


def test_counters():
    pod = Pod().send(stored([1, 2], [1, 2, 3, 4]), stored([3], [[1, 2], [2, 3]]), 7, ["New"], removed(2, 99))
    pod.score()
    index = pod.index
    seen = [("stored", "flat"), ("stored", "bigram"), ("removed", "none"), ("unknown", "none")]
    assert dict(index.events) == dict.fromkeys(seen, 1) | {("cleared", "none"): 0}
    assert index.errors == {"bad_event": 1}
    assert (index.admissions, index.evictions, index.blocks, index.pages) == (2, 2, 1, 2)
    assert (index.lookups, index.lookup_blocks, index.lookup_hits) == (1, 5, 1)
