import argparse
import inspect
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, trainers

from draftmesh.services.ingest.tokenizing import PIECE_CHARS, tokenize
from draftmesh.shared.model_files import open_model

SOURCE_CODE = inspect.getsource(argparse)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return open_model(str(smollm)).tokenizer(control_tokens=False)


def tokenized(documents, tokenizer):
    """The ids of each document, and the length of the longest run."""
    result, longest = [[]], 0
    for run in tokenize(documents, tokenizer):
        longest = max(longest, len(run))
        if run:
            result[-1] += run
        else:
            result.append([])
    return result[:-1], longest


def soup(parts, seed):
    return "".join(random.Random(seed).choices(parts, k=20_000))


def test_pieces_give_the_ids_of_whole_documents(tokenizer):
    texts = [
        SOURCE_CODE,
        "",
        soup(["the", " ", "  ", "\n", "\n\n", "'s", "1234", "é", "e\u0301", "🙂", "<|im_start|>", "_", "."], 1),
        soup(["数据", "模型", "很", "快", "。"], 2),
        soup(["0", "17", ",", "],["], 3),
        *(f"short {n}" for n in range(5000)),
    ]
    in_blocks = ([text[start : start + 999] for start in range(0, len(text), 999)] for text in texts)
    whole = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    assert tokenized(in_blocks, tokenizer)[0] == whole
    assert tokenizer.token_to_id("<|im_start|>") not in whole[2]


def test_a_tokenizer_that_prepends_a_space_gets_no_extra_ones():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.train_from_iterator(SOURCE_CODE.split(), trainers.BpeTrainer(vocab_size=500, show_progress=False))
    text = " ".join(SOURCE_CODE.split())
    assert tokenized([[text]], tokenizer)[0] == [tokenizer.encode(text).ids]


def test_an_endless_word_is_still_cut_and_loses_nothing(tokenizer):
    text = "a" * 100_000
    (ids,), longest = tokenized([[text]], tokenizer)
    assert longest <= PIECE_CHARS
    assert tokenizer.decode(ids) == text
