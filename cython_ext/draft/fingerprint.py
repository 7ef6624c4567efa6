"""The fingerprint that ties snapshots to a tokenizer."""

import hashlib
import json
from typing import Protocol


class Vocabulary(Protocol):
    """A tokenizer of `tokenizers` or `transformers`, or anything else that lists its pieces."""

    def get_vocab(self) -> dict[str, int]: ...


def tokenizer_fingerprint(tokenizer: Vocabulary) -> str:
    """Returns 64 hex digits, which are equal for tokenizers whose ids stand for the same pieces of text."""
    return vocabulary_fingerprint(tokenizer.get_vocab())


def vocabulary_fingerprint(vocabulary: dict[str, int]) -> str:
    pieces = sorted((token_id, piece) for piece, token_id in vocabulary.items())
    return hashlib.sha256(json.dumps(pieces, ensure_ascii=False, separators=(",", ":")).encode()).hexdigest()
