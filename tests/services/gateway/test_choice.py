import random
import re
from itertools import chain

import pytest
from tokenizers import Tokenizer, decoders, models

from draftmesh.services.gateway.output.choice import Choice
from draftmesh.services.gateway.output.detokenizer import Detokenizer
from draftmesh.services.gateway.output.stops import StopFilter
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.shared.wire import UNDRAFTED, Step

WORDS = ["the", " cat", "🙂", " 🧬", "日本語", "aab", "\n", " é", "<|im_start|>", "\ufffd"]


@pytest.fixture(scope="module")
def table(tokenizer):
    return TokenBytes(tokenizer)


def slow_answer(tokenizer, tokens, stops, min_tokens):
    immune_chars = len(tokenizer.decode(tokens[:min_tokens]).rstrip("\ufffd"))
    text = tokenizer.decode(tokens)
    for count in range(min_tokens + 1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:count])
        starts = [i for s in stops for i in range(len(text)) if text.startswith(s, i) and i + len(s) > immune_chars]
        if starts:
            return text[: min(starts)], count, "stop"
    return text, len(tokens), "length"


def test_any_grouping_into_steps_gives_the_slow_answer(tokenizer, table):
    rng = random.Random(0)
    reasons = set()
    for _ in range(500):
        tokens = tokenizer.encode("".join(rng.choices(WORDS, k=12))).ids[: rng.randint(1, 30)]
        whole = tokenizer.decode(tokens).replace("\ufffd", "") + "ab"
        starts = [rng.randrange(len(whole)) for _ in range(rng.randint(0, 3))]
        stops = [whole[start : start + rng.randint(1, 6)] + rng.choice(["", "!"]) for start in starts]
        min_tokens = rng.choice([0, rng.randint(0, len(tokens))])
        choice, text, rest = Choice(0, Detokenizer(table), stops, min_tokens=min_tokens), "", tokens
        while not choice.finish_reason:
            size = rng.randint(1, 5)
            step, rest = rest[:size], rest[size:]
            reason = None if rest else "length"
            text += choice.advance(Step(tokens=step, sources=[UNDRAFTED] * len(step), finish_reason=reason)).text
        assert (text, len(choice.output_ids), choice.finish_reason) == slow_answer(tokenizer, tokens, stops, min_tokens)
        reasons.add(choice.finish_reason)
    assert reasons == {"stop", "length"}


def test_the_end_token_counts_but_is_not_text(tokenizer, table):
    choice = Choice(0, Detokenizer(table), [])
    tokens = tokenizer.encode("one two").ids
    assert choice.advance(Step(tokens=tokens, sources=[UNDRAFTED] * 2, finish_reason="stop")).text == "one"
    assert choice.output_ids == tokens


def test_only_a_possible_start_of_a_stop_is_held_back():
    stops = StopFilter(["END", "\n\n"])
    assert [stops.push(text) for text in ["a E", "N", "x\n", "EN"]] == ["a ", "", "ENx", "\n"]
    assert stops.flush() == "EN"


def test_a_stop_that_was_passed_over_is_not_matched_later():
    stops = StopFilter(["ab", "abc"])
    assert [stops.push("xab", may_stop=False), stops.push("d"), stops.stopped] == ["x", "abd", ""]


@pytest.fixture
def sentencepiece():
    pieces = ["▁a", "▁b", "<0xC3>", "<0xA9>", "<0xE2>", "<0x82>", "<0xAC>"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def test_sentencepiece_spaces_and_byte_tokens(sentencepiece):
    output = [1, 7, 0, 2, 3, 2, 3, 1]
    assert list(map(Detokenizer(TokenBytes(sentencepiece)).push, output)) == ["b", "", " a", "", "é", "", "é", " b"]
    assert Detokenizer(TokenBytes(sentencepiece), preceding=[0, 2, 3, 7]).push(1) == " b"


def test_sentencepiece_words_survive_invalid_bytes_before_them(sentencepiece):
    rng = random.Random(0)
    for _ in range(300):
        runs = rng.choices([[2], [3], [2, 3], [4, 5, 6]], [1, 1, 8, 8], k=rng.randrange(40))
        text = "".join(map(Detokenizer(TokenBytes(sentencepiece)).push, [0, *chain(*runs), 1, 0]))
        assert re.fullmatch("a[é€\ufffd]* b a", text)


def test_a_special_token_inside_a_character_does_not_break_it(tokenizer, table):
    first, *rest = tokenizer.encode("🧬 ok").ids
    assert "".join(map(Detokenizer(table).push, [first, 2, *rest])) == "🧬 ok"


def test_invalid_bytes_and_a_cut_character_decode_as_the_tokenizer_decodes_them(tokenizer, table):
    rng = random.Random(0)
    broken = [token for token in range(tokenizer.get_vocab_size()) if "\ufffd" in tokenizer.decode([token])]
    for _ in range(100):
        tokens = []
        for word in rng.choices(WORDS, k=4):
            tokens += tokenizer.encode(word * rng.randint(1, 20)).ids
            tokens += rng.choices(rng.sample(broken, rng.randint(1, 5)), k=rng.randrange(100))
        detokenizer = Detokenizer(table)
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == tokenizer.decode(tokens)
