"""Facts about the gateway's tokenizer, for checking an external back end."""

from dataclasses import dataclass

from tokenizers import Tokenizer

SAMPLE_TEXT = "The 12,345 naïve bakers didn't ask:\n\tdef f(x):  return x_1 + 0.5  # 世界, привет 🙂"


@dataclass(frozen=True)
class Vocabulary:
    """The gateway's, since outside engines do not tell their model's."""

    size: int
    end_token_ids: frozenset[int]
    sample_ids: list[int]
    """Of `SAMPLE_TEXT`."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, end_token_ids: frozenset[int]) -> "Vocabulary":
        return cls(
            tokenizer.get_vocab_size(), end_token_ids, tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False).ids
        )
