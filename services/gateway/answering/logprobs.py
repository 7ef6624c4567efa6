"""Logprobs as each route reports them: tokens spelled out, and placed in the text."""

import codecs
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tokenizers import Tokenizer

from draftmesh.services.gateway.answering.responses import ChatLogprobs, CompletionLogprobs, TokenLogprob, TopLogprob
from draftmesh.shared.wire import Logprobs

# A byte-level vocabulary writes each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _HIDDEN_BYTES.index(b) if b in _HIDDEN_BYTES else b): b for b in range(256)}


class Scored(NamedTuple):
    token: int
    offset: int
    """Characters of the choice's text before it."""
    logprobs: Logprobs | None
    """None for the first token of a prompt."""


class Spelling(NamedTuple):
    text: str
    bytes: tuple[int, ...]


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.spell = cache(self._spell)

    def chat(self, scored: Sequence[Scored]) -> ChatLogprobs:
        content = []
        for token, _, logprobs in scored:
            assert logprobs  # A chat echoes no prompt.
            others = zip(map(self.spell, logprobs.top_ids), logprobs.top, strict=True)
            top = [TopLogprob(other.text, value, other.bytes) for other, value in others]
            own = self.spell(token)
            content.append(TokenLogprob(own.text, logprobs.own, own.bytes, top))
        return ChatLogprobs(content)

    def completion(self, scored: Sequence[Scored]) -> CompletionLogprobs:
        return CompletionLogprobs(
            tokens=[self.spell(entry.token).text for entry in scored],
            token_logprobs=[entry.logprobs.own if entry.logprobs else None for entry in scored],
            top_logprobs=[self._top_map(entry.token, entry.logprobs) if entry.logprobs else None for entry in scored],
            text_offset=[entry.offset for entry in scored],
        )

    def echo(self, prompt: str | list[int]) -> tuple[str, list[int]]:
        """A prompt's text, control tokens included, and the offset of each of its tokens."""
        offsets = []
        if isinstance(prompt, str):
            reached = 0
            for start, end in self._tokenizer.encode_batch([prompt])[0].offsets:
                # A span may leave out its token's leading space, and a token that the tokenizer added has none.
                offsets.append(min(start, reached) if end else reached)
                reached = max(reached, end)
            return prompt, offsets
        text = self._decode(prompt)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        reached = len(self._decode(prompt[:1])) - len(self.spell(prompt[0]).text)  # A first space may be dropped.
        for token in prompt:
            offsets.append(min(max(reached, 0), len(text)))
            reached += len(decoder.decode(bytes(self.spell(token).bytes)))
        return text, offsets

    def _top_map(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        # Likeliest first, so of two tokens that print alike the likelier stays.
        for other, value in zip(logprobs.top_ids, logprobs.top, strict=True):
            top.setdefault(self.spell(other).text, value)
        top.setdefault(self.spell(token).text, logprobs.own)
        return top

    def _spell(self, token: int) -> Spelling:
        alone = self._decode([token])
        piece = self._tokenizer.id_to_token(token) or ""  # A model may have more logits than tokens.
        if "\ufffd" not in alone or "\ufffd" in piece:
            # Some decoders drop a text's first space, so this reads the second of two.
            data = self._decode([token, token])[len(alone) :].encode()
        elif fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
            data = bytes.fromhex(fallback[1])
        else:
            data = bytes(_BYTE_OF[char] for char in piece)
        return Spelling(data.decode(errors="replace"), tuple(data))

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text
