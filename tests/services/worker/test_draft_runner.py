"""A draft model that is rounded as it loads."""

import random

import gguf
import numpy as np
import pytest

from draftmesh.services.worker.draft.proposers import DraftModel
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.select import load_draft_model
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.sequence import Sequence
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights.base import Weight
from draftmesh.services.worker.weights.quantizing import in_four_bits, quantized
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest
from tests.harness.families import family_model
from tests.harness.models import load, prefilled_logits, random_tokens

WIDE = {"hidden_size": 256, "vocab_size": 1000, "initializer_range": 0.02}


def rounded(folder):
    return load_draft_model(open_model(str(folder)), EngineSettings(device="cpu", threads=1))


@pytest.mark.parametrize("stored", ["F32", "F16", "Q8_0"])
def test_four_bits_are_read_by_gguf_and_closer_than_its_own(stored):
    values = np.random.default_rng(0).standard_t(6, (301, 96)).astype(np.float16 if stored == "F16" else np.float32)
    values[7] = 0
    weight = quantized(Weight.of(values), stored) if stored == "Q8_0" else Weight.of(values)
    exact, kind = weight.values().astype(np.float32), gguf.GGMLQuantizationType.Q4_0
    ours, theirs = (
        ((gguf.dequantize(blocks, kind) - exact) ** 2).sum(1)
        for blocks in (in_four_bits(weight).blocks, gguf.quantize(exact, kind))
    )
    assert (ours <= 1.005 * theirs).all()
    assert ours.sum() < 0.95 * theirs.sum()


def test_a_matrix_that_is_small_enough_or_of_odd_width_stays_as_it_is():
    for weight in quantized(Weight.of(np.ones((2, 32), np.float32)), "Q4_0"), Weight.of(np.ones((2, 40), np.float32)):
        assert in_four_bits(weight) is weight


@pytest.mark.parametrize(("family", "tied"), [("smollm3", True), ("smollm3", False), ("qwen3_moe", False)])
def test_a_rounded_model_is_close_and_scores_any_first_part_of_its_vocabulary(tiny_model, family, tied):
    folder = family_model(tiny_model, family, tie_word_embeddings=tied, **WIDE)
    runner, tokens, batch = rounded(folder), random_tokens(random.Random(0), 12), Batch(1)
    batch.add([0], 0, tokens, outputs=len(tokens))
    first = runner.run_for(batch, 300).logits
    whole, exact, scored = runner.run(batch).logits, prefilled_logits(load(folder), tokens), runner.whole_parts(300)
    assert 0.01 < np.linalg.norm(whole - exact) / np.linalg.norm(exact) < 0.25
    assert np.array_equal(first[:, :scored], whole[:, :scored])
    assert 300 <= scored < 400
    assert not first[:, scored:].any()


def test_each_request_gets_the_vocabulary_that_its_own_text_needs(tiny_model):
    proposer, asked = DraftModel(rounded(family_model(tiny_model, "smollm3", **WIDE))), {}
    for prompt in [3, 4] * 50 + [990], [3, 700] * 50:
        request = GenerateRequest(prompt_ids=prompt, max_tokens=8)
        asked[sequence := Sequence(request, Sampler(request), lambda _: None)] = [(), (5,)]
        assert proposer.rows(sequence, asked[sequence]) == len(prompt) + 1
    assert [len(row.values) for row in proposer.logits(asked)] == [384, 384, 768, 768]
