"""A GGUF's tokenizer against the tokenizer.json that it was converted from, and against SentencePiece's rule."""

import random
from pathlib import Path

import pytest

from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.model_files import open_model
from tests.harness.gguf import tokenizer_metadata, write_gguf

TEXTS = [
    Path(__file__).read_text(encoding="utf-8"),
    "In 1999, 3.14159 wasn't  enough:\t\u00bd \u0663\u0663 \u4e16\u754c \U0001f600\r\n\r\n   x ",
    "<|im_start|>user\nhi<|im_end|>",
]


def test_a_gguf_tokenizes_as_its_source_and_shares_its_corpora(smollm, tmp_path):
    source = open_model(str(smollm))
    files = open_model(str(write_gguf(tmp_path / "m.gguf", tokenizer_metadata(smollm, padding=5))))
    assert files.tokenizer_fingerprint == source.tokenizer_fingerprint
    assert files.chat_template() == source.chat_template()
    assert files.named_tokens["eos_token"] == "<|im_end|>"
    assert files.end_token_ids >= source.end_token_ids
    for control_tokens in True, False:
        ours, theirs = files.tokenizer(control_tokens=control_tokens), source.tokenizer(control_tokens=control_tokens)
        for text in TEXTS:
            assert ours.encode(text).ids == theirs.encode(text).ids
            assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text


def test_sentencepiece_joins_the_best_pair_first(tmp_path):
    rng = random.Random(0)
    pieces = sorted({*"ab\u2581", *("".join(rng.choices("ab\u2581", k=rng.randint(2, 4))) for _ in range(60))})
    scores = dict(zip(pieces, map(float, rng.sample(range(-500, 0), len(pieces))), strict=True))
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": special + pieces,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.scores": [0.0] * len(special) + list(scores.values()),
    }
    tokenizer = open_model(str(write_gguf(tmp_path / "m.gguf", metadata))).tokenizer(control_tokens=False)
    assert tokenizer.encode("\u00e9").tokens == ["<s>", "\u2581", "<0xC3>", "<0xA9>"]
    for _ in range(200):
        text = " ".join("".join(rng.sample("ab", rng.randint(1, 2))) for _ in range(6))
        parts = list("\u2581" + text.replace(" ", "\u2581"))
        while pairs := [
            (-scores[pair], i) for i in range(len(parts) - 1) if (pair := parts[i] + parts[i + 1]) in scores
        ]:
            i = min(pairs)[1]
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        assert tokenizer.encode(text).tokens == ["<s>", *parts]
        assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.ggml.pre": "chameleon"}, "the pre-tokenizer 'chameleon'"),
        ({"tokenizer.ggml.pre": None}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, "of the kind 'bert'"),
        ({"tokenizer.ggml.token_type": [1]}, "types for only 1"),
    ],
)
def test_a_tokenizer_is_never_guessed(tiny_chat_model, tmp_path, changes, cause):
    path = write_gguf(tmp_path / "m.gguf", tokenizer_metadata(tiny_chat_model) | changes)
    with pytest.raises(DraftmeshError, match=cause):
        open_model(str(path)).tokenizer(control_tokens=True)
