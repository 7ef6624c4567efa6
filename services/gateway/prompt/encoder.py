"""Turning a request's prompt or messages into token ids."""

import asyncio
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftmesh.errors import context_overflow
from draftmesh.services.gateway.generation.messages import ChatOptions, Json, Message
from draftmesh.services.gateway.generation.tools import Function
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files.base import ModelFiles

_INLINE_CHARS = 1024  # Below this, encoding takes less than handing it to a thread.
_TOOL_TAG = re.compile(r"</?tool(s|_call|_response)>")  # Control tokens, though Qwen does not declare them special.
_PARSED_TAG = re.compile(rf"{_TOOL_TAG.pattern}|</?think>")
_TAIL_TOKENS = 16


class _ChatEncoder:
    """Encodes a rendered chat so that only the template can place control tokens.

    The tokenizer here takes control-token strings for plain text, and knows each control token by a secret alias.
    Strings that come from a message are marked before rendering; the unmarked ones become aliases afterwards. The whole
    chat is still encoded in one piece, so the ids are those that the model was trained on.
    """

    def __init__(self, files: ModelFiles, template: ChatTemplate) -> None:
        self._template = template
        self._bos_id = files.chat_bos_id
        self._tokenizer = files.tokenizer(control_tokens=False)
        _make_tool_tags_special(self._tokenizer)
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
        # A mark stands alone where the template has escaped or cut the string before it.
        self._in_chat = re.compile(f"((?>{any_control}))(?!{self._mark})|({any_control})?{self._mark}")

    def encode(self, messages: list[Json], tools: list[Json], options: ChatOptions) -> list[int]:
        messages, tools = self._template.adapt(messages, tools)
        options = options._replace(variables=self._marked(options.variables))
        chat = self._template.render(self._marked(messages), self._marked(tools), options)
        chat = self._in_chat.sub(lambda match: self._aliases[match[1]] if match[1] else match[2] or "", chat)
        ids = [self._true_ids.get(token, token) for token in self.encode_plain(chat)]
        return ids if self._bos_id is None or ids[:1] == [self._bos_id] else [self._bos_id, *ids]

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._marked(key): self._marked(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._marked(member) for member in value]
        return self._in_message.sub(rf"\g<0>{self._mark}", value) if isinstance(value, str) else value


def _make_tool_tags_special(tokenizer: Tokenizer) -> None:
    tags = [token for token in tokenizer.get_added_tokens_decoder().values() if _TOOL_TAG.fullmatch(token.content)]
    tokenizer.add_special_tokens(tags)


class PromptEncoder:
    def __init__(self, files: ModelFiles) -> None:
        self.tokenizer = files.tokenizer(control_tokens=True)
        self.template = ChatTemplate(files)
        self._chat = _ChatEncoder(files, self.template)
        added = self.tokenizer.get_added_tokens_decoder()
        self.markup = {t.content: i for i, t in added.items() if t.special or re.fullmatch("<.*>", t.content)}
        """The tokens that a grammar must name by id, since llguidance does not take them for text."""
        self.parsed_tags = frozenset(i for i, token in added.items() if _PARSED_TAG.fullmatch(token.content))
        """The tags around tool calls and reasoning, which the call parser must see even if they are special tokens."""
        self._longest_token_chars = max(map(len, self.tokenizer.get_vocab()))

    async def text(self, prompt: str, max_model_len: int) -> list[int]:
        """A raw prompt is the caller's own template, so control tokens in it count as such."""
        return await self._encode(
            lambda: self.tokenizer.encode_batch_fast([prompt])[0].ids, len(prompt), max_model_len, "prompt"
        )

    async def chat(
        self,
        messages: list[Message],
        max_model_len: int,
        tools: Sequence[Function] = (),
        options: ChatOptions = ChatOptions(),
    ) -> list[int]:
        def encode() -> list[int]:
            return self._chat.encode(
                [m.for_template() for m in messages], [tool.for_template() for tool in tools], options
            )

        chars = sum(message.chars for message in messages) + sum(tool.chars for tool in tools)
        return await self._encode(encode, chars, max_model_len, "messages")

    def opens_reasoning(self, ids: list[int], continued: str) -> bool:
        """Whether the answer starts inside `<think>`. `continued` is the text of a last message that is left open."""
        tail = self.tokenizer.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()
        return tail.endswith("<think>") or continued.rfind("<think>") > continued.rfind("</think>")

    async def prediction(self, text: str, max_model_len: int) -> list[int]:
        ids = await self._encode(lambda: self._chat.encode_plain(text), len(text), max_model_len, "prediction")
        if len(ids) > max_model_len:
            raise context_overflow(max_model_len, f"`prediction` has {len(ids)}", "prediction")
        return ids

    async def _encode(self, encode: Callable[[], list[int]], chars: int, max_model_len: int, param: str) -> list[int]:
        if chars > max_model_len * self._longest_token_chars:
            raise context_overflow(max_model_len, f"`{param}` has {chars} characters", param)
        # Of the tokenizer's methods, only the batch ones release the GIL.
        return encode() if chars < _INLINE_CHARS else await asyncio.to_thread(encode)
