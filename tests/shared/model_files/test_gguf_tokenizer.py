"""A GGUF's tokenizer against the tokenizer.json that it was converted from, and against SentencePiece's rule."""

import random
from pathlib import Path

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Message
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.gguf_names import model_names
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


@pytest.mark.parametrize(
    ("pre", "words", "adds_bos"),
    [
        ("llama-bpe", "We|'LL| pay| |123|45| for| getName|(x|);\n|/a| | b", True),
        ("qwen2", "We|'LL| pay| |1|2|3|4|5| for| getName|(x|);\n|/a| | b", False),
        ("tekken", "We|'LL| pay| |1|2|3|4|5| for| get|Name|(x|);\n/|a| | b", True),
        ("smollm", "We|'|LL| pay| |1|2|3|4|5| for| getName|(|x|);|\n|/|a| | b", False),
    ],
)
def test_each_family_splits_words_in_its_own_way(tiny_chat_model, tmp_path, pre, words, adds_bos):
    metadata = tokenizer_metadata(tiny_chat_model, pre) | {"tokenizer.ggml.bos_token_id": 0}
    tokenizer = open_model(str(write_gguf(tmp_path / "m.gguf", metadata))).tokenizer(control_tokens=False)
    text = words.replace("|", "")
    assert "|".join(text[slice(*span)] for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)) == words
    assert (tokenizer.encode("a").ids[0] == 0) == adds_bos


@pytest.mark.parametrize(
    ("add_bos", "template", "count"), [(True, "hi", 1), (True, "{{ bos_token }}hi", 1), (False, "hi", 0)]
)
async def test_a_chat_starts_with_one_bos_if_the_file_asks_for_it(tiny_chat_model, tmp_path, add_bos, template, count):
    metadata = tokenizer_metadata(tiny_chat_model) | {
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.add_bos_token": add_bos,
        "tokenizer.chat_template": template,
    }
    encoder = PromptEncoder(open_model(str(write_gguf(tmp_path / "m.gguf", metadata))))
    assert await encoder.chat([Message("user", "?")], 99) == [0] * count + list(
        map(encoder.tokenizer.token_to_id, "hi")
    )


def test_an_importance_matrix_is_no_model_but_one_made_with_it_is():
    names = ["m-imatrix.gguf", "imatrix_full.gguf", "m-IMATRIX-MAX-Q4_K_M.gguf", "mmproj-m-F16.gguf"]
    assert model_names(names) == ["m-IMATRIX-MAX-Q4_K_M.gguf"]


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


@pytest.mark.parametrize(
    ("stated", "ids"),
    [
        ({}, {}),
        ({"fim_pre": 0, "fim_suf": 12, "fim_sep": 13}, {"fim_pre": 0, "fim_suf": 12, "fim_sep": 13}),
        ({"prefix": 11, "suffix": 12, "middle": 13}, {"fim_pre": 11, "fim_suf": 12, "fim_mid": 13}),
        ({"fim_pre": 11, "prefix": 12, "fim_mid": 13, "middle": 10**6, "fim_suf": -1}, {"fim_pre": 12, "fim_mid": 13}),
    ],
)
def test_infill_tokens_are_those_that_the_metadata_names(tiny_chat_model, tmp_path, stated, ids):
    metadata = tokenizer_metadata(tiny_chat_model) | {
        f"tokenizer.ggml.{role}_token_id": stated[role] for role in stated
    }
    assert open_model(str(write_gguf(tmp_path / "m.gguf", metadata))).fim_token_ids == ids
    assert open_model(str(tiny_chat_model)).fim_token_ids == {}
