"""The bytes that each token stands for. A tokenizer decodes only to text, which loses parts of characters."""

import codecs
import re
from functools import cache

from tokenizers import Tokenizer

from draftmesh.shared.model_files.gguf_vocabulary import REPEAT_SUFFIX

# A byte-level vocabulary writes each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _HIDDEN_BYTES.index(b) if b in _HIDDEN_BYTES else b): b for b in range(256)}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        decoder = repr(tokenizer.decoder)
        self._is_byte_level, self._has_byte_tokens = "ByteLevel" in decoder, "ByteFallback" in decoder
        self.special = frozenset(i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special)
        # These are cached, so that an answer with many logprobs holds each token's text once.
        self.of = cache(self._bytes_of)
        self.text = cache(lambda token: self.of(token).decode(errors="replace"))
        self.integers = cache(lambda token: tuple(self.of(token)))

    def at_start(self, token: int) -> bytes:
        """Returns the token's bytes as the first token of a text, where SentencePiece drops its leading space."""
        data = self.of(token)
        return self._decode([token]).encode() if data.startswith(b" ") and not self._is_byte_level else data

    def echo(self, prompt: str | list[int]) -> tuple[str, list[int]]:
        """Returns a prompt's text, special tokens included, and the offset of each of its tokens."""
        offsets, reached = [], 0
        if isinstance(prompt, str):
            for start, end in self._tokenizer.encode_batch([prompt])[0].offsets:
                # A span may leave out its token's leading space, and a token that the tokenizer added has none.
                offsets.append(min(start, reached) if end else reached)
                reached = max(reached, end)
            return prompt, offsets
        decoder, parts = utf8_decoder(), []
        for position, token in enumerate(prompt):
            offsets.append(reached)
            parts.append(decoder.decode(self.of(token) if position else self.at_start(token)))
            reached += len(parts[-1])
        return "".join(parts) + decoder.decode(b"", final=True), offsets

    def _bytes_of(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""  # A model may have more logits than tokens.
        piece = re.sub(REPEAT_SUFFIX, "", piece)
        if self._is_byte_level:
            return bytes(_BYTE_OF[char] for char in piece) if _BYTE_OF.keys() >= set(piece) else piece.encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # The second of two copies keeps its leading space.
        return self._decode([token, token])[len(self._decode([token])) :].encode()

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text
