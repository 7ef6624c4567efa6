"""The fingerprint that ties snapshots to a tokenizer."""

import hashlib

import msgspec
from tokenizers import Tokenizer


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """64 hex digits, equal for tokenizers whose ids mean the same pieces of text."""
    return vocabulary_fingerprint(tokenizer.get_vocab())


def vocabulary_fingerprint(vocabulary: dict[str, int]) -> str:
    pieces = sorted((token_id, piece) for piece, token_id in vocabulary.items())
    return hashlib.sha256(msgspec.json.encode(pieces)).hexdigest()
