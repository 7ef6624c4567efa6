"""Facts about the gateway's tokenizer, for checking an external backend."""

from dataclasses import dataclass

from tokenizers import Tokenizer

SAMPLE_TEXT = "The 12,345 naïve bakers didn't ask:\n\tdef f(x):  return x_1 + 0.5  # 世界, привет 🙂"


@dataclass(frozen=True)
class Vocabulary:
    """The vocabulary of the gateway's tokenizer. External backends do not report that of their model."""

    size: int
    end_token_ids: frozenset[int]
    sample_ids: list[int]
    """The token ids of `SAMPLE_TEXT`."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, end_token_ids: frozenset[int]) -> "Vocabulary":
        return cls(
            tokenizer.get_vocab_size(), end_token_ids, tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False).ids
        )
