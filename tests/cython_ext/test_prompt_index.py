import random

import pytest

from draftmesh.cython_ext.draft.sources.prompt_index import PromptIndex
from tests.cython_ext.drafting_reference import ids, prompt_matches, random_text


@pytest.mark.parametrize("alphabet", [2, 3, 12, 60])
@pytest.mark.parametrize("seed", range(3))
def test_matches_and_counts_agree_with_brute_force_as_the_text_grows(seed, alphabet):
    rng = random.Random(seed)
    whole = random_text(rng, 330, alphabet)
    whole += whole[20:310] + random_text(rng, 60, alphabet, [whole])  # A repeat longer than the longest match.
    index, text = PromptIndex(), []
    while len(text) < len(whole):
        piece = whole[len(text) :][: rng.randint(1, 12)]
        index.extend(ids(piece))
        text += piece
        for context in (text, random_text(rng, rng.randint(0, 6), alphabet, [text])):
            assert index.matches(ids(context)) == prompt_matches(text, context)


def test_a_long_run_of_one_token():
    index = PromptIndex()
    index.extend(ids([7] * 100_000))
    assert index.matches(ids([7] * 1000))[0] == (256, 100_000 - 256, 1, [(7, 100_000 - 256)])
