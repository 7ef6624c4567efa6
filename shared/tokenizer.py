"""A model's tokenizer, and the fingerprint that ties snapshots to it."""

import hashlib
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from draftmesh.shared.errors import DraftmeshError


def load_tokenizer(folder: Path, *, control_tokens: bool) -> Tokenizer:
    """Without `control_tokens`, a string such as `<|im_start|>` is encoded as the plain text that it is.

    That switch is state shared between threads, so load one instance for each setting and never toggle it.
    """
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise DraftmeshError(f"Cannot read {folder / 'tokenizer.json'}: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = not control_tokens
    return tokenizer


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """64 hex digits, equal for tokenizers whose ids mean the same pieces of text."""
    vocabulary = sorted((token_id, piece) for piece, token_id in tokenizer.get_vocab().items())
    return hashlib.sha256(msgspec.json.encode(vocabulary)).hexdigest()
