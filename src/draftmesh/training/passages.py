"""The texts that the model reads or writes for `draftmesh train`, as tokens."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

from draftmesh.services.gateway.generation.messages import ChatOptions, Message
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.ingest.documents import Document
from draftmesh.services.ingest.logs import Content
from draftmesh.services.ingest.tokenizing import tokenize
from draftmesh.services.worker.training.examples import hash_of, is_held_out
from draftmesh.shared.model_files.base import ModelFiles

_MAX_PROMPT_TOKENS = 1 << 20
_PIECE_TOKENS = 512
_OPENING_TOKENS = 24
_LEAST_PIECE_TOKENS = 8
_CORPUS_PROMPT = "Go on."
_LOOKAHEAD = 400
_EARLY_HELD_OUT = 8


@dataclass(frozen=True, kw_only=True)
class Passage:
    prompt_ids: list[int]
    answer_ids: list[int] | None
    """An answer for the model to read, or None for the model to write one."""
    id: int
    held_out: bool

    @classmethod
    def of(cls, prompt_ids: list[int], answer_ids: list[int] | None = None) -> "Passage":
        prompt_hash = hash_of(prompt_ids)
        own_hash = prompt_hash if answer_ids is None else hash_of(prompt_ids, answer_ids)
        return cls(prompt_ids=prompt_ids, answer_ids=answer_ids, id=own_hash, held_out=is_held_out(prompt_hash))


class PassageEncoder:
    """Encodes prompts as the gateway does, so that a head trains on what it will see."""

    def __init__(self, files: ModelFiles) -> None:
        self._prompts = PromptEncoder(files)
        self._plain = files.tokenizer(control_tokens=False)
        self.tokenizer = self._prompts.tokenizer
        self.has_template = bool(self._prompts.template.source)
        self.control_tokens = self._prompts.markup
        self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1

    def chat(self, messages: list[Message], *, leave_open: bool = False) -> list[int]:
        """With `leave_open`, the model goes on writing the last message."""
        if not self.has_template:
            return self.completion("".join(f"{message.text}\n" for message in messages))
        options = ChatOptions(add_generation_prompt=not leave_open, continue_final_message=leave_open)
        with closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(self._prompts.chat(messages, _MAX_PROMPT_TOKENS, options=options))

    def question(self, text: str) -> list[int]:
        """The text is a user's message, unless its control tokens show that it has been through a template."""
        if any(token in text for token in self.control_tokens):
            return self.verbatim(text)
        return self.chat([Message("user", text)]) if self.has_template else self.completion(text)

    def completion(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text).ids
        return ids

    def verbatim(self, content: Content) -> list[int]:
        ids: list[int] = (
            self.tokenizer.encode(content, add_special_tokens=False).ids if isinstance(content, str) else content
        )
        return ids

    def pieces(self, documents: Iterable[Document]) -> Iterator[Passage]:
        """Cuts documents into passages, which the model reads as if they were its own answers."""
        frame = self.question(_CORPUS_PROMPT) if self.has_template else self.completion("")[:1]
        ids: list[int] = []
        for run in tokenize(documents, self._plain):
            ids += run
            while len(ids) >= (_PIECE_TOKENS if run else _LEAST_PIECE_TOKENS):
                yield _piece(frame, ids[:_PIECE_TOKENS])
                del ids[:_PIECE_TOKENS]
            if not run:
                ids.clear()


def _piece(frame: list[int], ids: list[int]) -> Passage:
    cut = min(_OPENING_TOKENS, len(ids) // 4)
    passage = Passage.of(frame + ids[:cut], ids[cut:])
    # Many documents start alike, as with a licence, so a piece's side goes by all of its text.
    if not is_held_out(passage.id):
        return replace(passage, held_out=False)
    # A head drafts for the model, so it is judged by how the model goes on, and not by the document's own text.
    return replace(passage, answer_ids=None, held_out=True)


def distinct(passages: Iterable[Passage]) -> Iterator[Passage]:
    seen: set[int] = set()
    for passage in passages:
        if passage.id not in seen:
            seen.add(passage.id)
            yield passage


def held_out_first(passages: Iterator[Passage]) -> Iterator[Passage]:
    """Moves a few held-out passages to the front, so that even a short run has some to judge its head by.

    If an input is so small that the rule holds nothing out, one prompt is held out anyway. An earlier head may have
    trained on that one, which can only favour the earlier head.
    """
    start = list(islice(passages, _LOOKAHEAD))
    if start and not any(passage.held_out for passage in start):
        start = _with_one_held_out(start)
    early = [passage for passage in start if passage.held_out][:_EARLY_HELD_OUT]
    yield from early
    yield from (passage for passage in start if passage not in early)
    yield from passages


def _with_one_held_out(passages: Sequence[Passage]) -> list[Passage]:
    chosen = min(passages, key=lambda passage: passage.id)
    same_prompt = [passage for passage in passages if passage.prompt_ids == chosen.prompt_ids]
    held_out = same_prompt if len(same_prompt) < len(passages) else [chosen]
    return [replace(passage, held_out=passage in held_out) for passage in passages]
