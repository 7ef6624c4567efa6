"""Joining a query and a document into one input of a reranker."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping

import jinja2

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.embedding import Reranking
from draftmesh.services.gateway.prompt.sandbox import template_environment
from draftmesh.services.gateway.prompt.texts import Head, Row, TextEncoder, require_room, special_runs, too_long
from draftmesh.shared.model_files.base import ModelFiles


class PairEncoder(ABC):
    def __init__(self, texts: TextEncoder) -> None:
        self._texts = texts

    @staticmethod
    def of(files: ModelFiles, texts: TextEncoder) -> "PairEncoder":
        template = texts.spec.pair_template
        return _SeparatedPairs(texts) if template is None else _TemplatedPairs(texts, template, files)

    def rows(self, reranking: Reranking, places: range, limit: int) -> list[Row]:
        """Encodes the query with each of the documents at `places`."""
        instruction = self._texts.prompt(None) if reranking.instruction is None else reranking.instruction
        instruction, text = self._place(instruction, reranking.query)
        [query] = self._heads([text], limit, reranking.max_query_tokens)
        if (len(query.ids) > limit or not query.is_whole) and not reranking.truncate:
            raise too_long(limit, f"`query` has {query.size(0, text)}", "query")
        texts = list(reranking.documents[places.start : places.stop])
        rows = []
        for place, text, document in zip(
            places, texts, self._heads(texts, limit, reranking.max_document_tokens), strict=True
        ):
            row = self._join(instruction, query, document)
            if (len(row.ids) > limit or not document.is_whole) and not reranking.truncate:
                size = document.size(len(row.ids) - len(document.ids), text)
                raise too_long(limit, f"`documents[{place}]` with the query has {size}", "documents")
            # A template's text merges with the texts beside it, so one cut may leave the pair a token too long.
            room = len(query.ids) + len(document.ids)
            while len(row.ids) > limit:
                require_room(limit, len(row.ids) - room + 1)
                room -= len(row.ids) - limit
                query_tokens, document_tokens = longest_first(len(query.ids), len(document.ids), room)
                row = self._join(instruction, self._cut(query, query_tokens), self._cut(document, document_tokens))
            rows.append(row)
        return rows

    def _heads(self, texts: list[str], limit: int, kept_tokens: int | None) -> list[Head]:
        """A text that is cut to `kept_tokens`, as the request asked, counts as whole."""
        if kept_tokens is None or kept_tokens > limit:
            return self._texts.heads(texts, limit)
        return [self._cut(head, kept_tokens) for head in self._texts.heads(texts, kept_tokens)]

    @abstractmethod
    def _place(self, instruction: str, query: str) -> tuple[str, str]:
        """Returns the instruction that `_join` takes, and the query's text."""

    @abstractmethod
    def _cut(self, head: Head, tokens: int) -> Head: ...

    @abstractmethod
    def _join(self, instruction: str, query: Head, document: Head) -> Row: ...


class _SeparatedPairs(PairEncoder):
    """A cross-encoder's pairs, such as BERT's `[CLS] query [SEP] document [SEP]`."""

    def __init__(self, texts: TextEncoder) -> None:
        super().__init__(texts)
        self._opening, self._middle, self._closing = special_runs(texts.tokenizer, "a", "a")
        types = texts.tokenizer.encode("", "").type_ids
        self._second_specials = types.count(1) if texts.tokenizer.encode("a", "a").type_ids[-1] else None
        """How many of the special tokens have the document's type. None if that is the query's type too."""

    def _place(self, instruction: str, query: str) -> tuple[str, str]:
        return "", instruction + query

    def _cut(self, head: Head, tokens: int) -> Head:
        return Head("", head.ids[:tokens], is_whole=True)

    def _join(self, instruction: str, query: Head, document: Head) -> Row:
        ids = [*self._opening, *query.ids, *self._middle, *document.ids, *self._closing]
        return Row(ids, None if self._second_specials is None else len(ids) - len(document.ids) - self._second_specials)


class _TemplatedPairs(PairEncoder):
    """A decoder's prompt. Only the template can place control tokens in it.

    The template is rendered once, with stand-ins for the texts, and cut at its control tokens. The runs between those
    are filled in and encoded whole, so that the ids are those that the model was trained on.
    """

    def __init__(self, texts: TextEncoder, source: str, files: ModelFiles) -> None:
        super().__init__(texts)
        tokenizer = texts.tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: i for i, token in added.items()}
        # Tokenizers do not declare all control tokens special: Qwen's `<think>` is not.
        tokenizer.add_special_tokens([token for token in added.values() if not token.special])
        tokenizer.encode_special_tokens = True
        # The spaces and the case of a stand-in show whether the template changes the texts.
        stand_ins = {role: f" {role.title()}{secrets.randbits(128)} " for role in ("system", "query", "document")}
        self._stand_ins = stand_ins
        self._any_stand_in = re.compile("|".join(stand_ins.values()))
        controls = sorted(self._controls, key=len, reverse=True)
        any_control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        plain = _render(source, {role: stand_ins[role] for role in ("query", "document")}, files)
        if not all(plain.count(stand_ins[role]) == 1 for role in ("query", "document")):
            raise DraftmeshError(f"The template of {files.path} must hold the query and the document once, unchanged.")
        instructed = _render(source, stand_ins, files)
        self._plain_parts = any_control.split(plain)
        self._instructed_parts = any_control.split(instructed) if stand_ins["system"] in instructed else None
        """Runs of text alternate with control tokens."""

    def _place(self, instruction: str, query: str) -> tuple[str, str]:
        if instruction and not self._instructed_parts:
            raise DraftmeshError("The model's template has no place for an instruction.", param="instruction")
        return instruction, query

    def _cut(self, head: Head, tokens: int) -> Head:
        if len(head.ids) <= tokens:
            return head._replace(is_whole=True)
        [encoding] = self._texts.tokenizer.encode_batch([head.text], add_special_tokens=False)
        return Head(head.text[: encoding.offsets[tokens][0]], head.ids[:tokens], is_whole=True)

    def _join(self, instruction: str, query: Head, document: Head) -> Row:
        parts = (instruction and self._instructed_parts) or self._plain_parts
        texts = dict(zip(self._stand_ins.values(), (instruction, query.text, document.text), strict=True))
        first, *runs = self._texts.encode([self._any_stand_in.sub(lambda m: texts[m[0]], run) for run in parts[::2]])
        for control, run in zip(parts[1::2], runs, strict=True):
            first += [self._controls[control], *run]
        return Row(first)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens two texts keep if the longer one is cut until both fit, as `tokenizers` does it."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _render(source: str, texts: Mapping[str, str], files: ModelFiles) -> str:
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    try:
        return template_environment().from_string(source).render(files.named_tokens, messages=messages)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
        raise DraftmeshError(f"Cannot use the template of {files.path}: {str(error).rstrip('.')}.") from None
