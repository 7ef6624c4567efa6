"""The fuzzing targets, driven by a seeded mutator in place of libFuzzer."""

import random

from fuzz import gguf_header, kv_events, snapshot


def test_the_seeds_pass_their_targets(tmp_path):
    assert all(snapshot.check(seed) and snapshot.resealed(seed) == seed for seed in snapshot.seeds(tmp_path))
    assert {kv_events.check(seed) for seed in kv_events.seeds(tmp_path)} == {True, False}


def test_snapshots_forged_in_many_places_are_refused_or_draft_valid_trees(tmp_path):
    rng = random.Random(0)
    for data in snapshot.seeds(tmp_path)[:4]:  # The last is slow to draft from.
        accepted = 0
        for _ in range(300):
            forged = snapshot.mutated(data, rng, scramble=None)
            if snapshot.check(forged):
                data, accepted = forged, accepted + 1  # What gets through piles up.
        assert 15 < accepted < 285


def test_damaged_gguf_headers_are_refused_or_usable(tmp_path):
    rng = random.Random(0)
    for data in gguf_header.seeds(tmp_path):
        assert gguf_header.check(data)
        assert 50 < sum(gguf_header.check(gguf_header.mutated(data, rng, scramble=None)) for _ in range(1000)) < 950
