"""Turning a request's prompt or messages into token ids."""

import asyncio
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from tokenizers import AddedToken

from draftmesh.services.gateway.chat_template import ChatTemplate
from draftmesh.services.gateway.schema import Message
from draftmesh.shared.errors import DraftmeshError
from draftmesh.shared.tokenizer import load_tokenizer

_INLINE_CHARS = 1024  # Below this, encoding takes less than handing it to a thread.


class _ChatEncoder:
    """Encodes a rendered chat so that only the template can place control tokens.

    The tokenizer here takes control-token strings for plain text, and knows each control token by a secret alias.
    Strings that come from a message are marked before rendering; the unmarked ones become aliases afterwards. The whole
    chat is still encoded in one piece, so the ids are those that the model was trained on.
    """

    def __init__(self, folder: Path) -> None:
        self._template = ChatTemplate(folder)
        self._tokenizer = load_tokenizer(folder, control_tokens=False)
        self._mark = str(secrets.randbits(128))  # Digits pass through any filter of a template unchanged.
        controls = {i: token for i, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}
        self._aliases = {token.content: f"<{self._mark}:{i}>" for i, token in controls.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in controls.values()
            ]
        )
        self._true_ids = {self._tokenizer.token_to_id(self._aliases[token.content]): i for i, token in controls.items()}
        any_control = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._in_message = re.compile(any_control)
        self._in_chat = re.compile(f"({any_control})({self._mark})?")

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        marked = [m | {"content": self._in_message.sub(rf"\g<0>{self._mark}", m["content"])} for m in messages]
        chat = self._template.render(marked)
        chat = self._in_chat.sub(lambda match: match[1] if match[2] else self._aliases[match[1]], chat)
        return [self._true_ids.get(token, token) for token in self.encode_plain(chat)]

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


class PromptEncoder:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = load_tokenizer(folder, control_tokens=True)
        self._chat = _ChatEncoder(folder)
        self._longest_token_chars = max(map(len, self.tokenizer.get_vocab()))

    async def text(self, prompt: str, max_model_len: int) -> list[int]:
        """A raw prompt is the caller's own template, so control tokens in it count as such."""
        return await self._encode(
            lambda: self.tokenizer.encode_batch_fast([prompt])[0].ids, len(prompt), max_model_len, "prompt"
        )

    async def chat(self, messages: list[Message], max_model_len: int) -> list[int]:
        plain = [message.for_template() for message in messages]
        chars = sum(len(message["role"]) + len(message["content"]) for message in plain)
        return await self._encode(lambda: self._chat.encode(plain), chars, max_model_len, "messages")

    async def prediction(self, text: str, max_model_len: int) -> list[int]:
        return await self._encode(lambda: self._chat.encode_plain(text), len(text), max_model_len, "prediction")

    async def _encode(self, encode: Callable[[], list[int]], chars: int, max_model_len: int, param: str) -> list[int]:
        if chars > max_model_len * self._longest_token_chars:
            raise DraftmeshError(
                f"The {chars} characters of `{param}` cannot fit the model's context of {max_model_len} tokens.",
                param=param,
                code="context_length_exceeded",
            )
        # Of the tokenizer's methods, only the batch ones release the GIL.
        return encode() if chars < _INLINE_CHARS else await asyncio.to_thread(encode)
