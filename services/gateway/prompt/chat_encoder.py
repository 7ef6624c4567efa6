"""Encoding a chat so that only its template can place control tokens, whatever it does with the messages' text."""

import json
import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import ChatOptions, Json
from draftmesh.services.gateway.prompt.adapting import reasoning_variables, render_adapted
from draftmesh.services.gateway.prompt.probing import Abilities
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files.base import ModelFiles

_BRACKETS = "<>[]\uff5c"
_BRACKETED = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].*|.*[|\uff5c]>|</?(think|tools|tool_call|tool_response)>")
# Rare ideographs have no case and are printable, so a template's filters pass them on as they are.
_STAND_INS = range(0x20000, 0x2A6D7)


class ChatEncoder:
    """While the template runs, the brackets in every string of the request are replaced by other characters.

    Control tokens start and end with a bracket, so no cutting or joining of those strings can make one. The control
    tokens in the rendered chat are then replaced by secret aliases, and the brackets are put back. The tokenizer here
    knows each control token only by its alias. The chat is still encoded in one piece, so the ids are those that the
    model was trained on.
    """

    def __init__(self, files: ModelFiles, template: ChatTemplate, abilities: Abilities) -> None:
        self._template, self._abilities = template, abilities
        self._bos_id = files.chat_bos_id
        self._tokenizer = files.tokenizer(control_tokens=False)
        added = self._tokenizer.get_added_tokens_decoder()
        format = abilities.format
        markup = "".join([*template.sources, *format.calls.literals(), *format.text_literals()])
        controls = {i: token for i, token in added.items() if token.special or _is_control(token.content, markup)}
        secret = secrets.randbits(128)
        self._aliases = {token.content: f"<{secret}:{i}>" for i, token in controls.items()}
        _replace_by_aliases(self._tokenizer, controls.values(), self._aliases)
        self._true_ids = {self._tokenizer.token_to_id(self._aliases[token.content]): i for i, token in controls.items()}
        self._any_control = _any_of(self._aliases)
        self._unbracketed = _any_of([token for token in self._aliases if not _BRACKETED.fullmatch(token)])
        self._inner_parts = {token[1:-1] for token in self._aliases}

    def encode(self, messages: list[Json], tools: list[Json], options: ChatOptions) -> list[int]:
        can, template = self._abilities, self._template
        stand_ins = _stand_ins([messages, tools, options.variables, template.sources])
        hidden = [self._hidden_message(message, stand_ins) for message in messages]
        variables = reasoning_variables(options.effort, can) | self._hidden(options.variables, stand_ins)
        chat = render_adapted(
            template, hidden, self._hidden(tools, stand_ins), can, options._replace(variables=variables)
        )
        if options.effort == "none" and (tags := can.format.reasoning) and chat.rstrip().endswith(tags.open.rstrip()):
            # The template has no switch for reasoning, so the block that it opened is closed at once.
            chat += tags.close + can.after_reasoning
        chat = self._any_control.sub(lambda match: self._aliases[match[0]], chat)
        for original, stand_in in stand_ins.items():
            chat = chat.replace(stand_in, original).replace(json.dumps(stand_in)[1:-1], json.dumps(original)[1:-1])
        ids = [self._true_ids.get(token, token) for token in self.encode_plain(chat)]
        return ids if self._bos_id is None or ids[:1] == [self._bos_id] else [self._bos_id, *ids]

    def encode_plain(self, text: str) -> list[int]:
        """Encodes a text in which control tokens are plain text."""
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _hidden_message(self, message: Json, stand_ins: dict[str, str]) -> Json:
        """Hides the message's brackets, except those of the reasoning tags that start an assistant's
        message, as other servers return it.
        """
        hidden: Json = self._hidden(message, stand_ins) | {"role": message["role"]}
        tags = self._abilities.format.reasoning
        if message["role"] == "assistant" and tags and message["content"].lstrip().startswith(tags.open):
            for tag in tags:
                hidden["content"] = hidden["content"].replace(self._hidden(tag, stand_ins), tag, 1)
        return hidden

    def _hidden(self, value: Any, stand_ins: dict[str, str]) -> Any:
        if isinstance(value, dict):
            return {self._hidden(key, stand_ins): self._hidden(member, stand_ins) for key, member in value.items()}
        if isinstance(value, list):
            return [self._hidden(member, stand_ins) for member in value]
        if not isinstance(value, str):
            return value
        # The template could put its own brackets around a string, as in <KEY>, and a few control tokens have none.
        if value in self._inner_parts and not value.isidentifier():
            value += stand_ins[""]
        value = self._unbracketed.sub(lambda match: match[0][0] + stand_ins[""] + match[0][1:], value)
        for bracket in _BRACKETS:
            value = value.replace(bracket, stand_ins[bracket])
        return value


def _is_control(token: str, markup: str) -> bool:
    """Tokenizers do not declare all control tokens special: Qwen's `<think>` and DeepSeek's roles are not."""
    return bool(_BRACKETED.fullmatch(token) and (token in markup or _LOOKS_LIKE_CONTROL.fullmatch(token)))


def _replace_by_aliases(tokenizer: Tokenizer, controls: Collection[AddedToken], aliases: dict[str, str]) -> None:
    tokenizer.add_special_tokens([token for token in controls if not token.special])
    tokenizer.add_tokens(
        [AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized) for t in controls]
    )


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _stand_ins(request: object) -> dict[str, str]:
    """Picks a stand-in for each bracket and for the empty string: a character that `request` has neither as
    it is nor escaped.
    """
    text = "".join(_strings(request))
    present, originals = set(text), [*_BRACKETS, ""]
    escaped = set(re.findall(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", text))
    free = (char for char in map(chr, _STAND_INS) if char not in present and json.dumps(char)[1:-1] not in escaped)
    if len(stand_ins := dict(zip(originals, free, strict=False))) < len(originals):
        raise DraftmeshError("The messages hold all of CJK Extension B; leave a few characters out.", param="messages")
    return stand_ins


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(member)
