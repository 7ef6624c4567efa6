import random

from tokenizers import Tokenizer, decoders, models, normalizers, processors

from draftmesh.services.gateway.api.logprobs import chat_logprobs, completion_logprobs
from draftmesh.services.gateway.generation.events import ScoredToken
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.shared.wire import Logprobs


def sentencepiece():
    pieces = ["▁a", "▁b", "<0xC3>", "<0xA9>", "▁", "a", "b", "\ufffd"]
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 8)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def test_byte_level_tokens_give_their_text_and_know_their_place(tokenizer):
    rng, table = random.Random(0), TokenBytes(tokenizer)
    words = [" the", "  ", "\n", "<|im_end|>", "\ufffd", "🧬", *map(chr, range(0xA0, 0x180)), "日本語"]
    for _ in range(100):
        text = "".join(rng.choices(words[:6], k=4) + rng.choices(words, k=6))
        ids = tokenizer.encode(text).ids
        pieces = [table.of(token) for token in ids]
        assert b"".join(pieces) == text.encode()
        offsets = [len(b"".join(pieces[:count]).decode(errors="ignore")) for count in range(len(ids))]
        assert table.echo(text) == table.echo(ids) == (text, offsets)


def test_byte_fallback_tokens():
    table = TokenBytes(sentencepiece())
    pieces = [table.of(token) for token in (0, 2, 3, 4, 7, 8, 99)]
    assert pieces == [b" a", b"\xc3", b"\xa9", b" ", "\ufffd".encode(), b"<s>", b""]
    assert table.echo([0, 2, 3, 1]) == ("aé b", [0, 1, 1, 2])
    assert table.echo("aé b") == ("aé b", [0, 0, 1, 1, 2])


def test_of_two_tokens_that_print_alike_the_map_keeps_the_larger():
    table = TokenBytes(sentencepiece())
    scored = [ScoredToken(3, 0, Logprobs(-2.0, [2, 3], [-1.0, -2.0])), ScoredToken(1, 1, Logprobs(-3.0, [0], [-0.5]))]
    logprobs = completion_logprobs(table, scored)
    assert logprobs.top_logprobs == [{"\ufffd": -1.0}, {" a": -0.5, " b": -3.0}]
    assert logprobs.token_logprobs == [-2.0, -3.0]
    assert [top.bytes for top in chat_logprobs(table, scored).content[0].top_logprobs] == [(0xC3,), (0xA9,)]
