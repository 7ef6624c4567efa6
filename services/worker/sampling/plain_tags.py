"""Making llguidance treat added tokens that are not special as text, as the gateway's parser does.

llguidance treats every added token of the form `<...>` as special, and allows none in a string. Gemma's `<table>` or
Qwen's `<think>` could then not be part of a file that the model writes.
"""

import json
from collections.abc import Collection

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel


def with_plain_tags_as_text(tokenizer: Tokenizer, end_tokens: Collection[int]) -> str:
    """Returns the tokenizer's JSON, with those tokens as ordinary entries of the vocabulary under the same ids."""
    added = tokenizer.get_added_tokens_decoder()
    tags = {
        i
        for i, token in added.items()
        if token.content.startswith("<") and token.content.endswith(">") and not token.special and i not in end_tokens
    }
    source: str = tokenizer.to_str()
    if not tags:
        return source
    document = json.loads(source)
    vocabulary = document["model"]["vocab"]
    is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
    to_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    # An added token that the vocabulary lacks gets the next free id. All added tokens are entered, so that none changes
    # its id.
    for i, token in sorted(added.items()):
        entry = to_bytes.pre_tokenize_str(token.content)[0][0] if i in tags and is_byte_level else token.content
        if isinstance(vocabulary, dict):
            vocabulary.pop(token.content, None)
            vocabulary[entry] = i
        elif i == len(vocabulary):  # A Unigram model lists its entries, each with a score.
            vocabulary.append([entry, 0.0])
    document["added_tokens"] = [token for token in document["added_tokens"] if token["id"] not in tags]
    return json.dumps(document)
