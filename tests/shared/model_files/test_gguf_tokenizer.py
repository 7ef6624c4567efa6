"""A GGUF's tokenizer against the tokenizer.json that it was converted from, and against SentencePiece's rule."""

import random
from pathlib import Path

import numpy as np
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Message
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.worker.sampling.grammar import GrammarCompiler
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.gguf_names import choose_model, model_names
from draftmesh.shared.wire import Grammar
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


@pytest.mark.parametrize("sidecar", ["dspark-m", "DFlash_m", "ple-m", "no-ple-m", "m-DSpark", "MTP/m", "m-eagle3"])
def test_a_sidecar_is_not_chosen_as_the_model(sidecar):
    assert choose_model(model_names([f"{sidecar}-Q8_0.gguf", "my-model-MXFP4.gguf"]), "") == "my-model-MXFP4.gguf"
    assert choose_model(model_names([f"{sidecar}-Q8_0.gguf", "my-model-Q8_0.gguf"]), "Q8_0") == "my-model-Q8_0.gguf"


def test_a_whole_model_may_have_its_head_in_its_name():
    names = model_names(["m-MTP-Q8_0.gguf", "m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"])
    assert choose_model(names, "") == "m-MTP-Q4_K_M.gguf"
    assert choose_model([*names, "m-Q8_0.gguf"], "m-MTP-Q8_0.gguf") == "m-MTP-Q8_0.gguf"


NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


@pytest.fixture(params=["byte-level", "sentencepiece"])
def with_tokens(request, tiny_chat_model, tmp_path):
    """Opens a vocabulary that ends with the given (spelling, type) pairs. Gives the files and the ids of those."""

    def open_vocabulary(*extra, **changes):
        metadata = tokenizer_metadata(tiny_chat_model)
        if request.param == "sentencepiece":
            text = [*map(chr, range(33, 127)), "\u2581"]
            metadata |= {
                "tokenizer.ggml.model": "llama",
                "tokenizer.ggml.add_space_prefix": False,
                "tokenizer.ggml.tokens": ["<unk>", "<s>", "<|im_end|>", *(f"<0x{i:02X}>" for i in range(256)), *text],
                "tokenizer.ggml.token_type": [2, CONTROL, CONTROL] + [6] * 256 + [NORMAL] * len(text),
                "tokenizer.ggml.eos_token_id": 2,
            }
        tokens = metadata["tokenizer.ggml.tokens"]
        ids = list(range(len(tokens), len(tokens) + len(extra)))
        tokens += [token for token, _ in extra]
        metadata["tokenizer.ggml.token_type"] += [kind for _, kind in extra]
        metadata["tokenizer.ggml.scores"] = [0.0] * len(tokens)
        for name, value in changes.items():
            metadata[f"tokenizer.{name.replace('__', '.')}"] = value(ids) if callable(value) else value
        return open_model(str(write_gguf(tmp_path / "m.gguf", metadata))), ids

    return open_vocabulary


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED], ids=["as in Qwen", "as in Gemma 3"])
@pytest.mark.parametrize("tag", ["</s>", "[PAD]", "<EOT>", "<PRE>"])
def test_a_tag_that_the_file_types_as_text_stays_text(with_tokens, tag, kind):
    files, [token] = with_tokens((tag, kind))
    assert token not in files.end_token_ids
    assert files.tokenizer(control_tokens=True).decode([token], skip_special_tokens=True) == tag


@pytest.mark.parametrize(
    ("token", "changes"),
    [
        (("</s>", CONTROL), {}),
        (("</s>", NORMAL), {"ggml__eos_token_id": min}),
        (("</s>", USER_DEFINED), {"chat_template": "{{ messages[0].content }}</s>"}),
        (("<end_of_turn>", NORMAL), {}),
        (("<stop>", CONTROL), {"ggml__eos_token_ids": list}),
    ],
)
def test_an_end_token_is_known_by_its_type_its_role_the_template_or_its_spelling(with_tokens, token, changes):
    files, ids = with_tokens(token, **changes)
    assert ids[0] in files.end_token_ids
    assert files.tokenizer(control_tokens=True).decode(ids, skip_special_tokens=True) == ""


def test_both_ids_of_a_token_that_is_spelled_twice_give_its_text(with_tokens):
    files, (first, last) = with_tokens(("ab", NORMAL), ("ab", NORMAL), ggml__merges=["a b"])
    tokenizer = files.tokenizer(control_tokens=False)
    assert tokenizer.encode("ab", add_special_tokens=False).ids == [last]
    assert tokenizer.decode([first, last, first]) == "ababab"
    assert TokenBytes(tokenizer).of(first) == TokenBytes(tokenizer).of(last) == b"ab"

    logits = np.zeros(last + 1, np.float32)
    compiler = GrammarCompiler(files, len(logits), files.end_token_ids)
    compiler.start(Grammar("start: /(ab)+/", "response_format"), [], "").apply(logits)
    assert logits[last] == 0
    assert {tokenizer.decode([token]) for token in np.flatnonzero(logits == 0)} == {"ab"}


def test_a_control_token_that_is_spelled_twice_keeps_its_role(with_tokens):
    files, (end, control, _) = with_tokens(
        ("<|im_end|>", CONTROL), ("ab", CONTROL), ("ab", NORMAL), ggml__merges=["a b"]
    )
    template, text = files.tokenizer(control_tokens=True), files.tokenizer(control_tokens=False)
    assert files.named_tokens["eos_token"] == "<|im_end|>"
    assert template.encode("<|im_end|>ab", add_special_tokens=False).ids == [2, control]
    assert files.end_token_ids >= {2, end}
    assert text.decode(text.encode("ab").ids) == "ab"
