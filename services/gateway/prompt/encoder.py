"""Turning a request's prompt or messages into token ids."""

import asyncio
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftmesh.errors import context_overflow
from draftmesh.services.gateway.generation.messages import ChatOptions, Json, Message
from draftmesh.services.gateway.generation.request import Infill
from draftmesh.services.gateway.generation.tools import Function
from draftmesh.services.gateway.prompt.adapting import adapt, reasoning_variables
from draftmesh.services.gateway.prompt.grammar import Reasoning
from draftmesh.services.gateway.prompt.infill import InfillEncoder, InfillPrompt
from draftmesh.services.gateway.prompt.probing import Abilities
from draftmesh.services.gateway.prompt.quotes import quoted_texts
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files.base import ModelFiles

_INLINE_CHARS = 1024  # Below this, encoding takes less than handing it to a thread.
_TOOL_TAG = re.compile(r"</?tool(s|_call|_response)>")  # Control tokens, though Qwen does not declare them special.
_TAG = re.compile("<.*>")
_BRACKETED = re.compile(r"[<\[].*[>\]]")
_UP_TO_BRACKET = re.compile(r"[^>\]]{1,256}[>\]]")
_TAIL_TOKENS = 16


class _ChatEncoder:
    """Encodes a rendered chat so that only the template can place control tokens.

    The tokenizer here takes control-token strings for plain text, and knows each control token by a secret alias.
    Strings that come from a message are marked before rendering; the unmarked ones become aliases afterwards. The whole
    chat is still encoded in one piece, so the ids are those that the model was trained on.
    """

    def __init__(self, files: ModelFiles, template: ChatTemplate, abilities: Abilities) -> None:
        self._template, self._abilities = template, abilities
        self._bos_id = files.chat_bos_id
        self._tokenizer = files.tokenizer(control_tokens=False)
        _make_tool_tags_special(self._tokenizer, "".join(abilities.format.calls.literals()))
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
        bracketed = [token for token in self._aliases if _BRACKETED.fullmatch(token)]
        self._heads = {token[:cut] for token in bracketed for cut in range(1, len(token))}
        self._tails = {token[cut:] for token in bracketed for cut in range(1, len(token) - 1)}
        self._in_message = re.compile(any_control)
        # A mark stands alone where the template has escaped or cut the string before it.
        self._in_chat = re.compile(f"((?>{any_control}))(?!{self._mark})|({any_control})?{self._mark}")

    def encode(self, messages: list[Json], tools: list[Json], options: ChatOptions) -> list[int]:
        can, template = self._abilities, self._template
        chat_and_tools = adapt(
            self._marked(messages), self._marked(tools), can, has_tool_variant=template.has_tool_variant
        )
        variables = reasoning_variables(options.effort, can) | self._marked(options.variables)
        chat = template.render(*chat_and_tools, options._replace(variables=variables))
        if options.effort == "none" and (tags := can.format.reasoning) and chat.rstrip().endswith(tags.open.rstrip()):
            chat += tags.close + can.after_reasoning  # The template has no switch.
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
        if not isinstance(value, str):
            return value
        text = self._in_message.sub(rf"\g<0>{self._mark}", value)
        # A template's own bracket, as in <parameter=KEY>, could complete a control token that the string cuts short.
        if text[max(text.rfind("<"), text.rfind("["), 0) :] in self._heads:
            text += self._mark
        if (start := _UP_TO_BRACKET.match(text)) and start[0] in self._tails:
            text = text[0] + self._mark + text[1:]
        return text


def _make_tool_tags_special(tokenizer: Tokenizer, literals: str) -> None:
    """Also those that `literals` hold, which are the markup of the model's calls."""
    tokenizer.add_special_tokens(
        [
            token
            for token in tokenizer.get_added_tokens_decoder().values()
            if _TOOL_TAG.fullmatch(token.content) or (_TAG.fullmatch(token.content) and token.content in literals)
        ]
    )


class PromptEncoder:
    def __init__(self, files: ModelFiles) -> None:
        self.tokenizer = files.tokenizer(control_tokens=True)
        self.template = ChatTemplate(files)
        added = self.tokenizer.get_added_tokens_decoder()
        self.markup = {t.content: i for i, t in added.items() if t.special or _TAG.fullmatch(t.content)}
        """The tokens that a grammar must name by id, since llguidance does not take them for text."""
        self.abilities = Abilities(self.template, {token.content for token in added.values()}, files.response_template)
        self.format = self.abilities.format
        self.infill = InfillEncoder(self.tokenizer, files.fim_token_ids)
        self._files = files
        self._chat = _ChatEncoder(files, self.template, self.abilities)
        self.text_tags, self.call_tags = (
            frozenset(i for text, i in self.markup.items() if text in literals)
            for literals in ("".join(self.format.text_literals()), "".join(self.format.calls.literals()))
        )
        """The tokens that the parser must see even if they are special ones."""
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

    @property
    def end_token_ids(self) -> frozenset[int]:
        return self._files.end_token_ids

    def reasoning_after(self, ids: list[int], continued: str) -> Reasoning:
        """Where a chat's answer starts. `continued` is the text of a last message that is left open."""
        if not (tags := self.format.reasoning):
            return "closed"
        opening = tags.open.rstrip()
        tail = self.tokenizer.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()
        if tail.endswith(opening) or continued.rfind(opening) > continued.rfind(tags.close):
            return "open"
        return "closed" if continued or (tail.endswith(tags.close) and not self.format.content) else "may open"

    async def gap(self, infill: Infill, max_model_len: int) -> InfillPrompt:
        return await asyncio.to_thread(self.infill.encode, infill, self._chat.encode_plain, max_model_len)

    async def quotes(self, messages: Sequence[Message]) -> list[int]:
        def encode() -> list[int]:
            return self._chat.encode_plain(quoted_texts(messages, self.format.calls))

        return (
            encode() if sum(message.chars for message in messages) < _INLINE_CHARS else await asyncio.to_thread(encode)
        )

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
