"""Drafting with trained heads: whose head runs, swapping it, and heads that were made to do harm."""

from dataclasses import replace

import numpy as np
import pytest

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.trained_head import TrainedHead
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.head_arrays import check_arrays
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.heads import SIGNATURE, head_arrays, random_head
from tests.harness.models import output_of, run_engine

SETTINGS = EngineSettings(fixed_draft=True, draft_tokens=8, kv_cache_gb=0.05, max_batch_tokens=1024, threads=1)
HEAD = SOURCES.index("head")
ARRAYS = head_arrays(SIGNATURE)


@pytest.fixture(scope="module")
def files(tiny_chat_model):
    return open_model(str(tiny_chat_model))


def head_of(files, token_ids, change=lambda arrays: {}):
    file = random_head(model_signature(files))
    arrays = file.arrays | {"token_ids": np.array(token_ids, np.int32)}
    return TrainedHead(replace(file, arrays=arrays | change(arrays)), SETTINGS)


def request(seed=0, **fields):
    sampling = Sampling(temperature=seed % 2)
    return GenerateRequest(prompt_ids=[5, seed], max_tokens=20, seed=seed, ignore_eos=True, sampling=sampling, **fields)


def drafted_by_heads(engine):
    """Returns a dictionary that fills with the tokens that heads draft for each tenant."""
    tokens, draft = {}, engine.speculator.draft

    def spy(sequences, *rest):
        trees = draft(sequences, *rest)
        for sequence, tree in zip(sequences, trees, strict=True):
            own = {token for token, source in zip(tree.tokens, tree.sources, strict=True) if source == HEAD}
            tokens.setdefault(sequence.request.tenant, set()).update(own)
        return trees

    engine.speculator.draft = spy
    return tokens


@pytest.mark.parametrize("shares", [False, True])
def test_a_request_drafts_only_from_its_tenants_head_or_a_shared_one(files, shares):
    engine, ranges = load_engine(files, SETTINGS), {"ann": range(40), "bob": range(50, 90), "eve": range(100, 140)}
    heads = {tenant: head_of(files, ids) for tenant, ids in ranges.items()}
    shared = heads.pop("eve")
    engine.speculator.use_heads(HeadSet(heads, shared if shares else None))
    tokens = drafted_by_heads(engine)
    # One head has more requests than fit into one of its passes.
    requests = [request(seed, tenant=tenant) for seed, tenant in enumerate(["bob", "eve", *["ann"] * 60, "bob"])]
    frames = run_engine(engine, requests)
    for tenant, ids in ranges.items():
        assert tokens[tenant] <= set(ids)
        assert bool(tokens[tenant]) == (shares or tenant != "eve")
    plain = run_engine(load_engine(files, replace(SETTINGS, draft_tokens=0)), requests)
    assert list(map(output_of, frames)) == list(map(output_of, plain))


def test_a_running_request_stops_using_a_head_at_once_and_takes_up_the_next(files):
    engine = load_engine(files, SETTINGS)
    tokens = drafted_by_heads(engine)
    engine.add(engine.admit(request(), lambda _: None))
    for ids in range(40), range(50, 90), ():
        engine.speculator.use_heads(HeadSet(shared=head_of(files, ids) if ids else None))
        tokens.clear()
        for _ in range(4):
            engine.step()
        assert tokens[""] <= set(ids)
        assert bool(tokens[""]) == bool(ids)


def test_a_node_has_the_same_logits_in_any_pass(files):
    runner, rng = head_of(files, range(40)).runner, np.random.default_rng(0)
    hidden, tokens = rng.standard_normal((70, 2, 72), np.float32), rng.integers(41, size=70).tolist()
    roots = list(runner.run_roots(hidden, tokens))
    children = list(runner.run_children([node for _, node in roots], tokens[::-1]))
    for row in 0, 23, 24, 48, 69:
        [(logits, node)] = runner.run_roots(hidden[row : row + 1], [tokens[row]])
        assert np.array_equal(logits, roots[row][0])
        assert np.array_equal(next(runner.run_children([node], [tokens[69 - row]]))[0], children[row][0])


@pytest.mark.parametrize("scale", [0, 65504])
def test_extreme_weights_change_no_output(files, scale):
    def extreme(arrays):
        changed = {name: array.copy() for name, array in arrays.items() if array.dtype != np.int32}
        for array in changed.values():
            (array.reshape(-1, 18).view("<f2")[:, 0] if array.dtype == np.uint8 else array)[...] = scale
        return changed

    engine, requests = load_engine(files, SETTINGS), [request(0), request(1)]
    engine.speculator.use_heads(HeadSet(shared=head_of(files, range(40), extreme)))
    plain = run_engine(load_engine(files, replace(SETTINGS, draft_tokens=0)), requests)
    assert list(map(output_of, run_engine(engine, requests))) == list(map(output_of, plain))
    assert engine.speculator.model_budget.passes


def test_a_head_that_reads_other_layers_is_refused(files):
    proposer = load_engine(files, SETTINGS).speculator.head_proposer
    with pytest.raises(DraftmeshError, match=r"reads the layers \(0, -1\), and this worker keeps \(1, -1\)"):
        proposer.load(random_head(model_signature(files), hidden_layers=(0, -1)), SETTINGS)


def with_scale(blocks, scale):
    blocks = blocks.copy()
    blocks.reshape(-1, 18).view("<f2")[-1, 0] = scale
    return blocks


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({name: None}, f"lacks .* '{name}'") for name in ARRAYS),
        *(({name: ARRAYS[name][..., :-1]}, "must be") for name in ARRAYS),
        ({"more": ARRAYS["mean"]}, "unknown array 'more'"),
        ({"mean": ARRAYS["mean"].astype(np.float32)}, "'mean' must be float16"),
        ({"lens": with_scale(ARRAYS["lens"], np.nan)}, "'lens' has values that are not finite"),
        ({"down": ARRAYS["down"][:, :31]}, "width must be a positive multiple of 32"),
        ({"down": ARRAYS["down"][:0]}, "blocks must be a positive"),
        *(({"token_ids": np.arange(first, first + 40, dtype=np.int32)}, "below the model's 100") for first in (-1, 61)),
        ({"token_ids": np.zeros(40, np.int32)}, "must be distinct"),
    ],
)
def test_arrays_that_the_kernels_could_not_read_are_refused(change, cause):
    arrays = {name: array for name, array in (ARRAYS | change).items() if array is not None}
    with pytest.raises(ValueError, match=cause):
        check_arrays(arrays, hidden_size=SIGNATURE.hidden_size, layers=2, vocab_size=SIGNATURE.vocab_size)
