"""Turning the texts of an embedding or reranking request into token ids, as sentence-transformers does."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import Unigram

from draftmesh.errors import DraftmeshError, context_overflow
from draftmesh.services.gateway.generation.embedding import Embedding
from draftmesh.shared.model_files.base import ModelFiles

_FIRST_CHARS_PER_TOKEN, _MOST_CHARS_PER_TOKEN = 8, 64
_MOST_CHARS = 1 << 18
"""A text is never read past this, or past `_MOST_CHARS_PER_TOKEN` for each token of the limit if that is more."""
_UNSETTLED_TOKENS = 128
"""Cutting a text changes the tokens of the word that is cut. WordPiece makes at most 100 of one word."""


class Head(NamedTuple):
    """The start of a text, or all of it."""

    text: str
    ids: list[int]
    is_whole: bool

    def size(self, extra_tokens: int, whole_text: str) -> str:
        """Describes the length for an error. `extra_tokens` are those around the text."""
        tokens = f"{len(self.ids) + extra_tokens} tokens"
        return tokens if self.is_whole else f"{tokens} in the first {len(self.text)} of {len(whole_text)} characters"


class Row(NamedTuple):
    """One input, as the worker takes it."""

    ids: list[int]
    second_segment: int | None = None
    is_cut: bool = False


class TextEncoder:
    def __init__(self, files: ModelFiles) -> None:
        self.spec = files.encoder
        self.tokenizer = _tokenizer(files)
        self.opening, self.closing = special_runs(self.tokenizer, "a")
        """The special tokens that the model expects before and after a text."""

    def heads(self, texts: Sequence[str], limit: int) -> list[Head]:
        """Tokenizes each text only until its first `limit` tokens are known, and it is clear that there are more."""
        wanted = limit + _UNSETTLED_TOKENS
        chars, most_chars = wanted * _FIRST_CHARS_PER_TOKEN, max(_MOST_CHARS, wanted * _MOST_CHARS_PER_TOKEN)
        heads: dict[int, Head] = {}
        while places := [place for place in range(len(texts)) if place not in heads]:
            starts = [texts[place][:chars] for place in places]
            for place, start, ids in zip(places, starts, self.encode(starts), strict=True):
                if (is_whole := len(texts[place]) <= chars) or len(ids) > wanted or chars == most_chars:
                    heads[place] = Head(start, ids, is_whole)
            chars = min(4 * chars, most_chars)
        return [heads[place] for place in range(len(texts))]

    def encode(self, texts: list[str]) -> list[list[int]]:
        # Of the tokenizer's methods, only the batch ones release the GIL.
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def prompt(self, name: str | None) -> str:
        """Returns the model's prompt of this name, or its default one."""
        prompts = self.spec.prompts
        if name is not None and name not in prompts:
            known = f"its files name {', '.join(map(repr, prompts))}" if prompts else "its files name none"
            raise DraftmeshError(f"The model has no prompt called {name!r:.80}: {known}.", param="prompt_name")
        prompt = prompts.get(name or self.spec.default_prompt_name or "", "")
        if prompt and not self.spec.pools_prompt and self.spec.pooling != "last":
            message = "The model leaves its prompts out of its pooling (include_prompt), which is not supported."
            raise DraftmeshError(message, param="prompt_name")
        return prompt

    def rows(self, embedding: Embedding, places: range, limit: int) -> list[Row]:
        """Encodes the inputs at `places`, none of which will have more than `limit` tokens."""
        inputs = embedding.inputs[places.start : places.stop]
        opening, closing = (self.opening, self.closing) if embedding.add_special_tokens else ([], [])
        if isinstance(inputs[0], str):
            prompt = self.prompt(embedding.prompt_name)
            texts = [prompt + text for text in inputs if isinstance(text, str)]
            heads = self.heads(texts, limit)
        else:
            texts = [""] * len(inputs)
            heads = [Head("", ids, is_whole=True) for ids in inputs if isinstance(ids, list)]
        rows = []
        for place, text, head in zip(places, texts, heads, strict=True):
            ids, name = [*opening, *head.ids, *closing], f"`{embedding.param}[{place}]`"
            if not ids:
                raise DraftmeshError(f"{name} has no tokens.", param=embedding.param)
            is_cut = len(ids) > limit or not head.is_whole
            if is_cut and not embedding.truncate:
                size = head.size(len(ids) - len(head.ids), text)
                raise too_long(limit, f"{name} has {size}", embedding.param)
            rows.append(Row(self._cut(ids, limit) if len(ids) > limit else ids, is_cut=is_cut))
        return rows

    def _cut(self, ids: list[int], limit: int) -> list[int]:
        """Keeps the closing special tokens, since pooling reads them."""
        closing = self.closing if self.closing == ids[len(ids) - len(self.closing) :] else []
        require_room(limit, len(self.opening) + len(closing))
        return ids[: limit - len(closing)] + closing


def too_long(limit: int, excess: str, param: str) -> DraftmeshError:
    return context_overflow(limit, f'{excess}; shorten it, or send `"truncate": true` to have it cut', param)


def require_room(limit: int, taken_tokens: int) -> None:
    if limit <= taken_tokens:
        message = f"A limit of {limit} tokens leaves no room for text beside the {taken_tokens} that go around it."
        raise DraftmeshError(message, param="truncate_prompt_tokens")


def special_runs(tokenizer: Tokenizer, *texts: str) -> list[list[int]]:
    """Returns the special tokens that the tokenizer puts before, between and after one or two short `texts`."""
    encoding = tokenizer.encode(texts[0], pair=texts[1] if len(texts) > 1 else None)
    runs: list[list[int]] = [[] for _ in range(len(texts) + 1)]
    passed = 0
    for sequence, entries in groupby(zip(encoding.sequence_ids, encoding.ids, strict=True), lambda entry: entry[0]):
        if sequence is None:
            runs[passed] = [token for _, token in entries]
        else:
            passed += 1
    return runs


def _tokenizer(files: ModelFiles) -> Tokenizer:
    """A text such as "[SEP]" is the special token, as in sentence-transformers: some models are trained on such."""
    tokenizer = files.tokenizer(control_tokens=True)
    if files.encoder.lower_case:
        own = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    if isinstance(tokenizer.model, Unigram) and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        # Some tokenizer.json files make a token of a trailing space. SentencePiece and transformers make none.
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer])
    return tokenizer
