"""Turning a request's prompt or messages into token ids."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from draftmesh.errors import context_overflow
from draftmesh.services.gateway.generation.messages import ChatOptions, Message
from draftmesh.services.gateway.generation.request import Generation, Infill, RawPrompts
from draftmesh.services.gateway.generation.tools import Function
from draftmesh.services.gateway.prompt.chat_encoder import ChatEncoder
from draftmesh.services.gateway.prompt.grammar import Reasoning
from draftmesh.services.gateway.prompt.infill import InfillEncoder, InfillPrompt
from draftmesh.services.gateway.prompt.probing import Abilities
from draftmesh.services.gateway.prompt.quotes import quoted_texts
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.preset import Preset
from draftmesh.shared.wire import ProcessorCall

_INLINE_CHARS = 1024  # Encoding fewer characters than this takes less time than handing them to a thread.
_TAG = re.compile("<.*>")
_TAIL_TOKENS = 16


class PromptEncoder:
    def __init__(self, files: ModelFiles) -> None:
        self.tokenizer = files.tokenizer(control_tokens=True)
        self.template = ChatTemplate(files)
        added = self.tokenizer.get_added_tokens_decoder()
        self.markup = {t.content: i for i, t in added.items() if t.special or i in files.end_token_ids}
        """The tokens that a grammar must name by id, since they are not text to it."""
        self.plain_tags = {
            t.content: i for i, t in added.items() if t.content not in self.markup and _TAG.fullmatch(t.content)
        }
        self.abilities = Abilities(self.template, {token.content for token in added.values()}, files.response_template)
        self.format = self.abilities.format
        self.infill = InfillEncoder(self.tokenizer, files.fim_token_ids)
        self._files = files
        self._preset = files.preset
        self._chat = ChatEncoder(files, self.template, self.abilities)
        self.text_tags, self.call_tags = (
            frozenset(i for text, i in self.markup.items() if text in literals)
            for literals in ("".join(self.format.text_literals()), "".join(self.format.calls.literals()))
        )
        """The tokens that the parser must see even if they are special ones."""
        self._longest_token_chars = max(map(len, self.tokenizer.get_vocab()))

    def with_preset(self, generation: Generation) -> Generation:
        """Fills in what the model's preset has and the request leaves open. `chat` adds the preset's messages."""
        preset = self._preset
        if generation.max_tokens is None and preset.max_tokens:
            generation = replace(generation, max_tokens=max(preset.max_tokens, generation.min_tokens))
            if isinstance(generation.input, RawPrompts):  # The client is not to blame for a limit that does not fit.
                generation = replace(generation, input=replace(generation.input, limit_must_fit=False))
        seed = preset.seed if generation.seed is None else generation.seed
        sampling = _with_penalties(generation.sampling, preset)
        return replace(generation, seed=seed, stops=generation.stops or preset.stops, sampling=sampling)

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
        messages = self._after_preset(messages)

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
        """Returns the state of the reasoning where the answer starts.

        `continued` is the text of a last message that is left open.
        """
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

    def _after_preset(self, messages: list[Message]) -> list[Message]:
        """Orders a chat as Ollama does, which puts the preset's turns even before a system message of the chat."""
        has_system = bool(messages) and messages[0].role in ("system", "developer")
        system = [Message("system", self._preset.system)] if self._preset.system and not has_system else []
        return [*system, *(Message(each.role, each.content) for each in self._preset.messages), *messages]

    async def _encode(self, encode: Callable[[], list[int]], chars: int, max_model_len: int, param: str) -> list[int]:
        if chars > max_model_len * self._longest_token_chars:
            raise context_overflow(max_model_len, f"`{param}` has {chars} characters", param)
        # Of the tokenizer's methods, only the batch ones release the GIL.
        return encode() if chars < _INLINE_CHARS else await asyncio.to_thread(encode)


def _with_penalties(sampling: Mapping[str, Any], preset: Preset) -> Mapping[str, Any]:
    """The samplers' own penalties have no window, so a processor takes over those that the request leaves open."""
    if not (penalties := {name: value for name, value in preset.penalties.items() if name not in sampling}):
        return sampling
    args = {name.removesuffix("_penalty"): value for name, value in penalties.items()}
    call = ProcessorCall("recent_penalties", {**args, "last_n": preset.penalty_window})
    turned_off = {name: 1.0 if name == "repetition_penalty" else 0.0 for name in penalties}
    return {**sampling, **turned_off, "logits_processors": [call, *sampling.get("logits_processors", ())]}
