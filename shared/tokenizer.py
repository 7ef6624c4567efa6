"""The fingerprint that ties snapshots to a tokenizer."""

import hashlib

import msgspec
from tokenizers import Tokenizer


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """64 hex digits, equal for tokenizers whose ids mean the same pieces of text."""
    vocabulary = sorted((token_id, piece) for piece, token_id in tokenizer.get_vocab().items())
    return hashlib.sha256(msgspec.json.encode(vocabulary)).hexdigest()
