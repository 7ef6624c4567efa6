"""A worker's start: the files that it expects, its remembered step cost, and a page pool that grows with use."""

import os
from types import SimpleNamespace

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.app import load_worker
from draftmesh.services.worker.draft.step_cost import StepCost
from draftmesh.services.worker.engine.page_pool import PagePool
from draftmesh.services.worker.engine.remembered_cost import remembered_cost
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.wire import GenerateRequest

CURVE = {1: 0.03, 4: 0.04, 16: 0.1, 32: 0.2}


@pytest.fixture
def start(tmp_path):
    """Starts on a machine whose passes take as long as `curve` says. Returns the cost, and whether it was measured."""

    def start(curve=CURVE, key="model"):
        measured, runner = [], SimpleNamespace(vocab_size=100, time_pass=lambda batch: curve[len(batch.tokens)])
        cost = remembered_cost(runner, lambda: measured.append(1) or StepCost(curve, 1e-6), tmp_path, key)
        return cost.curve, bool(measured)

    return start


def test_a_cost_is_measured_again_only_if_it_no_longer_holds(start):
    assert start() == (CURVE, True)
    assert start() == start(CURVE | {1: 0.033}) == (CURVE, False)
    assert start(key="other") == (CURVE, True)
    for changed in CURVE | {16: 0.2}, CURVE | {16: 0.2, 1: 0.015}:
        assert start(changed) == (changed, True)


@pytest.mark.parametrize("damage", [b"", b'{"version":2}', b'{"version":1,"curve":[[2,1]],"pair_s":1}', b"\xff", None])
def test_a_damaged_or_old_note_is_replaced(start, tmp_path, damage):
    start()
    [note] = tmp_path.iterdir()
    os.utime(note, (0, 0)) if damage is None else note.write_bytes(damage)
    assert [start(), start()] == [(CURVE, True), (CURVE, False)]


def serve(pool, token, pages):
    """Runs a prompt through the pool. Returns its pages, and how many of its tokens were cached."""
    sequence = Sequence(GenerateRequest(prompt_ids=[token] * pages * PAGE_SIZE, max_tokens=1), None, None)
    pool.take_prefix(sequence)
    cached = sequence.cached
    pool.resize(sequence, len(sequence.tokens))
    sequence.cached, used = len(sequence.tokens), list(sequence.pages)
    pool.share(sequence)
    pool.release(sequence)
    return used, cached


def test_prefixes_fill_a_large_cache_only_as_far_as_requests_are_long():
    pool = PagePool(10**12, prefix_pages=100)
    assert max(max(serve(pool, token, 5)[0]) for token in range(200)) == 99
    assert not any(serve(pool, token, 200)[1] for token in range(1000, 1008))
    assert all(serve(pool, token, 200)[1] == 199 * PAGE_SIZE for token in range(1007, 1000, -1))
    assert max(max(serve(pool, token, 5)[0]) for token in range(2000, 2400)) == 1599
    assert pool.available == 10**12


@pytest.mark.parametrize(("flag", "part"), [("weights_id", "weights"), ("tokenizer_fingerprint", "tokenizer")])
def test_a_worker_refuses_other_files_than_it_was_told_to_expect(tiny_chat_model, tmp_path, flag, part):
    with pytest.raises(DraftmeshError, match=f"The {part} in .* changed: the mesh expects 0123"):
        load_worker(WorkerSettings(model=str(tiny_chat_model), data_dir=str(tmp_path), **{flag: "0123"}))
